"""Each rank tells the store where it stands, so that a rank which has waited too long can say whom for."""

import faulthandler
import json
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from megatron_lite.distributed.hang import RankReport, describe_hang, pack_ranks
from megatron_lite.distributed.mesh import World, poll_seconds

_STACK_FRAMES = 10
_SILENT_BEATS = 4  # a rank that misses this many does not answer
_KEYS_AT_A_TIME = 512
_JUDGE_KEY = "heartbeat/judge"
_TORCH_DISTRIBUTED = str(Path(dist.__file__).parent)


def backend_timeout(timeout: timedelta, world_size: int) -> timedelta:
    """Returns the back end's own limit, which leaves the time to find the late rank first."""
    return timeout + timedelta(seconds=10 + 3 * _SILENT_BEATS * poll_seconds(world_size))


def describe_rank(world: World, rank: int) -> str:
    """Returns a rank's number with its host, for a message."""
    host = _read_reports(world.store, [rank])[0].host if world.store else socket.gethostname()
    return f"rank {rank} on {host}"


class Heartbeat:
    """A thread on every rank. The first whose rank has stood in one wait for `timeout` ends the job through `fail`."""

    def __init__(self, world: World, timeout: timedelta, fail: Callable[[str], object]) -> None:
        assert world.store is not None
        self._world, self._store, self._fail = world, world.store, fail
        self._timeout, self._period = timeout, poll_seconds(world.group.size)
        self._watched_thread = threading.get_ident()
        self._has_ended = threading.Event()
        self._beats = 0
        self._wait: object = None  # the one in which the rank stood at the last beat
        self._waiting_since = time.monotonic()
        self._beat()

    @contextmanager
    def running(self) -> Iterator[None]:
        thread = threading.Thread(target=self._run, name="heartbeat", daemon=True)
        thread.start()
        try:
            yield
        finally:
            self._has_ended.set()
            thread.join()

    def _run(self) -> None:
        if self._world.device.type == "cuda":
            torch.cuda.set_device(self._world.device)  # each thread has its own
        last_resort = backend_timeout(self._timeout, self._world.group.size).total_seconds()
        with suppress(dist.DistError):  # the launcher's own watcher reports a store that has gone
            while not self._has_ended.is_set():
                # This needs no GIL. It prints the stacks and exits if the interpreter or the store freezes this thread.
                faulthandler.dump_traceback_later(last_resort, exit=True, file=2)
                self._beat()
                if self._is_overdue() and self._store.add(_JUDGE_KEY, 1) == 1:
                    self._judge()
                self._has_ended.wait(self._period)
        faulthandler.cancel_dump_traceback_later()

    def _beat(self) -> None:
        waits = self._world.waits
        stack = traceback.extract_stack(sys._current_frames()[self._watched_thread], _STACK_FRAMES)
        wait = waits.current()
        transfer, ranks, identity = (wait.transfer, wait.ranks, wait.start) if wait else (None, (), None)
        if wait is None and stack[-1].filename.startswith(_TORCH_DISTRIBUTED):  # DeepSpeed's, or NCCL as it connects
            transfer, identity = f"torch.distributed's {stack[-1].name}", (waits.step, stack)
        if identity is None or identity != self._wait:
            self._wait, self._waiting_since = identity, time.monotonic()
        self._beats += 1
        report = RankReport(
            socket.gethostname(), self._beats, waits.step, transfer, pack_ranks(ranks), "".join(stack.format())
        )
        self._store.set(_key(self._world.rank), json.dumps(report))

    def _is_overdue(self) -> bool:
        return time.monotonic() - self._waiting_since > self._timeout.total_seconds()

    def _judge(self) -> None:
        """Reads all reports twice, as the machines' clocks need not agree on which are old."""
        ranks = list(self._world.group.ranks)
        earlier = _read_reports(self._store, ranks)
        if self._has_ended.wait(_SILENT_BEATS * self._period):
            return
        self._beat()
        if self._is_overdue():
            self._fail(describe_hang(earlier, _read_reports(self._store, ranks)))
        self._store.delete_key(_JUDGE_KEY)


class SilenceDetector:
    """Tells a rank that is waiting outside any collective whether those that it waits for are still alive."""

    def __init__(self, world: World) -> None:
        self._store, self._interval = world.store, _SILENT_BEATS * poll_seconds(world.group.size)
        self._beats: set[tuple[int, int]] = set()
        self._next_look = time.monotonic()

    def finds_silent(self, awaited: Callable[[], Collection[int]]) -> bool:
        """Call it again and again. It looks only every few beats."""
        if self._store is None or time.monotonic() < self._next_look:
            return False
        try:
            ranks = sorted(awaited())
            beats = {(rank, report.beat) for rank, report in zip(ranks, _read_reports(self._store, ranks), strict=True)}
        except dist.DistError:
            return True
        earlier, self._beats, self._next_look = self._beats, beats, time.monotonic() + self._interval
        return bool(earlier & beats)


def _key(rank: int) -> str:
    return f"heartbeat/{rank}"


def _read_reports(store: dist.Store, ranks: list[int]) -> list[RankReport]:
    batches = (ranks[start : start + _KEYS_AT_A_TIME] for start in range(0, len(ranks), _KEYS_AT_A_TIME))
    return [RankReport(*json.loads(value)) for batch in batches for value in store.multi_get(list(map(_key, batch)))]
