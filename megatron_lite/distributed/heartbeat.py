"""Each rank tells the store where it stands, so that a rank which has waited too long can say whom for."""

import faulthandler
import json
import os
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from megatron_lite.distributed.device import use_device
from megatron_lite.distributed.hang import Frame, RankReport, describe_hang, pack_ranks, silent_ranks
from megatron_lite.distributed.mesh import World, poll_seconds

_STACK_FRAMES = 10
_SILENT_BEATS = 4  # the fewest that a rank must miss to count as silent
_SUSPICIOUS_SECONDS = 10  # of waiting, after which a rank starts to watch the others' reports
_KEYS_AT_A_TIME = 512
_JUDGE_KEY = "heartbeat/judge"
_TORCH_DISTRIBUTED, _AUTOGRAD = (str(Path(module.__file__ or "").parent) for module in (dist, torch.autograd))


def backend_timeout(timeout: timedelta, world_size: int) -> timedelta:
    """Returns the back end's own limit, which leaves the time to find the late rank first."""
    return timeout + timedelta(seconds=10 + 3 * _SILENT_BEATS * poll_seconds(world_size))


def announce(store: dist.Store, rank: int) -> None:
    """Leaves a first report, so that a rank which never gets as far as a heartbeat can be named."""
    store.set(_key(rank), json.dumps(RankReport(socket.gethostname())))


def describe_rank(world: World, rank: int) -> str:
    """Returns a rank's number with its host, for a message."""
    host = _read_reports(world.store, [rank])[0].host if world.store else socket.gethostname()
    return f"rank {rank} on {host}"


class Heartbeat:
    """A thread that reports where its rank stands. The first rank that has waited long also reads all reports.

    That one ends the job through `fail` once a rank has been silent for `silence`, or its wait has lasted `timeout`.
    """

    def __init__(self, world: World, timeout: timedelta, silence: timedelta, fail: Callable[[str], object]) -> None:
        assert world.store is not None
        self._world, self._store, self._fail = world, world.store, fail
        self._timeout, self._period = timeout, poll_seconds(world.group.size)
        self._silence_seconds = max(min(silence, timeout).total_seconds(), _SILENT_BEATS * self._period)
        self._watched_thread = threading.get_ident()
        self._has_ended = threading.Event()
        self._beats = 0
        self._wait: object = None  # the one in which the rank stood at the last beat
        self._waiting_since = time.monotonic()
        # While this rank judges: the reports that it read last, and the beat at which it reads them again.
        self._earlier: list[RankReport] | None = None
        self._next_look = 0
        self._was_overdue = False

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
        use_device(self._world.device)
        last_resort = backend_timeout(self._timeout, self._world.group.size).total_seconds()
        store_thread = ThreadPoolExecutor(1, "store")  # a call to a store that is silent never returns
        try:
            with suppress(dist.DistError):  # the launcher's own watcher reports a store that has gone
                while not self._has_ended.is_set():
                    # This needs no GIL. It prints the stacks and exits if the interpreter freezes.
                    faulthandler.dump_traceback_later(last_resort, exit=True, file=2)
                    if verdict := store_thread.submit(self._beat, self._report()).result(self._silence_seconds):
                        self._fail(verdict)
                    self._has_ended.wait(self._period)
        except TimeoutError:
            address = os.environ.get("MASTER_ADDR", "localhost")
            self._fail(
                f"Rank {self._world.rank} has had no answer from rank 0's machine, {address}, which ends the job. "
                "That machine or its rank 0 is frozen or cut off, or else this one is."
            )
        finally:
            faulthandler.cancel_dump_traceback_later()
            store_thread.shutdown(wait=False)

    def _report(self) -> RankReport:
        waits, stack = self._world.waits, _stack_of(self._watched_thread)
        wait = waits.current()
        transfer, ranks, identity = (wait.transfer, wait.ranks, wait.start) if wait else (None, (), None)
        file, _, function = stack[-1]
        if wait is None and file.startswith(_TORCH_DISTRIBUTED):  # as while NCCL connects
            transfer, identity = f"torch.distributed's {function}", (waits.step, stack)
        if identity is None or identity != self._wait:
            self._wait, self._waiting_since = identity, time.monotonic()
        self._beats += 1
        return RankReport(socket.gethostname(), self._beats, waits.step, transfer, pack_ranks(ranks), stack)

    def _beat(self, report: RankReport) -> str | None:
        """Sends the report, and returns the message that ends the job if this rank has one."""
        self._store.set(_key(self._world.rank), json.dumps(report))
        waited = time.monotonic() - self._waiting_since
        if waited > min(_SUSPICIOUS_SECONDS, self._timeout.total_seconds()) and report.transfer:
            is_judge = self._earlier is not None or self._store.add(_JUDGE_KEY, 1) == 1
            return self._judge(waited > self._timeout.total_seconds()) if is_judge else None
        if self._earlier is not None:
            self._earlier = None
            self._store.delete_key(_JUDGE_KEY)
        return None

    def _judge(self, is_overdue: bool) -> str | None:
        """Compares two readings of all reports, as the machines' clocks need not agree on which are old."""
        if self._earlier is None or is_overdue != self._was_overdue:
            self._earlier = None
        elif self._beats < self._next_look:
            return None
        reports = _read_reports(self._store, self._world.group.ranks)
        if self._earlier and is_overdue:
            return describe_hang(self._earlier, reports, "A wait has lasted --distributed-timeout-minutes")
        if self._earlier and silent_ranks(self._earlier, reports):
            return describe_hang(self._earlier, reports, "A rank has been silent for --heartbeat-timeout-seconds")
        self._earlier, self._was_overdue = reports, is_overdue
        self._next_look = self._beats + (_SILENT_BEATS if is_overdue else round(self._silence_seconds / self._period))
        return None


