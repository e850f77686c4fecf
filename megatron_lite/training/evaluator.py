"""Evaluation during a run: losses, and the scores of generated text."""

import math
from collections.abc import Sequence

from megatron_lite.data.datasets import Datasets
from megatron_lite.data.samples import Samples, group_positions
from megatron_lite.training.batches import deal
from megatron_lite.training.job import Job
from megatron_lite.training.reporting import Reporter
from megatron_lite.training.trainer import SummedLoss, Trainer

_MICRO_BATCHES_PER_ROUND = 64
_SOURCES_ON_THE_CONSOLE = 12


class Evaluator:
    def __init__(self, job: Job, data: Datasets, trainer: Trainer, reporter: Reporter) -> None:
        self._job, self._data, self._trainer, self._reporter = job, data, trainer, reporter
        self._batches, run = job.settings.output.eval_iters, job.settings.run
        self._micro_batch_size = run.eval_micro_batch_size or run.micro_batch_size
        self.splits = [split for split in ("valid", "test") if self._batches and getattr(data, split) is not None]

    def splits_due_at(self, step: int) -> list[str]:
        if step >= self._job.steps:
            return self.splits
        is_due = step % self._job.settings.output.eval_interval == 0
        return ["valid"] if is_due and "valid" in self.splits else []

    def evaluate(self, step: int, splits: Sequence[str]) -> dict[str, float]:
        """Reports the scores, and returns those that are finite."""
        row: dict[str, float] = {}
        for split in self.splits:
            if split in splits:
                row |= self._scores(step, split, getattr(self._data, split))
        if row:
            self._reporter.record({"step": step} | row)
            if self._job.scorer and self._trainer.context.world.rank == 0:
                self._job.scorer.write_results(step, row)
        return {name: score for name, score in row.items() if math.isfinite(score)}

    def _scores(self, step: int, split: str, samples: Samples) -> dict[str, float]:
        positions = self._positions(samples, self._batches)
        if split == "valid" and self._data.valid_sources:
            loss, by_source = self._losses_by_source(samples, positions)
        else:
            loss, by_source = self._summed_loss(samples, positions).mean, {}
        perplexity = math.exp(min(loss, 20))
        self._reporter.say(f"step {step}: {split} loss {loss:.4f}, perplexity {perplexity:.2f}")
        if 0 < len(by_source) <= _SOURCES_ON_THE_CONSOLE:
            self._reporter.say("  by source: " + ", ".join(f"{name} {each:.4f}" for name, each in by_source.items()))
        row = {f"{split}_loss": loss, f"{split}_ppl": perplexity}
        row |= {f"{split}_loss/{name}": each for name, each in by_source.items()}
        if scorer := self._job.scorer:
            scores = scorer.score(self._trainer, samples, positions, self._micro_batch_size, f"{split}-step-{step}")
            if overall := [f"{name} {score:.2f}" for name, score in scores.items() if "/" not in name]:
                self._reporter.say(f"  {len(positions):,} examples: {', '.join(overall)}")
            row |= {name if split == "valid" else f"{split}_{name}": score for name, score in scores.items()}
        return row

    def _losses_by_source(self, blend: Samples, positions: range) -> tuple[float, dict[str, float]]:
        """The blend's loss, and each source's over its part of those samples. A source with none reads a batch."""
        assert self._data.locate_valid
        shares = group_positions([self._data.locate_valid(position) for position in positions])
        total, losses = SummedLoss(0.0, 0), {}
        for number, (name, samples) in enumerate(self._data.valid_sources.items()):
            if number in shares:
                part = self._summed_loss(blend, shares[number][0])
                total = SummedLoss(total.loss + part.loss, total.labels + part.labels)
            else:
                part = self._summed_loss(samples, self._positions(samples, 1))
            losses[name] = part.mean
        return total.mean, losses

    def _summed_loss(self, samples: Samples, positions: Sequence[int]) -> SummedLoss:
        size, group = self._micro_batch_size, self._trainer.context.dp
        per_round = size * group.size * _MICRO_BATCHES_PER_ROUND
        starts = range(0, len(positions), per_round)
        return self._trainer.evaluate(deal(samples, positions[at : at + per_round], size, group) for at in starts)

    def _positions(self, samples: Samples, batches: int) -> range:
        count = batches * self._job.batch_sizes.full
        return range(min(count, samples.per_epoch or count))
