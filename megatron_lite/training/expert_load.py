"""Counts each expert's tokens over a step's global batch, for the logs and for the routers."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from megatron_lite.distributed.collectives import all_reduce
from megatron_lite.layers.router import Router
from megatron_lite.tensor_parallel.group import TensorParallelGroup
from megatron_lite.utils.errors import require

# Means over the layers: the busiest expert's tokens divided by the mean, and the share of experts that got none.
IMBALANCE, IDLE = LOAD_METRICS = ("expert_imbalance", "idle_experts")


class ExpertLoad:
    """Measures the load of a stage's routers from what its blocks return, so recomputation counts no token twice."""

    def __init__(self, blocks: Mapping[int, nn.Module], group: TensorParallelGroup) -> None:
        self._routers = {
            index: module for index, block in blocks.items() for module in block.modules() if isinstance(module, Router)
        }
        self._group, self._counts = group, torch.empty(0)

    def measure(self, tokens_per_expert: Mapping[int, Sequence[Tensor]]) -> list[Tensor]:
        """Sums the counts over the stage. Returns this rank's part of the layers' number and of their metrics' sums."""
        mesh = self._group.mesh
        nothing = list(torch.zeros(1 + len(LOAD_METRICS), dtype=torch.float64, device=mesh.device))
        if not self._routers:
            return nothing
        require(
            tokens_per_expert.keys() == self._routers.keys(),
            "A layer with experts must end its outputs with the sums of feed_forward, or its router is not balanced.",
        )
        counts = torch.stack([torch.stack(list(tokens_per_expert[index])).sum(0) for index in self._routers])
        if self._group.rank and not self._group.sequence_parallel:  # the first TP rank has counted the same tokens
            counts.zero_()
        all_reduce(counts, mesh.stage).wait()
        self._counts, load = counts, counts.double()
        if mesh.stage.rank:
            return nothing
        imbalance = load.amax(1) / load.mean(1).clamp(min=1e-9)
        return [nothing[0] + len(load), imbalance.sum(), (load == 0).double().mean(1).sum()]

    def update_routers(self, moves_bias: bool = True) -> None:
        """Gives the routers the counts that were measured last."""
        for router, counts in zip(self._routers.values(), self._counts, strict=True):
            router.update(counts, moves_bias)


def load_metrics(totals: Sequence[float]) -> dict[str, float]:
    """Turns the sum of all ranks' `measure` into the metrics, of which a dense model has none."""
    layers, *sums = totals
    return {name: total / layers for name, total in zip(LOAD_METRICS, sums, strict=True)} if layers else {}
