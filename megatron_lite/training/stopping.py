"""Reasons to stop early. Any rank may see one, and the all-reduce that ends each step makes all of them agree."""

import os
import time
from collections.abc import Mapping

from megatron_lite.config.checkpoint import ControlConfig
from megatron_lite.training.watchdog import SIGNALLED, Watchdog
from megatron_lite.utils.machine import STARTED_AT

_REASONS = (SIGNALLED, "--exit-duration-in-mins has passed", "the kill switch exists", "a callback asked for it")


class StopConditions:
    def __init__(self, config: ControlConfig, watchdog: Watchdog) -> None:
        self._config, self._watchdog = config, watchdog
        self.is_requested = False  # by a callback

    def stop_flags(self) -> dict[str, float]:
        """Returns whether this rank sees each of the reasons."""
        minutes, switch = self._config.exit_duration_in_mins, self._config.kill_switch_path
        is_late = minutes is not None and time.time() - STARTED_AT > 60 * minutes
        is_switched_off = switch is not None and os.path.exists(os.path.expanduser(switch))
        seen = (self._watchdog.reason is not None, is_late, is_switched_off, self.is_requested)
        return dict(zip(_REASONS, seen, strict=True))

    def reason_to_stop(self, step: int, maxima: Mapping[str, float]) -> str | None:
        for reason in _REASONS:
            if maxima.get(reason):
                return reason
        interval = self._config.exit_interval
        if interval and step % interval == 0:
            return f"it is a multiple of --exit-interval {interval}"
        if step in self._config.phase_ends():
            return "it ends a phase of --phase-transition-iterations"
        return None
