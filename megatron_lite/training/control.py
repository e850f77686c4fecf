"""Reasons to stop early. Any rank may see one; the vote that ends each step makes all of them agree."""

import os
import time
from collections.abc import Sequence

from megatron_lite import IMPORTED_AT
from megatron_lite.config.checkpoint import ControlConfig
from megatron_lite.training.watchdog import SIGNALLED, Watchdog

_REASONS = (SIGNALLED, "--exit-duration-in-mins has passed", "the kill switch exists")


class RunControl:
    def __init__(self, config: ControlConfig, watchdog: Watchdog) -> None:
        self._config, self._watchdog = config, watchdog
        self._skipped = config.skipped_steps()

    def vote(self) -> list[float]:
        minutes, switch = self._config.exit_duration_in_mins, self._config.kill_switch_path
        is_late = minutes is not None and time.time() - IMPORTED_AT > 60 * minutes
        is_switched_off = switch is not None and os.path.exists(os.path.expanduser(switch))
        return [self._watchdog.reason is not None, is_late, is_switched_off]

    def reason_to_stop(self, step: int, votes: Sequence[float]) -> str | None:
        interval = self._config.exit_interval
        planned = f"it is a multiple of --exit-interval {interval}" if interval and step % interval == 0 else None
        return next((reason for reason, vote in zip(_REASONS, votes, strict=False) if vote), planned)

    def skips(self, step: int) -> bool:
        return any(step in steps for steps in self._skipped)
