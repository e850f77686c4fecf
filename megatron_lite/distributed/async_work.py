"""Handles of transfers in flight."""

from collections.abc import Callable, Iterable
from functools import cache
from typing import Protocol

import torch


class Work(Protocol):
    def wait(self) -> object: ...


class AsyncWork:
    """A transfer in flight. On a GPU, `wait()` makes the current stream wait and returns to the host at once."""

    def __init__(
        self, works: Iterable[Work | None] = (), then: Callable[[], object] | None = None, keep: object = None
    ) -> None:
        """Wraps `works`. `keep` holds the transfer's tensors, so that their memory is not reused before the wait."""
        self._works = [work for work in works if work is not None]
        self._then, self._kept = then, keep

    def wait(self) -> None:
        # A second wait for one of gloo's sends would never return, so each is forgotten here.
        works, then = self._works, self._then
        self._works, self._then = [], None
        for work in works:
            work.wait()
        if then:
            then()
        self._kept = None

    def followed_by(self, action: Callable[[], object]) -> "AsyncWork":
        return AsyncWork([self], then=action)


def on_copy_stream(device: torch.device, start: Callable[[], AsyncWork]) -> AsyncWork:
    """Runs a transfer that includes copies to or from the host, which on a GPU then overlap with computation."""
    if device.type != "cuda":
        return start()
    stream = _copy_stream(device)
    stream.wait_stream(torch.cuda.current_stream(device))
    with torch.cuda.stream(stream):
        start().wait()
    return AsyncWork([stream.record_event()], keep=start)


@cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
