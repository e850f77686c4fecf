"""A rank's waits for other ranks: where it stands now, and how long they have taken.

A rank that others wait for, and that waits for nobody, is the one that is slow or has hung.
"""

import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from megatron_lite.distributed.async_work import AsyncWork
from megatron_lite.distributed.trace import traced

_MOST_UNREAD = 4096  # an evaluation may wait any number of times before the total is asked for


@dataclass
class Wait:
    transfer: str  # such as "an all-reduce over dp"
    ranks: Sequence[int]  # that must take part
    start: Any  # events
    end: Any = None


class _HostEvent:
    """Stands in for a CUDA event where the host itself waits."""

    def record(self) -> None:
        self.time = time.perf_counter()

    def query(self) -> bool:
        return True

    def elapsed_time(self, end: "_HostEvent") -> float:
        return 1e3 * (end.time - self.time)


class WaitLog:
    """Puts an event on either side of each wait. On a GPU it is the stream that waits, while the host runs ahead."""

    def __init__(self, device: torch.device) -> None:
        self.step: int | None = None  # of training, for reports
        self._is_cuda = device.type == "cuda"
        self._unread: deque[Wait] = deque()
        self._seconds = 0.0

    def watch(self, work: AsyncWork, transfer: str, ranks: Sequence[int]) -> AsyncWork:
        """Returns the same transfer, whose wait is then logged."""

        def wait() -> None:
            with self.waiting(transfer, ranks):
                work.wait()

        return AsyncWork(then=wait)

    @contextmanager
    def waiting(self, transfer: str, ranks: Sequence[int]) -> Iterator[None]:
        if len(self._unread) > _MOST_UNREAD:
            self.seconds()
        wait = Wait(transfer, ranks, self._event())
        self._unread.append(wait)
        with traced(f"wait for {transfer}"):
            yield
        wait.end = self._event()

    def current(self) -> Wait | None:
        """Returns the wait in which the device stands, or None if it is working. Any thread may ask."""
        unfinished = (wait for wait in self._unread.copy() if not _has_ended(wait))
        wait = next(unfinished, None)
        return wait if wait and wait.start.query() else None

    def seconds(self) -> float:
        """Returns the total time of all waits that have ended. It does not wait for the device."""
        while self._unread and _has_ended(self._unread[0]):
            wait = self._unread.popleft()
            self._seconds += wait.start.elapsed_time(wait.end) / 1e3
        return self._seconds

    def _event(self) -> Any:
        event = torch.cuda.Event(enable_timing=True) if self._is_cuda else _HostEvent()
        event.record()
        return event


def _has_ended(wait: Wait) -> bool:
    return wait.end is not None and wait.end.query()
