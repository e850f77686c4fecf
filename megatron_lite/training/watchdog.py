"""Answers a stop signal when the training loop cannot: in a long step, an evaluation, a compilation or a hang.

Weights and optimizer state change only in a step's update, and a save needs no collective. So at any other time, a
thread on each rank can save the last whole step.
"""

import os
import secrets
import select
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import torch.distributed as dist

from megatron_lite.distributed.device import use_device
from megatron_lite.distributed.mesh import World, poll_seconds
from megatron_lite.distributed.rank import describe_failure
from megatron_lite.distributed.signals import STOP_SIGNALS, signal_pipe
from megatron_lite.utils.console import say

SIGNALLED = "a signal asked for it"
_GRACE_SECONDS = 5  # the loop's time to stop by itself, out of the 30 that launchers allow
_CLAIM_SECONDS = 1.0
_REASON_KEY, _LOOP, _WATCHDOG = "reason", "loop", "watchdog"


class Watchdog:
    """A thread that saves and stops the run when the training loop does not.

    Every rank creates one. `save_and_stop` is given the reason, and the process ends when it returns.
    """

    def __init__(self, world: World, step: int, save_and_stop: Callable[[str], None]) -> None:
        self.reason: str | None = None  # to stop
        self.lock = threading.RLock()  # held by whoever changes or saves the run's state
        self._world, self._step, self._save_and_stop = world, step, save_and_stop
        name = str(world.group.first_value(secrets.token_hex(4)))
        self._store = dist.PrefixStore(name, world.store or dist.HashStore())
        self._thread = threading.Thread(target=self._watch, name="watchdog", daemon=True)
        self._is_dismissed = False

    @contextmanager
    def running(self) -> Iterator[None]:
        with signal_pipe() as (self._signals, self._wake_up):
            self._thread.start()
            try:
                yield
            finally:
                self._wait_if_overruled()
                self._dismiss()

    def note_signal(self) -> None:
        self.reason = self.reason or SIGNALLED

    @contextmanager
    def advancing(self, step: int) -> Iterator[None]:
        """Encloses all changes that make the state that of `step`."""
        self._wait_if_overruled()
        with self.lock:
            yield
            self._step = step

    def stop_other_ranks(self, reason: str) -> None:
        """Tells the other ranks to save and stop. It is for a rank that cannot go on, and saves its own shard."""
        self._dismiss()
        with suppress(dist.DistError):
            self._store.compare_set(_REASON_KEY, "", reason)

    def _dismiss(self) -> None:
        self._is_dismissed = True
        os.write(self._wake_up, b"\0")
        self._thread.join()

    def _wait_if_overruled(self) -> None:
        if self.reason and self._claim(_LOOP) != _LOOP:
            self._thread.join()

    def _claim(self, claimant: str) -> str:
        """Returns whether the loops go on from this step or the watchdogs save it.

        The first claim of any rank decides.
        """
        try:
            return self._store.compare_set(str(self._step), "", claimant).decode()
        except dist.DistError:  # rank 0 has stopped already
            return _WATCHDOG

    def _watch(self) -> None:
        while not (self.reason or self._is_dismissed):
            self._sleep(poll_seconds(self._world.group.size))
            with suppress(dist.DistError):
                if self._store.check([_REASON_KEY]):
                    self.reason = self._store.get(_REASON_KEY).decode()
        if self.reason:
            with suppress(dist.DistError):
                self._store.compare_set(_REASON_KEY, "", self.reason)  # the signal may have reached this rank alone
        deadline = time.monotonic() + _GRACE_SECONDS
        while not self._is_dismissed:
            with self.lock:
                if time.monotonic() > deadline and self._claim(_WATCHDOG) == _WATCHDOG:
                    self._stop()
            self._sleep(_CLAIM_SECONDS)

    def _sleep(self, seconds: float) -> None:
        """Sleeps that long, or until a signal arrives.

        It watches the pipe, as Python's own signal handlers wait for the main thread, which may be inside a collective.
        """
        is_ready, _, _ = select.select([self._signals], [], [], seconds)
        if is_ready and os.read(self._signals, 1)[0] in STOP_SIGNALS:
            self.note_signal()

    def _stop(self) -> None:
        status = 1
        try:
            use_device(self._world.device)
            self._save_and_stop(self.reason or SIGNALLED)
            status = 0
        except Exception as error:
            say(f"error: {describe_failure(error, self._world.rank)}", sys.stderr)
        finally:
            os._exit(status)  # the main thread cannot be interrupted
