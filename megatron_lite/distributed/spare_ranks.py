"""Ranks that the launcher has started and the layout has no use for. They must stay, or it would count them as lost."""

import threading
import time
from contextlib import suppress

import torch.distributed as dist

from megatron_lite.distributed.signals import on_stop_signals

_DISMISSED_KEY, _LEFT_KEY = "spare/dismissed", "spare/left"
_PATIENCE_POLLS = 5


def stand_by(store: dist.Store, period: float) -> None:
    """Returns when the job has ended or is told to stop. If it fails, the launch's own watcher ends this process."""
    is_signalled = threading.Event()
    with on_stop_signals(is_signalled.set):
        while not is_signalled.wait(period):
            with suppress(dist.DistError):
                if store.check([_DISMISSED_KEY]):
                    break
    with suppress(dist.DistError):
        store.add(_LEFT_KEY, 1)


def dismiss(store: dist.Store, spare: int, period: float) -> None:
    """Tells the spare ranks that the job has ended, and keeps the store alive until they have heard that."""
    store.set(_DISMISSED_KEY, "")
    deadline = time.monotonic() + _PATIENCE_POLLS * period
    while store.add(_LEFT_KEY, 0) < spare and time.monotonic() < deadline:
        time.sleep(0.1)
