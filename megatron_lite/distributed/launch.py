"""The launch rules: join the world of torchrun, srun or deepspeed if there is one, or else start the ranks here."""

import json
import os
import re
import secrets
import sys
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict, replace
from datetime import timedelta
from functools import cache, partial
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from megatron_lite.config.resolve import Environment
from megatron_lite.distributed.device import describe_machine, require_devices
from megatron_lite.distributed.heartbeat import announce
from megatron_lite.distributed.local_launch import run_locally
from megatron_lite.distributed.mesh import poll_seconds
from megatron_lite.distributed.rank import Task, describe_failure
from megatron_lite.distributed.rank_info import RankInfo, launcher_rank_info
from megatron_lite.distributed.spare_ranks import dismiss, stand_by
from megatron_lite.utils.console import say
from megatron_lite.utils.errors import UserError, require
from megatron_lite.utils.machine import Machine

_FAILURE_KEY = "failure"
_STORE_PATIENCE_SECONDS = 10
_FINISH_GRACE_SECONDS = 60  # a rank may finish this long after rank 0
_RENDEZVOUS_TIMEOUT = timedelta(minutes=10)


def launch(prepare: Callable[[Environment], Task], preload: Sequence[str]) -> Any:
    """Runs the task that `prepare` has checked, and returns this rank's result, or rank 0's if we start the ranks.

    `preload` names modules that the task needs, so that ranks which we start can share their import.
    """
    rank_info = launcher_rank_info(os.environ)
    if rank_info is None:
        return run_locally(prepare(current_environment()), preload)[0]
    store = _connect(rank_info)
    job_store = dist.PrefixStore("groups", store)
    announce(job_store, rank_info.rank)
    own_connection = store.clone()  # type: ignore[attr-defined]
    has_finished = threading.Event()
    period = poll_seconds(rank_info.world_size)
    report = partial(_report_once, own_connection, period)
    arguments = (own_connection, period, has_finished)
    watcher = threading.Thread(target=_exit_on_failure_elsewhere, args=arguments, daemon=True)
    watcher.start()
    try:
        first_machine = partial(_first_machine, rank_info, store)
        task = prepare(Environment(rank_info.world_size, torch.cuda.is_available(), first_machine))
        result = None
        if task.device == "cuda" and torch.cuda.device_count() == 1 and "RANK" not in os.environ:
            rank_info = RankInfo(rank_info.rank, rank_info.world_size)  # srun can show each task its own GPU alone
        if task.world_size > 1:
            require_devices(task.device, max(rank_info.local_size, rank_info.local_rank + 1), task.shares_gpus)
            _require_agreement(task, rank_info, store)
            if rank_info.rank >= task.world_size:
                stand_by(store, period)
            else:
                result = task.run(replace(rank_info, world_size=task.world_size), job_store, report)
            if rank_info.rank == 0 and (spare := rank_info.world_size - task.world_size):
                dismiss(store, spare, period)
        elif rank_info.rank == 0:  # a dry run needs only one of the launcher's processes
            result = task.run_alone()
        has_finished.set()
        watcher.join()  # a thread that is inside the store's C++ as Python exits aborts the process
        return result
    except Exception as error:
        report(describe_failure(error, rank_info.rank))


def current_environment() -> Environment:
    """Returns what settings depend on, for a program that must resolve them before it launches."""
    rank_info = launcher_rank_info(os.environ)
    return Environment(rank_info.world_size if rank_info else None, torch.cuda.is_available(), describe_machine)


def first_host(node_list: str) -> str:
    """Returns the first host of a SLURM node list, such as 'gpu07' for 'gpu[07-09,12],cpu1'."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", node_list).split(",")[0]


def _connect(rank_info: RankInfo) -> dist.Store:
    if node_list := os.environ.get("SLURM_STEP_NODELIST"):
        os.environ.setdefault("MASTER_ADDR", first_host(node_list))
        job, step = (int(os.environ.get(f"SLURM_{name}_ID", 0)) for name in ("JOB", "STEP"))
        os.environ.setdefault("MASTER_PORT", str(20000 + (101 * job + step) % 10000))
    require(
        "MASTER_ADDR" in os.environ and "MASTER_PORT" in os.environ,
        f"This is rank {rank_info.rank} of {rank_info.world_size}, but MASTER_ADDR and MASTER_PORT do not say where "
        "rank 0 is.",
    )
    try:
        store = _rendezvous(rank_info.rank, rank_info.world_size, os.environ["MASTER_ADDR"], os.environ["MASTER_PORT"])
        return dist.PrefixStore(_name_this_attempt(store, rank_info), store)
    except dist.DistError as error:
        raise UserError(
            f"Rank {rank_info.rank} could not meet the other {rank_info.world_size - 1} at {os.environ['MASTER_ADDR']}:"
            f"{os.environ['MASTER_PORT']}. Check that all were started and that the port is free. {error}"
        ) from None


@cache
def _rendezvous(rank: int, world_size: int, *address: str) -> dist.Store:
    """Keeps the store for a program's later launches. A quick rank could otherwise meet one that is just closing."""
    return next(dist.rendezvous("env://", rank, world_size, timeout=_RENDEZVOUS_TIMEOUT))[0]


