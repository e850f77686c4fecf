"""The signals that ask a job to save and stop."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT, signal.SIGHUP)


@contextmanager
def on_stop_signals(react: Callable[[], None]) -> Iterator[None]:
    def handle(number: int, frame: object) -> None:
        if number == signal.SIGINT:
            signal.signal(number, signal.default_int_handler)  # a second Ctrl-C does not wait
        react()

    # A rank that we started ignores Ctrl-C, which its launcher passes on, and nohup has us ignore SIGHUP.
    caught = [number for number in STOP_SIGNALS if _in_main_thread() and signal.getsignal(number) != signal.SIG_IGN]
    before = {number: signal.signal(number, handle) for number in caught}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


@contextmanager
def signal_pipe() -> Iterator[tuple[int, int]]:
    """Yields both ends of a pipe that gets each handled signal's number at once, whatever the main thread is doing."""
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    before = signal.set_wakeup_fd(writer, warn_on_full_buffer=False) if _in_main_thread() else None
    try:
        yield reader, writer
    finally:
        if before is not None:
            signal.set_wakeup_fd(before)
        os.close(reader)
        os.close(writer)


def _in_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
