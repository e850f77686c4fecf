"""Process groups, and the mesh that arranges a job's ranks along named axes."""

import hashlib
import math
from collections.abc import Iterable, Mapping
from dataclasses import KW_ONLY, dataclass, field, replace
from datetime import timedelta
from typing import Any, TypeVar
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d

from megatron_lite.config.layout import LayoutConfig
from megatron_lite.distributed.backends import Backend
from megatron_lite.distributed.waits import WaitLog

Ranks = tuple[int, ...]
Value = TypeVar("Value")

_POLLS_PER_SECOND = 2048  # by all ranks together


def poll_seconds(world_size: int, shortest: float = 1.0) -> float:
    """Returns how often each rank may ask the store or the file system, so that their load does not grow."""
    return max(shortest, world_size / _POLLS_PER_SECOND)


@dataclass(frozen=True)
class Group:
    """Ranks that communicate, as one of them sees it. The default is a group of one, which needs no back end."""

    ranks: Ranks = (0,)  # their numbers in the world
    rank: int = 0  # this rank's place in `ranks`
    process_group: dist.ProcessGroup | None = None
    _: KW_ONLY
    backend: Backend = field(default_factory=Backend, compare=False)
    axis: str = "world"  # names its transfers in reports, traces and rehearsals

    @property
    def size(self) -> int:
        return len(self.ranks)

    def gather_objects(self, value: Any) -> list[Any]:
        """Gives every member all members' values. It blocks the host, and its cost grows with the group."""
        if self.size == 1:
            return [value]
        with self.backend.waits.waiting(f"a gather of objects over {self.axis}", self.ranks):
            return self.backend.gather_objects(value, self)

    def first_value(self, value: Value | None) -> Value | None:
        """Gives every member the first member's value that is not None. It blocks the host, in logarithmic time."""
        if self.size == 1:
            return value
        with self.backend.waits.waiting(f"a barrier over {self.axis}", self.ranks):
            return self.backend.first_value(value, self)

    def barrier(self) -> None:
        self.first_value(None)

    def merge_entries(self, local: Mapping[int, Value]) -> dict[int, Value]:
        """Gives every member the union of all members' entries."""
        return {key: value for entries in self.gather_objects(local) for key, value in entries.items()}


@dataclass(frozen=True)
class World:
    """All ranks of a job, and this rank's device."""

    device: torch.device
    group: Group = Group()
    timeout: timedelta | None = None
    # For what ranks must agree on outside of collectives. Threads share the connection, so none may wait for a key.
    store: dist.Store | None = None
    _process_groups: dict[tuple[Ranks, str], Any] = field(default_factory=dict)  # each costs memory on a GPU

    @property
    def rank(self) -> int:
        return self.group.rank

    @property
    def waits(self) -> WaitLog:
        return self.group.backend.waits

    def join_groups(self, wanted: Iterable[Ranks], axis: str, purpose: str = "") -> dict[Ranks, Group]:
        """Creates the groups that this rank is in. All members of a group ask for it together, and no other rank does.

        Groups of the same ranks and purpose share a communicator, whose transfers run one after another.
        """
        groups = {}
        for ranks in sorted(set(wanted)):  # gloo waits for all members, so all ranks need one order
            if len(ranks) > 1 and (ranks, purpose) not in self._process_groups:
                self._process_groups[ranks, purpose] = self._new_process_group(ranks, purpose)
            process_group = self._process_groups.get((ranks, purpose))
            groups[ranks] = Group(ranks, ranks.index(self.rank), process_group, backend=self.group.backend, axis=axis)
        return groups

    def join_group(self, ranks: Ranks, axis: str, purpose: str = "") -> Group:
        return self.join_groups([ranks], axis, purpose)[ranks]

    def without_communicator(self, ranks: Ranks) -> Group:
        """Returns a group that only tells this rank's place among those ranks."""
        return Group(ranks, ranks.index(self.rank))

    def _new_process_group(self, ranks: Ranks, purpose: str) -> Any:
        # Members meet under the group's name. PyTorch's own has the number of groups that each has made so far, in
        # which pipeline stages differ.
        name = hashlib.sha256(repr((ranks, purpose)).encode()).hexdigest()[:32]
        with mock.patch.object(distributed_c10d, "_process_group_name", return_value=name):
            return dist.new_group(
                list(ranks), self.timeout, pg_options=self._nccl_options(), use_local_synchronization=True
            )

    def _nccl_options(self) -> Any:
        if self.device.type != "cuda":
            return None
        # Without priority, a matmul that fills the GPU can hold up the collective that it is meant to hide.
        options = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)
        if self.timeout:
            options._timeout = self.timeout  # or PyTorch warns that the two differ
        return options


