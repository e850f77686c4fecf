"""Names a rank that holds back the others."""

import statistics
from collections import deque
from collections.abc import Mapping
from typing import TYPE_CHECKING

from megatron_lite.distributed.heartbeat import describe_rank
from megatron_lite.distributed.mesh import Mesh
from megatron_lite.training.callbacks.callback import Callback, Row
from megatron_lite.utils.console import warn

if TYPE_CHECKING:
    from megatron_lite.training.trainer import Trainer

_WINDOW = 9  # steps, whose median leaves out a save or a compilation
_LEAST_EXCESS_SECONDS = 0.02
_REMINDER_STEPS = 1000
_MICROSECONDS = 1e6


class StragglerDetector(Callback):
    """Warns of a slow rank, by comparing the ranks' step times without their waits for each other.

    A rank is compared with those of its pipeline stage, which have the same work, or with all if it is alone there.
    """

    def __init__(self, mesh: Mesh, threshold: float) -> None:
        self._world, self._threshold = mesh.world, threshold
        by_stage = mesh.stage.size > 1
        self._peers = "its pipeline stage" if by_stage and mesh.pp.size > 1 else "the job"
        self._hint = _uneven_work_hint(mesh)
        self._stages, self._own_stage = (mesh.pp.size, mesh.pp.rank) if by_stage else (1, 0)
        self._busy_seconds: deque[float] = deque(maxlen=_WINDOW)
        self._waited_before = 0.0
        self._named_at: dict[int, int] = {}

    def on_step_start(self, trainer: "Trainer") -> None:
        self._waited_before = self._world.waits.seconds()

    def on_step_end(self, trainer: "Trainer", row: Row) -> None:
        if "step_time_s" in row:
            waited = self._world.waits.seconds() - self._waited_before
            self._busy_seconds.append(max(0.0, row["step_time_s"] - waited))

    def candidates(self) -> dict[str, float]:
        """Returns numbers whose maxima over all ranks give each stage's slowest rank and shortest time."""
        if not self._threshold or len(self._busy_seconds) < _WINDOW:
            return {}
        busy = round(statistics.median(self._busy_seconds) * _MICROSECONDS)
        numbers = {f"{end} {stage}": -float("inf") for end in ("slowest", "fastest") for stage in range(self._stages)}
        # The rank rides in the low digits, which fp64 holds exactly.
        numbers[f"slowest {self._own_stage}"] = busy * self._world.group.size + self._world.rank
        numbers[f"fastest {self._own_stage}"] = -busy
        return numbers

    def review(self, step: int, maxima: Mapping[str, float]) -> None:
        if self._world.rank or "slowest 0" not in maxima:
            return
        for stage in range(self._stages):
            longest, rank = divmod(int(maxima[f"slowest {stage}"]), self._world.group.size)
            slow, fast = longest / _MICROSECONDS, -maxima[f"fastest {stage}"] / _MICROSECONDS
            is_slow = slow > max(self._threshold * fast, fast + _LEAST_EXCESS_SECONDS)
            if is_slow and step >= self._named_at.get(rank, -_REMINDER_STEPS) + _REMINDER_STEPS:
                self._named_at[rank] = step
                warn(
                    f"At step {step}, {describe_rank(self._world, rank)} is slow: apart from waiting, a step takes it "
                    f"{slow:.3f} s, and the fastest rank of {self._peers} {fast:.3f} s.{self._hint}"
                )


def _uneven_work_hint(mesh: Mesh) -> str:
    if mesh.stage.size == 1:
        return " Its stage may also have more work: see --pipeline-layers."
    if mesh.tp.size > 1 or mesh.ep.size > 1:
        return " It may also have more work, if the heads or the experts' tokens do not divide evenly."
    return ""
