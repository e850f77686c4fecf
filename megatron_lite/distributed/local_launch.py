"""Starting a job's ranks on this machine, listening on loopback only."""

import multiprocessing
import os
import pickle
import signal
import socket
import sys
import threading
from collections.abc import Iterable, Sequence
from contextlib import suppress
from multiprocessing import forkserver, resource_tracker
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any

import torch.distributed as dist

from megatron_lite.distributed.device import require_devices
from megatron_lite.distributed.rank import Task, describe_failure
from megatron_lite.distributed.rank_info import RankInfo
from megatron_lite.distributed.signals import STOP_SIGNALS, on_stop_signals
from megatron_lite.utils.errors import JobFailed

_LOOPBACK = "127.0.0.1"
_DEATH_NOTICE_SECONDS = 0.3  # other ranks may hear of a death before we do


def run_locally(task: Task, preload: Sequence[str] = ()) -> list[Any]:
    """Runs the task and returns each rank's result. The first failure ends all ranks and is raised as `JobFailed`.

    Ranks are forked from a server that has imported `preload`, which is far quicker than importing torch in each.
    """
    require_devices(task.device, task.world_size, task.shares_gpus)
    if task.world_size == 1:
        return [task.run_alone()]
    _start_fork_server(preload)
    # Left to itself, the store would listen on every interface.
    listener = socket.create_server((_LOOPBACK, 0), backlog=task.world_size)
    port = listener.getsockname()[1]
    store = dist.TCPStore(_LOOPBACK, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
    ranks: dict[Connection, BaseProcess] = {}
    processes = multiprocessing.get_context("forkserver")
    try:
        for rank in range(task.world_size):
            reader, writer = processes.Pipe(duplex=False)
            arguments = (pickle.dumps(task), rank, store.port, dict(os.environ), writer)
            process = processes.Process(target=_rank_main, args=arguments, name=f"Rank {rank}")
            process.start()
            writer.close()
            ranks[reader] = process
        with on_stop_signals(lambda: _terminate(ranks.values())):
            return _collect(ranks)
    finally:
        for started in ranks.values():
            started.kill()
        for reader, started in ranks.items():
            started.join()
            reader.close()


def _start_fork_server(preload: Sequence[str]) -> None:
    """Starts the helper processes with stop signals blocked, as schedulers signal every process of a job."""
    forkserver.set_forkserver_preload([__name__, *preload])
    before = signal.pthread_sigmask(signal.SIG_BLOCK, ())
    try:
        for helper in (resource_tracker, forkserver):
            signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
            helper.ensure_running()
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _collect(ranks: dict[Connection, BaseProcess]) -> list[Any]:
    """Returns each rank's result, or raises `JobFailed` for the first failure."""
    results: dict[Any, Any] = {}
    failures: list[str] = []
    while waiting := [reader for reader in ranks if reader not in results]:
        ready = wait(waiting, _DEATH_NOTICE_SECONDS if failures else None)
        if not ready:
            break
        for reader in waiting:
            if reader not in ready:
                continue
            try:
                failure, results[reader] = pickle.loads(reader.recv_bytes())
            except EOFError:
                ranks[reader].join()
                if ranks[reader].exitcode:  # a death comes before the errors that it causes in other ranks
                    raise JobFailed(_describe_death(ranks[reader])) from None
                failure, results[reader] = None, None  # its watchdog has saved and stopped it
            if failure:
                failures.append(failure)
    if failures:
        raise JobFailed(failures[0])
    for process in ranks.values():
        process.join()
    return [results[reader] for reader in ranks]


def _describe_death(process: BaseProcess) -> str:
    code = process.exitcode or 0
    if code >= 0:
        return f"{process.name} exited with status {code}, which ends the job."
    hint = {
        signal.SIGKILL: " The usual cause is that the machine ran out of memory.",
        signal.SIGBUS: " A token file or checkpoint was truncated under it, or /dev/shm is full.",
        signal.SIGABRT: " NCCL does that when another rank does not answer within --distributed-timeout-minutes.",
    }.get(signal.Signals(-code), "")
    return f"{process.name} was ended by {signal.Signals(-code).name}, which ends the job.{hint}"


def _terminate(processes: Iterable[BaseProcess]) -> None:
    for process in processes:
        process.terminate()


def _rank_main(pickled_task: bytes, rank: int, port: int, environment: dict[str, str], report: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches us through the launcher
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    watcher = threading.Thread(target=_exit_with_launcher, daemon=True)
    watcher.start()
    loopback = socket.if_indextoname(1)
    os.environ.clear()
    os.environ.update(environment, GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)

    def fail(message: str) -> None:
        with suppress(OSError):
            sys.stdout.flush()
        with suppress(BrokenPipeError):
            report.send_bytes(pickle.dumps((message, None)))
        watcher.join()  # stay connected until we are killed, so that no other rank fails because of us

    try:
        task: Task = pickle.loads(pickled_task)
        rank_info = RankInfo(rank, task.world_size, rank, task.world_size)
        report.send_bytes(pickle.dumps((None, task.run(rank_info, dist.TCPStore(_LOOPBACK, port), fail))))
    except BaseException as error:
        fail(describe_failure(error, rank))


def _exit_with_launcher() -> None:
    launcher = multiprocessing.parent_process()
    assert launcher is not None
    launcher.join()
    os._exit(1)
