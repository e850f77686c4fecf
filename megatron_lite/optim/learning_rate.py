"""Megatron's and DeepSpeed's learning-rate schedules. They count samples, so the batch size may change."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from megatron_lite.config.optimizer import DEEPSPEED_STYLES, LearningRateConfig
from megatron_lite.utils.errors import require
from megatron_lite.utils.stored import StoredRecord

# The share of the rate's range that is left, by the share of the decay that has passed.
_DECAYS: dict[str, Callable[[float], float]] = {
    "linear": lambda passed: 1 - passed,
    "cosine": lambda passed: (1 + math.cos(math.pi * passed)) / 2,
    "exponential": lambda passed: 2 * 0.5**passed - 1,
    "minus_sqrt": lambda passed: 1 - math.sqrt(passed),
}


@dataclass(frozen=True)
class LearningRateSchedule(StoredRecord):
    peak: float
    floor: float
    style: str
    warmup_samples: int
    decay_samples: int  # counted from 0, so the warm-up is part of it
    wsd_decay_samples: int = 0
    warmup_type: str = "linear"
    samples_per_update: int = 0  # for DeepSpeed's styles, which count updates
    wsd_style: str = "linear"
    embedding_peak: float | None = None  # if the embedding and the output layer have rates of their own
    embedding_floor: float = 0.0

    stored_keys = (
        *("peak", "floor", "style", "warmup_samples", "decay_samples"),
        *("wsd_decay_samples", "warmup_type", "samples_per_update", "wsd_style", "embedding_peak", "embedding_floor"),
    )

    @staticmethod
    def create(config: LearningRateConfig, global_batch: int, run_samples: int) -> "LearningRateSchedule":
        def samples(given: int | None, steps: int | None) -> int:
            return given or (steps or 0) * global_batch

        decay = samples(config.lr_decay_samples, config.lr_decay_iters) or run_samples
        warmup = samples(config.lr_warmup_samples, config.lr_warmup_iters)
        warmup = warmup or int((config.lr_warmup_fraction or 0) * decay)
        require(
            warmup < decay or not (config.lr_decay_samples or config.lr_decay_iters),
            f"The warm-up takes {warmup:,} samples, but the decay, which includes it, ends after {decay:,}.",
        )
        final = samples(config.lr_wsd_decay_samples, config.lr_wsd_decay_iters)
        require(
            final <= max(decay - warmup, 0),
            f"WSD's decay takes {final:,} samples, but only {decay - warmup:,} are left after the warm-up.",
        )
        if config.lr_decay_style in ("constant", "inverse-square-root", "WarmupLR"):
            decay = 0  # these have no end, so a longer run is the same schedule
        schedule = LearningRateSchedule(config.lr, config.min_lr, config.lr_decay_style, warmup, decay, final)
        if config.lr_decay_style == "WSD":
            schedule = replace(schedule, wsd_style=config.lr_wsd_decay_style)
        if config.decoupled_lr is not None:
            schedule = replace(schedule, embedding_peak=config.decoupled_lr, embedding_floor=config.embedding_min_lr)
        if config.lr_decay_style in DEEPSPEED_STYLES:
            return replace(schedule, warmup_type=config.lr_warmup_type or "log", samples_per_update=global_batch)
        return schedule

    def rate(self, samples: int) -> float:
        """The rate of the update that follows `samples` samples. With a warm-up, the first update's is 0."""
        if self.style in DEEPSPEED_STYLES:
            return self.floor + (self.peak - self.floor) * self._deepspeed_share(samples)
        if samples < self.warmup_samples:
            return self.peak * samples / self.warmup_samples
        if self.style == "constant":
            return self.peak
        if self.style == "inverse-square-root":
            return max(self.floor, self.peak * math.sqrt(max(self.warmup_samples, 1) / max(samples, 1)))
        start = self.decay_samples - self.wsd_decay_samples if self.style == "WSD" else self.warmup_samples
        progress = min(1.0, max(0, samples - start) / max(1, self.decay_samples - start))
        left = _DECAYS[self.wsd_style if self.style == "WSD" else self.style](progress)
        return self.floor + (self.peak - self.floor) * left

    def embedding_rate(self, samples: int) -> float:
        """The rate of the embedding and the output layer in that update."""
        if self.embedding_peak is None:
            return self.rate(samples)
        return replace(self, peak=self.embedding_peak, floor=self.embedding_floor).rate(samples)

    def _deepspeed_share(self, samples: int) -> float:
        tick = samples // self.samples_per_update - 1  # its scheduler first moves after the first update
        warmup, end = (
            max(2, self.warmup_samples // self.samples_per_update),
            self.decay_samples // self.samples_per_update,
        )
        if tick < warmup:
            return max(tick, 0) / warmup if self.warmup_type == "linear" else math.log(max(tick, 0) + 1, warmup)
        return 1.0 if self.style == "WarmupLR" else max(0.0, (end - tick) / max(1, end - warmup))
