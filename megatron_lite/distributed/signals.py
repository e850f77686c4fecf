"""The signals that ask a job to save and stop."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)


@contextmanager
def on_stop_signals(react: Callable[[], None]) -> Iterator[None]:
    def handle(number: int, frame: object) -> None:
        if number == signal.SIGINT:
            signal.signal(number, signal.default_int_handler)  # a second Ctrl-C does not wait
        react()

    in_main_thread = threading.current_thread() is threading.main_thread()
    # A rank that we started ignores Ctrl-C, which its launcher passes on.
    caught = [number for number in STOP_SIGNALS if in_main_thread and signal.getsignal(number) != signal.SIG_IGN]
    before = {number: signal.signal(number, handle) for number in caught}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
