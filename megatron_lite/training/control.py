"""Reasons to stop early. Any rank may see one; the vote that ends each step makes all of them agree."""

import signal
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from megatron_lite.config.checkpoint import ControlConfig
from megatron_lite.distributed.local_launch import STOP_SIGNALS

SIGNALLED = "a signal asked for it"
_REASONS = (SIGNALLED, "--exit-duration-in-mins has passed", "the kill switch exists")


class RunControl:
    def __init__(self, config: ControlConfig, started_at: float) -> None:
        self._config, self._started_at = config, started_at
        self._skipped = config.skipped_steps()
        self._is_signalled = False

    @contextmanager
    def catching_signals(self) -> Iterator[None]:
        def note(number: int, frame: object) -> None:
            self._is_signalled = True
            if number == signal.SIGINT:
                signal.signal(number, signal.default_int_handler)  # a second Ctrl-C does not wait

        in_main_thread = threading.current_thread() is threading.main_thread()
        # A rank that we started ignores Ctrl-C, which its launcher passes on.
        caught = [number for number in STOP_SIGNALS if in_main_thread and signal.getsignal(number) != signal.SIG_IGN]
        before = {number: signal.signal(number, note) for number in caught}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    def vote(self) -> list[float]:
        minutes, switch = self._config.exit_duration_in_mins, self._config.kill_switch_path
        is_late = minutes is not None and time.time() - self._started_at > 60 * minutes
        return [self._is_signalled, is_late, switch is not None and Path(switch).expanduser().exists()]

    def reason_to_stop(self, step: int, votes: Sequence[float]) -> str | None:
        interval = self._config.exit_interval
        planned = f"it is a multiple of --exit-interval {interval}" if interval and step % interval == 0 else None
        return next((reason for reason, vote in zip(_REASONS, votes, strict=False) if vote), planned)

    def skips(self, step: int) -> bool:
        return any(step in steps for steps in self._skipped)
