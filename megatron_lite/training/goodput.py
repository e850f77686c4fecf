"""The share of a run's wall-clock time, over all its launches, that went into steps which it has kept."""

import time
from dataclasses import dataclass

from megatron_lite.utils.machine import STARTED_AT
from megatron_lite.utils.stored import StoredRecord


@dataclass
class Goodput(StoredRecord):
    """Checkpoints hold this record, so the steps after the last one count as lost when a run resumes."""

    started_at: float = STARTED_AT  # of the first launch
    step_seconds: float = 0.0
    launches: int = 0

    stored_keys = ("started_at", "step_seconds", "launches")

    @property
    def elapsed_seconds(self) -> float:
        return max(time.time() - self.started_at, self.step_seconds)  # rank 0 may have moved to another clock

    @property
    def share(self) -> float:
        return self.step_seconds / self.elapsed_seconds

    def describe(self) -> str:
        launches = "1 launch" if self.launches == 1 else f"{self.launches:,} launches"
        return (
            f"Goodput is {self.share:.1%}: the run's steps took {clock_time(self.step_seconds)} of the "
            f"{clock_time(self.elapsed_seconds)} since it began, in {launches}."
        )


def clock_time(seconds: float) -> str:
    whole = round(seconds)
    return f"{whole // 3600}:{whole // 60 % 60:02}:{whole % 60:02}"
