"""The global batch size over a run."""

from dataclasses import dataclass


@dataclass(frozen=True)
class BatchSizes:
    """It may start at `first` and grow by `increment`, at even intervals over `ramp_samples` samples."""

    full: int
    first: int = 0
    increment: int = 0
    ramp_samples: int = 0

    def at(self, consumed: int) -> int:
        if consumed >= self.ramp_samples:
            return self.full
        increments = (self.full - self.first) // self.increment
        return self.first + self.increment * (consumed * increments // self.ramp_samples)

    def steps_between(self, consumed: int, total: int) -> int:
        """Whole steps only: a last partial batch is dropped."""
        steps = 0
        while consumed < self.ramp_samples and consumed + self.at(consumed) <= total:
            consumed, steps = consumed + self.at(consumed), steps + 1
        return steps + max(0, total - consumed) // self.full

    def samples_in(self, steps: int, consumed: int = 0) -> int:
        """The count of consumed samples after that many more steps."""
        while steps and consumed < self.ramp_samples:
            consumed, steps = consumed + self.at(consumed), steps - 1
        return consumed + steps * self.full