def _name_this_attempt(store: dist.Store, rank_info: RankInfo) -> str:
    """Returns a key prefix that all ranks share, and that no earlier attempt has used.

    torchrun's store outlives a restart, with the earlier attempt's keys in it, and machines count restarts apart. So
    each rank asks under a new random name, which no stale key can answer, and rank 0 answers with its own.
    """
    name = secrets.token_hex(8)
    if rank_info.rank:
        store.set(f"asks/{rank_info.rank}", name)
        attempt = store.get(f"answer/{name}").decode()
        store.set(f"{attempt}/knows/{rank_info.rank}", "")
        return attempt
    waiting = list(range(1, rank_info.world_size))
    deadline = time.monotonic() + _RENDEZVOUS_TIMEOUT.total_seconds()
    while waiting := [rank for rank in waiting if not store.check([f"{name}/knows/{rank}"])]:
        require(
            time.monotonic() < deadline,
            f"Rank {waiting[0]} of {rank_info.world_size} has not started. Check its machine.",
        )
        for rank in waiting:
            if store.check([f"asks/{rank}"]):
                store.set(f"answer/{store.get(f'asks/{rank}').decode()}", name)
        time.sleep(0.05)
    return name


def _first_machine(rank_info: RankInfo, store: dist.Store) -> Machine:
    """Describes rank 0's machine. Machines may differ, and all ranks must plan the same layout."""
    if rank_info.rank == 0:
        machine = describe_machine(rank_info.local_size)
        if rank_info.local_size == 1 and "LOCAL_WORLD_SIZE" not in os.environ:  # the launcher may not have said
            machine = replace(machine, ranks=min(max(machine.gpus, 1), rank_info.world_size))
        store.set("machine", json.dumps(asdict(machine)))
    return Machine(**json.loads(store.get("machine")))


def _require_agreement(task: Task, rank_info: RankInfo, store: dist.Store) -> None:
    """Fails unless this rank has rank 0's job. It uses the store, as ranks that disagree may not form a group."""
    if rank_info.rank == 0:
        store.compare_set("machine", "", "{}")  # or a rank that alone was given --layout auto would wait for it
        store.set("signature", json.dumps(task.signature))
    store.wait(["signature"], task.timeout)
    first = json.loads(store.get("signature"))
    differences = [
        f"{name} is {task.signature.get(name)} on rank {rank_info.rank} and {first.get(name)} on rank 0"
        for name in {**first, **task.signature}
        if task.signature.get(name) != first.get(name)
    ]
    require(not differences, f"The ranks were not given the same job: {'; '.join(differences[:4])}.")


def _report_once(store: dist.Store, period: float, message: str) -> NoReturn:
    """Prints the message if this rank is the first to fail, and exits.

    Every rank lingers first, as the launcher kills the rest when one exits.
    """
    is_first = True
    with suppress(dist.DistError, TimeoutError):  # the store's machine may have gone, or be silent
        is_first = ThreadPoolExecutor(1).submit(store.add, _FAILURE_KEY, 1).result(_STORE_PATIENCE_SECONDS) == 1
    if is_first:
        with suppress(OSError):
            sys.stdout.flush()
        say(f"error: {message}", sys.stderr)
    time.sleep(2 * period)
    os._exit(1)  # an orderly exit would wait for collectives that can no longer finish


def _exit_on_failure_elsewhere(store: dist.Store, period: float, has_finished: threading.Event) -> None:
    """Ends this process when another rank fails. srun does not do that, and NCCL would wait until the timeout."""
    try:
        while not store.check([_FAILURE_KEY]):
            if has_finished.wait(period):
                return
        time.sleep(2 * period)
    except dist.DistError:
        if has_finished.wait(_FINISH_GRACE_SECONDS):
            return
        say("error: Rank 0 or its launcher has gone, which ends the job.", sys.stderr)
    os._exit(1)
