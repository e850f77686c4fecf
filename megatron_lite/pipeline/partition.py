"""Which blocks make up each stage, and which rank runs it."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from megatron_lite.config.layout import ComputeConfig, LayoutConfig
from megatron_lite.models.costs import BlockInfo, Cost
from megatron_lite.models.model import Model
from megatron_lite.pipeline.schedules import place_stages
from megatron_lite.utils.errors import require
from megatron_lite.utils.ranges import split_range


@dataclass(frozen=True)
class Partition:
    blocks: tuple[BlockInfo, ...]
    stages: tuple[range, ...]  # the blocks of each stage
    placement: tuple[int, ...]  # the pipeline rank of each stage

    def stages_of(self, rank: int) -> list[int]:
        return [stage for stage, stage_rank in enumerate(self.placement) if stage_rank == rank]

    def blocks_of(self, rank: int) -> list[int]:
        return [index for stage in self.stages_of(rank) for index in self.stages[stage]]

    def neighbours_of(self, rank: int) -> set[int]:
        """Returns the other pipeline ranks that this one exchanges activations with."""
        return {other for pair in itertools.pairwise(self.placement) if rank in pair for other in pair} - {rank}

    def costs(self) -> list[Cost]:
        return [sum((self.blocks[index].cost for index in stage), Cost()) for stage in self.stages]

    def earlier_layers(self, block: int) -> int:
        """Returns the number of layers that come before a block in its stage."""
        stage = next(stage for stage in self.stages if block in stage)
        return sum(self.blocks[index].is_layer for index in range(stage.start, block))

    def layer_counts(self) -> list[int]:
        return [sum(self.blocks[index].is_layer for index in stage) for stage in self.stages]


def partition_blocks(blocks: Sequence[BlockInfo], layout: LayoutConfig) -> Partition:
    placement = place_stages(layout.schedule, layout.pp, layout.stages)
    layers = [index for index, block in enumerate(blocks) if block.is_layer]
    require(
        layout.stages <= len(blocks),
        f"--pp {layout.pp} makes {layout.stages} stages, but the model has only {len(blocks)} parts to deal out, "
        f"{len(layers)} of them layers. Use fewer stages.",
    )
    if layout.pipeline_layers:
        sizes = _sizes_as_given(layout.pipeline_layers, layers, len(blocks))
    else:
        sizes = _balanced_sizes([block.cost.total for block in blocks], placement)
    edges = itertools.pairwise([0, *itertools.accumulate(sizes)])
    return Partition(tuple(blocks), tuple(range(start, stop) for start, stop in edges), placement)


def _sizes_as_given(counts: Sequence[int], layers: Sequence[int], block_count: int) -> list[int]:
    given = f"--pipeline-layers {' '.join(map(str, counts))}"
    require(sum(counts) == len(layers), f"{given} adds up to {sum(counts)}, but the model has {len(layers)} layers.")
    require(all(counts[1:-1]), f"{given} leaves a stage empty. Only the first and the last can do without layers.")
    starts = [*layers, layers[-1] + 1]
    edges = [0, *(starts[count] for count in itertools.accumulate(counts[:-1])), block_count]
    return [stop - start for start, stop in itertools.pairwise(edges)]


class _Candidate(NamedTuple):
    """One way to size the stages. Of two, the one that compares as smaller is better balanced."""

    rank_costs: list[float]  # the largest first
    stage_costs: list[float]  # the largest first
    sizes: list[int]  # in a tie, early stages get less: they hold the activations of more micro-batches


def _balanced_sizes(costs: Sequence[float], placement: Sequence[int]) -> list[int]:
    """Returns each stage's number of blocks.

    It starts from equal counts, and moves one block from a stage to another for as long as that helps.
    """
    running = [0.0, *itertools.accumulate(costs)]
    stages = range(len(placement))

    def rate(sizes: list[int]) -> _Candidate:
        edges = itertools.pairwise([0, *itertools.accumulate(sizes)])
        stage_costs = [round((running[stop] - running[start]) / running[-1], 9) for start, stop in edges]
        rank_costs = [0.0] * (max(placement) + 1)
        for rank, cost in zip(placement, stage_costs, strict=True):
            rank_costs[rank] += cost
        rounded = [round(cost, 7) for cost in rank_costs]
        return _Candidate(sorted(rounded, reverse=True), sorted(stage_costs, reverse=True), sizes)

    best = rate([len(split_range(len(costs), len(placement), stage)) for stage in stages])
    before = None
    while best != before:
        before = best
        for giver, taker in itertools.permutations(stages, 2):
            if best.sizes[giver] > 1:
                sizes = list(best.sizes)
                sizes[giver] -= 1
                sizes[taker] += 1
                best = min(best, rate(sizes))
    return best.sizes


def recompute_mode(index: int, partition: Partition, compute: ComputeConfig) -> str | None:
    limit = compute.recomputed_layers
    is_chosen = partition.blocks[index].is_layer and (limit is None or partition.earlier_layers(index) < limit)
    return compute.recompute if is_chosen else None


def partition_model(model: Model, layout: LayoutConfig) -> Partition:
    """Assigns a model's blocks to the stages, or raises `UserError` if the model cannot take this layout."""
    require(
        layout.cp == 1 or model.supports_context_parallel,
        f"{type(model).__name__} does not support context parallelism. Drop --cp {layout.cp}.",
    )
    require(layout.ep == 1 or model.has_experts, f"--ep {layout.ep} deals out experts, and this model has none.")
    model.check_layout(layout)
    return partition_blocks(model.blocks(), layout)