def ranks_along(shape: Mapping[str, int], rank: int, *axes: str) -> Ranks:
    """Returns the ranks that differ from `rank` only along those axes. The last axis of `shape` varies fastest."""
    ranks, stride = [rank], math.prod(shape.values())
    for axis, size in shape.items():
        stride //= size
        if axis in axes:
            coordinate = rank // stride % size
            ranks = [each + (other - coordinate) * stride for each in ranks for other in range(size)]
    return tuple(ranks)


@dataclass(frozen=True)
class Mesh:
    """This rank's group along each axis of the layout. The default is one process on the CPU."""

    world: World = field(default_factory=lambda: World(torch.device("cpu")))
    tp: Group = Group()
    cp: Group = Group()
    dp: Group = Group()  # it has no communicator
    pp: Group = Group()  # neither has this one; see `connect_stages`
    dp_cp: Group = Group()  # all ranks that hold the same part of the model
    dp_shard: Group = Group()  # those of them that ZeRO shards over
    dp_replicate: Group = Group()  # those of them that hold the same shard
    # Experts see all ranks of a stage alike, whichever of DP, CP and TP they differ in.
    stage: Group = Group()  # it has a communicator only if the model has experts
    ep: Group = Group()  # the ranks that the experts are dealt to
    edp_shard: Group = Group()  # ranks with the same experts, which ZeRO shards them over
    edp_replicate: Group = Group()  # ranks with the same shard of those

    @staticmethod
    def create(world: World, layout: LayoutConfig, has_experts: bool = False) -> "Mesh":
        """Makes this rank's groups. TP varies fastest, to stay on a machine's fast links. Then come CP, DP and PP."""
        by_data = {"pp": layout.pp, "dp": layout.replicas, "cp": layout.cp, "tp": layout.tp}
        by_shard = {"pp": layout.pp, "dp_replicate": layout.dp_replicate, "dp_shard": layout.dp_shard, "tp": layout.tp}
        rank = world.rank
        stage = ranks_along(by_data, rank, "dp", "cp", "tp")
        dense = Mesh(
            world,
            # ZeRO may shard experts over the very same ranks, and TP must not queue behind that.
            tp=world.join_group(ranks_along(by_data, rank, "tp"), "tp", purpose="tp" if has_experts else ""),
            # A ring's hops must not queue behind ZeRO's transfers among the same ranks.
            cp=world.join_group(ranks_along(by_data, rank, "cp"), "cp", purpose="ring"),
            dp=world.without_communicator(ranks_along(by_data, rank, "dp")),
            pp=world.without_communicator(ranks_along(by_data, rank, "pp")),
            dp_cp=world.join_group(ranks_along(by_data, rank, "dp", "cp"), "dp"),
            dp_shard=world.join_group(ranks_along(by_shard, rank, "dp_shard"), "dp"),
            dp_replicate=world.join_group(ranks_along(by_shard, rank, "dp_replicate"), "dp"),
            stage=world.without_communicator(stage),
        )
        if not has_experts:
            return dense
        by_expert = {"pp": layout.pp, "replicate": layout.edp_replicate, "shard": layout.edp_shard, "ep": layout.ep}
        return replace(
            dense,
            stage=world.join_group(stage, "dp"),
            ep=world.join_group(ranks_along(by_expert, rank, "ep"), "ep", purpose="experts"),
            edp_shard=world.join_group(ranks_along(by_expert, rank, "shard"), "dp"),
            edp_replicate=world.join_group(ranks_along(by_expert, rank, "replicate"), "dp"),
        )

    @property
    def device(self) -> torch.device:
        return self.world.device

    def rank_at(self, *, pp: int, tp: int) -> int:
        """Returns the world's rank at those coordinates in this rank's data-parallel replica."""
        return self.pp.ranks[pp] - self.tp.rank + tp

    def connect_stages(self, neighbours: Iterable[int]) -> dict[int, Group]:
        """Makes a group of two with each of those pipeline ranks, so that no transfer queues behind another pair's."""
        pairs = {stage: tuple(sorted((self.world.rank, self.pp.ranks[stage]))) for stage in neighbours}
        groups = self.world.join_groups(pairs.values(), "pp", purpose="pipeline")
        return {stage: groups[pair] for stage, pair in pairs.items()}