class SilenceDetector:
    """Tells a rank that is waiting outside any collective whether those that it waits for are still alive."""

    def __init__(self, world: World) -> None:
        self._store, self._interval = world.store, _SILENT_BEATS * poll_seconds(world.group.size)
        self._beats: set[tuple[int, int]] = set()
        self._next_look = time.monotonic()

    def finds_silent(self, awaited: Callable[[], Collection[int]]) -> bool:
        """Returns whether an awaited rank has sent no beat since the last look, which is made every few beats."""
        if self._store is None or time.monotonic() < self._next_look:
            return False
        try:
            ranks = sorted(awaited())
            beats = {(rank, report.beat) for rank, report in zip(ranks, _read_reports(self._store, ranks), strict=True)}
        except dist.DistError:
            return True
        earlier, self._beats, self._next_look = self._beats, beats, time.monotonic() + self._interval
        return bool(earlier & beats)


def _stack_of(thread: int) -> list[Frame]:
    """Returns the innermost frames. It reads no source file, as the file system may be what hangs."""
    stacks = {
        each: [
            (frame.f_code.co_filename, line, frame.f_code.co_name) for frame, line in traceback.walk_stack(innermost)
        ]
        for each, innermost in sys._current_frames().items()
    }
    # On a GPU, a thread of autograd's own runs the backward pass.
    stack = next((each for each in stacks.values() if each[-1][0].startswith(_AUTOGRAD)), stacks[thread])
    return stack[:_STACK_FRAMES][::-1]


def _key(rank: int) -> str:
    return f"heartbeat/{rank}"


def _read_reports(store: dist.Store, ranks: Sequence[int]) -> list[RankReport]:
    batches = (ranks[start : start + _KEYS_AT_A_TIME] for start in range(0, len(ranks), _KEYS_AT_A_TIME))
    return [RankReport(*json.loads(value)) for batch in batches for value in store.multi_get(list(map(_key, batch)))]
