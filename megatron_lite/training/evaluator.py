"""Evaluation during a run: losses, and the scores of generated text."""

import math
from collections.abc import Sequence

from megatron_lite.data.datasets import Datasets
from megatron_lite.data.samples import Samples
from megatron_lite.training.batches import deal
from megatron_lite.training.job import Job
from megatron_lite.training.reporting import Reporter
from megatron_lite.training.trainer import Trainer

_MICRO_BATCHES_PER_ROUND = 64
_SOURCES_ON_THE_CONSOLE = 12


class Evaluator:
    def __init__(self, job: Job, data: Datasets, trainer: Trainer, reporter: Reporter) -> None:
        self._job, self._data, self._trainer, self._reporter = job, data, trainer, reporter
        self._batches, run = job.settings.output.eval_iters, job.settings.run
        self._micro_batch_size = run.eval_micro_batch_size or run.micro_batch_size

    def evaluate(self, step: int, splits: Sequence[str]) -> dict[str, float]:
        """Reports the scores, and returns those that are finite."""
        row: dict[str, float] = {}
        for split in splits:
            if self._batches and (samples := getattr(self._data, split)) is not None:
                row |= self._scores(step, split, samples)
        if row:
            row |= self._losses_by_source()
            self._reporter.record({"step": step} | row)
            if self._job.scorer and self._trainer.context.world.rank == 0:
                self._job.scorer.write_results(step, row)
        return {name: score for name, score in row.items() if math.isfinite(score)}

    def _scores(self, step: int, split: str, samples: Samples) -> dict[str, float]:
        loss = self._mean_loss(samples, self._batches)
        perplexity = math.exp(min(loss, 20))
        self._reporter.say(f"step {step}: {split} loss {loss:.4f}, perplexity {perplexity:.2f}")
        row = {f"{split}_loss": loss, f"{split}_ppl": perplexity}
        if scorer := self._job.scorer:
            positions = self._positions(samples, self._batches)
            scores = scorer.score(self._trainer, samples, positions, self._micro_batch_size, f"{split}-step-{step}")
            if overall := [f"{name} {score:.2f}" for name, score in scores.items() if "/" not in name]:
                self._reporter.say(f"  {len(positions):,} examples: {', '.join(overall)}")
            row |= {name if split == "valid" else f"{split}_{name}": score for name, score in scores.items()}
        return row

    def _losses_by_source(self) -> dict[str, float]:
        """Together they read about as much as the blend's own evaluation, and at least a batch each."""
        sources = self._data.valid_sources
        batches = max(1, self._batches // max(1, len(sources)))
        losses = {name: self._mean_loss(samples, batches) for name, samples in sources.items()}
        if 0 < len(losses) <= _SOURCES_ON_THE_CONSOLE:
            self._reporter.say("  by source: " + ", ".join(f"{name} {loss:.4f}" for name, loss in losses.items()))
        return {f"valid_loss/{name}": loss for name, loss in losses.items()}

    def _mean_loss(self, samples: Samples, batches: int) -> float:
        positions, size, group = self._positions(samples, batches), self._micro_batch_size, self._trainer.context.dp
        per_round = size * group.size * _MICRO_BATCHES_PER_ROUND
        starts = positions[::per_round]
        return self._trainer.evaluate(deal(samples, positions[at : at + per_round], size, group) for at in starts)

    def _positions(self, samples: Samples, batches: int) -> range:
        count = batches * self._job.batch_sizes.full
        return range(min(count, samples.per_epoch or count))
