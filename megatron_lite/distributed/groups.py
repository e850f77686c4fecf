"""Process groups, and the one immutable context that holds a rank's groups."""

from collections.abc import Iterable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from megatron_lite.config.layout import LayoutConfig
from megatron_lite.distributed.backends import Backend

Ranks = tuple[int, ...]
Value = TypeVar("Value")


@dataclass(frozen=True)
class Group:
    """Ranks that communicate, as one of them sees it. The default is a group of one, which needs no back end."""

    ranks: Ranks = (0,)  # numbers in the world
    index: int = 0  # this rank's place in `ranks`
    handle: dist.ProcessGroup | None = None
    _: KW_ONLY
    backend: Backend = field(default_factory=Backend, compare=False)
    axis: str = "world"  # what its traffic is counted as

    @property
    def size(self) -> int:
        return len(self.ranks)

    def gather_objects(self, value: Any) -> list[Any]:
        """Every member's value, on every member. It blocks the host, so it is not for the training step."""
        return [value] if self.size == 1 else self.backend.gather_objects(value, self)

    def merge_entries(self, own: Mapping[int, Value]) -> dict[int, Value]:
        """All members' entries, on every member."""
        return {key: value for share in self.gather_objects(own) for key, value in share.items()}


@dataclass(frozen=True)
class World:
    """All ranks of a job, and this rank's device."""

    device: torch.device
    group: Group = Group()
    timeout: timedelta | None = None
    store: dist.Store | None = None  # for what ranks must agree on outside of collectives
    _handles: dict[tuple[Ranks, str], Any] = field(default_factory=dict)  # each costs memory on a GPU

    @property
    def rank(self) -> int:
        return self.group.index

    def join_groups(self, wanted: Iterable[Ranks], axis: str, purpose: str = "") -> dict[Ranks, Group]:
        """Creates the groups that this rank wants to be in. All ranks call this together, each with its own list.

        Groups of the same ranks and purpose share a communicator, whose transfers run one after another.
        """
        groups = {}
        # PyTorch needs every rank to create every group, in the same order.
        for ranks in sorted(set().union(*self.group.gather_objects(set(wanted)))):
            if len(ranks) > 1 and (ranks, purpose) not in self._handles:
                self._handles[ranks, purpose] = dist.new_group(
                    list(ranks), timeout=self.timeout, pg_options=self._options()
                )
            if self.rank in ranks:
                handle = self._handles.get((ranks, purpose))
                groups[ranks] = Group(ranks, ranks.index(self.rank), handle, backend=self.group.backend, axis=axis)
        return groups

    def _options(self) -> Any:
        """Without priority, a matmul that fills the GPU can hold up the collective that it is meant to hide."""
        if self.device.type != "cuda":
            return None
        options = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)
        if self.timeout:
            options._timeout = self.timeout  # or PyTorch warns that the two differ
        return options


@dataclass(frozen=True)
class ParallelContext:
    world: World
    tp: Group
    cp: Group
    # These two only give this rank's place. They have no communicator, as each costs memory on a GPU.
    dp: Group
    pp: Group
    zero: Group  # all that hold the same part of the model: DP and CP together

    @property
    def device(self) -> torch.device:
        return self.world.device

    def rank_at(self, *, pp: int, tp: int) -> int:
        """The rank at that place in this rank's data-parallel replica."""
        return self.pp.ranks[pp] - self.tp.index + tp

    def connect_stages(self, neighbours: Iterable[int]) -> dict[int, Group]:
        """A group of two for each of those pipeline ranks, so that transfers to one never queue behind another's."""
        pairs = {stage: tuple(sorted((self.world.rank, self.pp.ranks[stage]))) for stage in neighbours}
        groups = self.world.join_groups(pairs.values(), "pp", purpose="pipeline")
        return {stage: groups[pair] for stage, pair in pairs.items()}

    @staticmethod
    def create(world: World, layout: LayoutConfig) -> "ParallelContext":
        """TP varies fastest, so that it stays on a machine's fast links; then CP, DP and PP."""
        grid = torch.arange(world.group.size).view(layout.pp, layout.replicas, layout.cp, layout.tp)
        pp, dp, cp, tp = (grid == world.rank).nonzero()[0].tolist()
        axes = (grid[pp, dp, cp], grid[pp, dp, :, tp], grid[pp, :, cp, tp], grid[:, dp, cp, tp], grid[pp, :, :, tp])
        tensor, ring, replicas, stages, zero = (tuple(axis.flatten().tolist()) for axis in axes)
        return ParallelContext(
            world,
            tp=world.join_groups([tensor], "tp")[tensor],
            # A ring's hops must not queue behind ZeRO's transfers among the same ranks.
            cp=world.join_groups([ring], "cp", purpose="ring")[ring],
            dp=Group(replicas, dp),
            pp=Group(stages, pp),
            zero=world.join_groups([zero], "dp")[zero],
        )
