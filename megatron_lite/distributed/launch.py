"""The launch rules: join the world of torchrun, srun or deepspeed if there is one, or else start the ranks here."""

import json
import os
import re
import secrets
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import timedelta
from typing import NoReturn

import torch
import torch.distributed as dist

from megatron_lite.console import say
from megatron_lite.distributed.device import require_devices
from megatron_lite.distributed.local_launch import run_locally
from megatron_lite.distributed.rank import Task, describe_failure
from megatron_lite.distributed.seat import Seat, launcher_seat
from megatron_lite.errors import UserError, require

_FAILURE_KEY = "failure"
_POLL_SECONDS = 1.0
_PARTING_SECONDS = 60  # a rank may finish this long after rank 0
_MEETING_TIME = timedelta(minutes=10)


def launch(prepare: Callable[[int | None], Task], preload: Sequence[str]) -> None:
    """`prepare` checks the job, given the launcher's world size (None if there is no launcher), and returns its task.

    `preload` names modules that the task needs, so that ranks which we start can share their import.
    """
    seat = launcher_seat(os.environ)
    if seat is None:
        run_locally(prepare(None), preload)
        return
    store = _connect(seat)
    own_connection = store.clone()  # type: ignore[attr-defined]
    has_finished = threading.Event()
    watcher = threading.Thread(target=_exit_on_failure_elsewhere, args=(own_connection, has_finished), daemon=True)
    watcher.start()
    try:
        task = prepare(seat.world_size)
        if task.device == "cuda" and torch.cuda.device_count() == 1 and "RANK" not in os.environ:
            seat = Seat(seat.rank, seat.world_size)  # srun can show each task its own GPU alone
        if task.world_size > 1:
            require_devices(task.device, max(seat.local_size, seat.local_rank + 1), task.shares_gpus)
            _require_agreement(task, seat, store)
            task.run(seat, dist.PrefixStore("groups", store))
        elif seat.rank == 0:  # a dry run needs only one of the launcher's processes
            task.run(Seat(), None)
        has_finished.set()
        watcher.join()  # a thread that is inside the store's C++ as Python exits aborts the process
    except Exception as error:
        _report_once(describe_failure(error, seat.rank), store)


def first_host(node_list: str) -> str:
    """'gpu[07-09,12],cpu1' -> 'gpu07'."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", node_list).split(",")[0]


def _connect(seat: Seat) -> dist.Store:
    if node_list := os.environ.get("SLURM_STEP_NODELIST"):
        os.environ.setdefault("MASTER_ADDR", first_host(node_list))
        job, step = (int(os.environ.get(f"SLURM_{name}_ID", 0)) for name in ("JOB", "STEP"))
        os.environ.setdefault("MASTER_PORT", str(20000 + (101 * job + step) % 10000))
    require(
        "MASTER_ADDR" in os.environ and "MASTER_PORT" in os.environ,
        f"This is rank {seat.rank} of {seat.world_size}, but MASTER_ADDR and MASTER_PORT do not say where rank 0 is.",
    )
    try:
        store, _, _ = next(dist.rendezvous("env://", seat.rank, seat.world_size, timeout=_MEETING_TIME))
        return dist.PrefixStore(_name_this_attempt(store, seat), store)
    except dist.DistError as error:
        raise UserError(
            f"Rank {seat.rank} could not meet the other {seat.world_size - 1} at {os.environ['MASTER_ADDR']}:"
            f"{os.environ['MASTER_PORT']}. Check that all were started and that the port is free. {error}"
        ) from None


def _name_this_attempt(store: dist.Store, seat: Seat) -> str:
    """torchrun's store outlives a restart, with the earlier attempt's keys in it, and machines count restarts apart.

    So each rank asks under a new random name, which no stale key can answer, and rank 0 answers with its own.
    """
    name = secrets.token_hex(8)
    if seat.rank:
        store.set(f"asks/{seat.rank}", name)
        attempt = store.get(f"answer/{name}").decode()
        store.set(f"{attempt}/knows/{seat.rank}", "")
        return attempt
    waiting, deadline = list(range(1, seat.world_size)), time.monotonic() + _MEETING_TIME.total_seconds()
    while waiting := [rank for rank in waiting if not store.check([f"{name}/knows/{rank}"])]:
        require(
            time.monotonic() < deadline, f"Rank {waiting[0]} of {seat.world_size} has not started. Check its machine."
        )
        for rank in waiting:
            if store.check([f"asks/{rank}"]):
                store.set(f"answer/{store.get(f'asks/{rank}').decode()}", name)
        time.sleep(0.05)
    return name


def _require_agreement(task: Task, seat: Seat, store: dist.Store) -> None:
    """Through the store, as ranks that disagree may not even form a process group."""
    if seat.rank == 0:
        store.set("facts", json.dumps(task.facts))
    store.wait(["facts"], task.timeout)
    first = json.loads(store.get("facts"))
    differences = [
        f"{name} is {task.facts.get(name)} on rank {seat.rank} and {first.get(name)} on rank 0"
        for name in {**first, **task.facts}
        if task.facts.get(name) != first.get(name)
    ]
    require(not differences, f"The ranks were not given the same job: {'; '.join(differences[:4])}.")


def _report_once(message: str, store: dist.Store) -> NoReturn:
    """The first rank to fail prints. All then linger, as the launcher kills the rest when one exits."""
    is_first = True
    with suppress(dist.DistError):
        is_first = store.add(_FAILURE_KEY, 1) == 1
    if is_first:
        with suppress(OSError):
            sys.stdout.flush()
        say(f"error: {message}", sys.stderr)
    time.sleep(2 * _POLL_SECONDS)
    os._exit(1)  # an orderly exit would wait for collectives that can no longer finish


def _exit_on_failure_elsewhere(store: dist.Store, has_finished: threading.Event) -> None:
    """srun does not end the other tasks when one fails, and NCCL would wait for it until the timeout."""
    try:
        while not store.check([_FAILURE_KEY]):
            if has_finished.wait(_POLL_SECONDS):
                return
        time.sleep(2 * _POLL_SECONDS)
    except dist.DistError:
        if has_finished.wait(_PARTING_SECONDS):
            return
        say("error: Rank 0 or its launcher has gone, which ends the job.", sys.stderr)
    os._exit(1)
