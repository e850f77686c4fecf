"""Process groups, and the one immutable context that holds a rank's groups."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from megatron_lite.config.layout import LayoutConfig

Ranks = tuple[int, ...]


@dataclass(frozen=True)
class Group:
    """Ranks that communicate, as one of them sees it. The default is a group of one, which needs no back end."""

    ranks: Ranks = (0,)  # numbers in the world
    index: int = 0  # this rank's place in `ranks`
    handle: dist.ProcessGroup | None = None

    @property
    def size(self) -> int:
        return len(self.ranks)

    def gather_objects(self, value: Any) -> list[Any]:
        """Every member's value, on every member. It blocks the host, so it is not for the training step."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self.handle)
        return values


@dataclass(frozen=True)
class World:
    """All ranks of a job, and this rank's device."""

    device: torch.device
    group: Group = Group()
    timeout: timedelta | None = None
    _handles: dict[Ranks, Any] = field(default_factory=dict)  # each costs connections, and memory on a GPU

    @property
    def rank(self) -> int:
        return self.group.index

    def join_groups(self, wanted: Iterable[Ranks]) -> dict[Ranks, Group]:
        """Creates the groups that this rank wants to be in. All ranks call this together, each with its own list."""
        groups = {}
        # PyTorch needs every rank to create every group, in the same order.
        for ranks in sorted(set().union(*self.group.gather_objects(set(wanted)))):
            if len(ranks) > 1 and ranks not in self._handles:
                self._handles[ranks] = dist.new_group(list(ranks), timeout=self.timeout, pg_options=self._options())
            if self.rank in ranks:
                groups[ranks] = Group(ranks, ranks.index(self.rank), self._handles.get(ranks))
        return groups

    def _options(self) -> Any:
        """Without priority, a matmul that fills the GPU can hold up the collective that it is meant to hide."""
        return dist.ProcessGroupNCCL.Options(is_high_priority_stream=True) if self.device.type == "cuda" else None


@dataclass(frozen=True)
class ParallelContext:
    world: World
    tp: Group
    dp: Group
    pp: Group

    @property
    def device(self) -> torch.device:
        return self.world.device

    def rank_at(self, *, pp: int, tp: int) -> int:
        """The rank at that place in this rank's data-parallel replica."""
        return self.pp.ranks[pp] - self.tp.index + tp

    @staticmethod
    def create(world: World, layout: LayoutConfig) -> "ParallelContext":
        """TP varies fastest, so that it stays on a machine's fast links; then DP, then PP."""
        grid = torch.arange(world.group.size).view(layout.pp, layout.replicas, layout.tp)
        pp, dp, tp = (grid == world.rank).nonzero()[0].tolist()
        lines = [tuple(line.tolist()) for line in (grid[pp, dp, :], grid[pp, :, tp], grid[:, dp, tp])]
        groups = world.join_groups(lines)
        return ParallelContext(world, *(groups[ranks] for ranks in lines))
