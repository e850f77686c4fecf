"""Evaluation during a run: losses, other terms, and the scores of generated text."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

from megatron_lite.data.pretrain.splits import Datasets
from megatron_lite.data.samples import Samples, group_positions
from megatron_lite.distributed.trace import traced
from megatron_lite.layers.objective import CROSS_ENTROPY, LOSS
from megatron_lite.training.batches import forward_rounds, make_micro_batches
from megatron_lite.training.callbacks.callback import Callback, Row
from megatron_lite.training.engine import TrainEngine
from megatron_lite.training.job import Job
from megatron_lite.training.totals import Totals
from megatron_lite.training.watchdog import SIGNALLED

if TYPE_CHECKING:
    from megatron_lite.training.trainer import Trainer

_SOURCES_ON_THE_CONSOLE = 12


class Evaluator(Callback):
    """Evaluates the validation split at its interval, and the test split too at the run's end."""

    def __init__(self, job: Job, data: Datasets, engine: TrainEngine) -> None:
        self._job, self._run_data, self._engine = job, data, engine
        self._data = data  # of the mix that is being evaluated
        self._batches = job.settings.output.eval_iters
        self._micro_batch_size = job.settings.run.forward_micro_batch_size
        self._splits = [split for split in ("valid", "test") if self._batches and getattr(data, split) is not None]
        self._evaluated_step: int | None = None

    def due_splits(self, step: int) -> list[str]:
        """Returns the splits that have yet to be evaluated at that step."""
        job = self._job
        if step == self._evaluated_step:
            return []
        if step == 0 and (job.settings.output.zero_shot_evaluation or not job.steps):
            return self._splits
        if step == job.load_plan.train_state.step:
            return job.unfinished_evaluation
        if step >= job.steps:
            return self._splits
        is_due = step % job.settings.output.eval_interval == 0
        return ["valid"] if is_due and "valid" in self._splits else []

    def on_train_start(self, trainer: "Trainer") -> None:
        self._evaluate_if_due(trainer)

    def on_step_end(self, trainer: "Trainer", row: Row) -> None:
        if trainer.stop_reason != SIGNALLED:  # a kill may follow a signal, so the next launch evaluates
            self._evaluate_if_due(trainer)

    def _evaluate_if_due(self, trainer: "Trainer") -> None:
        step = trainer.state.step
        if not (due := self.due_splits(step)):
            return
        self._data = self._run_data.evaluated_at(step)
        row: dict[str, float] = {}
        with traced("evaluate"), trainer.saving_on_failure("its evaluation failed"):
            for split in self._splits:
                if split in due:
                    row |= self._scores(trainer, split, getattr(self._data, split))
            if row:
                trainer.log(row)
                if self._job.scorer and trainer.rank == 0:
                    self._job.scorer.write_results(step, row)
        scores = {name: score for name, score in row.items() if math.isfinite(score)}
        with trainer.watchdog.lock:
            trainer.scores |= scores
            self._evaluated_step = step
        trainer.call("on_eval_end", scores)

    def _scores(self, trainer: "Trainer", split: str, samples: Samples) -> dict[str, float]:
        step, indices = trainer.state.step, self._sample_indices(samples, self._batches)
        if split == "valid" and self._data.valid_sources:
            totals, by_source = self._totals_by_source(samples, indices)
        else:
            totals, by_source = self._totals(samples, indices), {}
        means, further = totals.means(), self._engine.further_terms
        row = {f"{split}_{name}": means[name] for name in (LOSS, *further)}
        line = f"step {step}: {split} loss {means[LOSS]:.4f}"
        if LOSS not in self._job.model.loss_terms():  # it is a cross-entropy, or a student's has that beside it
            cross_entropy = means[CROSS_ENTROPY if self._engine.teacher else LOSS]
            row[f"{split}_ppl"] = perplexity = math.exp(min(cross_entropy, 20))
            line += f", perplexity {perplexity:.2f}"
        trainer.say(", ".join([line, *(f"{name} {means[name]:.4g}" for name in further)]))
        if 0 < len(by_source) <= _SOURCES_ON_THE_CONSOLE:
            trainer.say("  by source: " + ", ".join(f"{name} {each:.4f}" for name, each in by_source.items()))
        row |= {f"{split}_loss/{name}": each for name, each in by_source.items()}
        if scorer := self._job.scorer:
            scores = scorer.score(self._engine, samples, indices, self._micro_batch_size, f"{split}-step-{step}")
            if overall := [f"{name} {score:.2f}" for name, score in scores.items() if "/" not in name]:
                trainer.say(f"  {len(indices):,} examples: {', '.join(overall)}")
            row |= {name if split == "valid" else f"{split}_{name}": score for name, score in scores.items()}
        return row

    def _totals_by_source(self, blend: Samples, indices: range) -> tuple[Totals, dict[str, float]]:
        """Returns the blend's totals, and each source's loss on its part of them. A source with none reads a batch."""
        if self._data.locate_valid is None:  # there is one source
            totals = self._totals(blend, indices)
            return totals, dict.fromkeys(self._data.valid_sources, totals.means()[LOSS])
        by_source = group_positions([self._data.locate_valid(index) for index in indices])
        parts, losses = [], {}
        for number, (name, samples) in enumerate(self._data.valid_sources.items()):
            if number in by_source:
                parts.append(totals := self._totals(blend, by_source[number][0]))
            else:
                totals = self._totals(samples, self._sample_indices(samples, 1))
            losses[name] = totals.means()[LOSS]
        return sum(parts[1:], parts[0]), losses

    def _totals(self, samples: Samples, indices: Sequence[int]) -> Totals:
        size, mesh = self._micro_batch_size, self._engine.mesh
        rounds = forward_rounds(indices, size, mesh)
        return self._engine.evaluate(make_micro_batches(samples, each, size, mesh.dp, mesh.pp.size) for each in rounds)

    def _sample_indices(self, samples: Samples, batches: int) -> range:
        count = batches * self._job.batch_sizes.full
        return range(min(count, samples.per_epoch or count))
