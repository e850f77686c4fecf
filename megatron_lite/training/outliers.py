"""The rule of --skip-outlier-sigmas, which compares a step's loss and gradient norm with those of recent steps."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from megatron_lite.config.checkpoint import ControlConfig
from megatron_lite.utils.stored import StoredRecord


@dataclass(frozen=True)
class RecentSteps(StoredRecord):
    """The figures of the last steps, oldest first."""

    losses: Sequence[float] = ()
    grad_norms: Sequence[float] = ()

    stored_keys = ("losses", "grad_norms")


class OutlierRule:
    """Finds the steps to skip. All ranks decide alike, as they get the same bits and its sums are exactly rounded.

    Outliers enter the window like other steps. They widen it, so a lasting change of level is soon accepted. Steps are
    recorded even while the rule is off, so that it works from the first step of a resume that turns it on.
    """

    def __init__(self, config: ControlConfig, state: Mapping[str, Any] | None) -> None:
        """`state` is that of the checkpoint which the run resumes."""
        self._sigmas, self._window = config.skip_outlier_sigmas or 0.0, config.skip_outlier_window
        stored = RecentSteps.from_stored((state or {}).get("recent_steps", {}))
        self.recent = self._last_of(stored.losses, stored.grad_norms)

    @property
    def is_on(self) -> bool:
        return self._sigmas > 0

    def reason_to_skip(self, loss: float, grad_norm: float) -> str | None:
        """Returns what makes a step an outlier, or None if it is none."""
        if not (self.is_on and _is_comparable(loss, grad_norm)) or len(self.recent.losses) < self._window // 2:
            return None
        figures = (("loss", loss, self.recent.losses), ("gradient norm", grad_norm, self.recent.grad_norms))
        reasons = []
        for name, value, earlier in figures:
            mean = fmean(earlier)
            deviation = math.sqrt(math.fsum((each - mean) * (each - mean) for each in earlier) / (len(earlier) - 1))
            if value > (limit := mean + self._sigmas * deviation):
                reasons.append(f"its {name} is {value:.4g} (recent mean {mean:.4g}, limit {limit:.4g})")
        return " and ".join(reasons) or None

    def record(self, loss: float, grad_norm: float) -> None:
        if _is_comparable(loss, grad_norm):
            self.recent = self._last_of([*self.recent.losses, loss], [*self.recent.grad_norms, grad_norm])

    def _last_of(self, losses: Sequence[float], grad_norms: Sequence[float]) -> RecentSteps:
        return RecentSteps(losses[-self._window :], grad_norms[-self._window :])


def _is_comparable(loss: float, grad_norm: float) -> bool:
    """Returns False for a step that overflowed, and for one without labels, whose zeros say nothing of the level."""
    return math.isfinite(loss) and math.isfinite(grad_norm) and grad_norm > 0
