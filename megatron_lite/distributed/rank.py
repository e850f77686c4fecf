"""Running a task on one rank, however that rank was started."""

import os
import re
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from megatron_lite.config.layout import ComputeConfig
from megatron_lite.config.settings import RankSettings
from megatron_lite.distributed.backends import Backend, GlooBackend
from megatron_lite.distributed.device import claim_device
from megatron_lite.distributed.heartbeat import Heartbeat, announce, backend_timeout
from megatron_lite.distributed.mesh import Group, World
from megatron_lite.distributed.rank_info import RankInfo
from megatron_lite.utils.errors import UserError

_LOST_CONNECTION = re.compile(r"Connection closed by peer \S+|Read error \S+ Connection reset by peer")


@dataclass(frozen=True)
class Task:
    """The work that every rank runs.

    `function` must be picklable: a module's function, or a `functools.partial` of one.
    """

    function: Callable[[World], Any]
    world_size: int
    device: str = "cpu"
    timeout: timedelta = timedelta(minutes=10)
    signature: Mapping[str, str] = field(default_factory=dict)  # ranks that a launcher started must agree on these
    shares_gpus: bool = False
    silence: timedelta = timedelta(seconds=ComputeConfig.heartbeat_timeout_seconds)

    @staticmethod
    def on_layout(function: Callable[[World], Any], settings: RankSettings, signature: Mapping[str, str]) -> "Task":
        layout, compute = settings.layout, settings.compute
        timeout, silence = compute.timeout(layout), timedelta(seconds=compute.heartbeat_timeout_seconds)
        return Task(function, layout.world_size, str(compute.device), timeout, signature, compute.share_gpus, silence)

    def run_alone(self) -> Any:
        return self.function(World(claim_device(self.device, local_rank=0, local_ranks=1)))

    def run(self, rank_info: RankInfo, store: dist.Store, fail: Callable[[str], object]) -> Any:
        """Runs as one of several ranks. If the job hangs, another thread calls `fail` with the message that ends it."""
        announce(store, rank_info.rank)
        device = claim_device(self.device, rank_info.local_rank, rank_info.local_size)
        name, backend = ("nccl", Backend(device)) if device.type == "cuda" else ("gloo", GlooBackend())
        if device.type == "cuda":
            os.environ.update(nccl_environment(rank_info.rank, device.index, self.shares_gpus))
        timeout = backend_timeout(self.timeout, rank_info.world_size)
        store.set_timeout(timeout)
        dist.init_process_group(
            name, store=store, rank=rank_info.rank, world_size=rank_info.world_size, timeout=timeout
        )
        group = Group(tuple(range(rank_info.world_size)), rank_info.rank, dist.group.WORLD, backend=backend)
        world = World(device, group, timeout, store.clone())  # type: ignore[attr-defined]
        with Heartbeat(world, self.timeout, self.silence, fail).running():
            result = self.function(world)
            # Not on failure: closing our connections would bury the cause under every other rank's errors.
            group.barrier()
        dist.destroy_process_group()
        return result


def nccl_environment(rank: int, gpu_index: int, shares_gpus: bool) -> dict[str, str]:
    # From PyTorch 2.15, NCCL's back end finds its GPU by this variable, which srun and mpirun do not set.
    variables = {"LOCAL_RANK": str(gpu_index)}
    if shares_gpus:
        # NCCL refuses two ranks on one GPU unless it takes them for different hosts, which then talk through sockets.
        variables |= {"NCCL_HOSTID": f"rank-{rank}", "NCCL_IB_DISABLE": "1", "NCCL_NVLS_ENABLE": "0"}
    return variables


def describe_failure(error: BaseException, rank: int) -> str:
    if isinstance(error, UserError):
        return str(error)
    if isinstance(error, RuntimeError) and re.search(r"timed out|timeout", str(error), re.IGNORECASE):
        return (
            f"Rank {rank} had no answer from another rank within --distributed-timeout-minutes, which ends the job. "
            f"That rank has hung or lost its connection. The back end says: {str(error).splitlines()[0]}"
        )
    if isinstance(error, RuntimeError) and (lost := _LOST_CONNECTION.search(str(error))):
        return f"Rank {rank} has lost another rank, which ends the job. The back end says: {lost[0]}"
    *details, cause = traceback.format_exception(error)
    return f"Rank {rank} failed, which ends the job.\n{''.join(details)}{cause.rstrip()}"
