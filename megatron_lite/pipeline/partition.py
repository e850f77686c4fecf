"""Which blocks make up each stage, and which rank runs it."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np

from megatron_lite.config.layout import ComputeConfig, LayoutConfig
from megatron_lite.models.costs import BlockInfo, Cost
from megatron_lite.models.model import Model
from megatron_lite.pipeline.schedules import place_stages
from megatron_lite.utils.errors import UserError, require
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
    sizes: Sequence[int]
    if layout.pipeline_layers:
        sizes = _sizes_as_given(layout.pipeline_layers, layers, len(blocks))
    else:
        sizes = _balanced_sizes(tuple(block.cost.total for block in blocks), placement)
    edges = itertools.pairwise([0, *itertools.accumulate(sizes)])
    return Partition(tuple(blocks), tuple(range(start, stop) for start, stop in edges), placement)


def _sizes_as_given(counts: Sequence[int], layers: Sequence[int], block_count: int) -> list[int]:
    given = f"--pipeline-layers {' '.join(map(str, counts))}"
    require(sum(counts) == len(layers), f"{given} adds up to {sum(counts)}, but the model has {len(layers)} layers.")
    require(all(counts[1:-1]), f"{given} leaves a stage empty. Only the first and the last can do without layers.")
    starts = [*layers, layers[-1] + 1]
    edges = [0, *(starts[count] for count in itertools.accumulate(counts[:-1])), block_count]
    return [stop - start for start, stop in itertools.pairwise(edges)]


@lru_cache(maxsize=64)  # a start-up asks several times
def _balanced_sizes(costs: tuple[float, ...], placement: tuple[int, ...]) -> tuple[int, ...]:
    """Returns each stage's number of blocks.

    It starts from equal counts, and moves one block from a stage to another for as long as that helps.
    """
    count = len(placement)
    running = np.array([0.0, *itertools.accumulate(costs)])
    shares = _rounded((running - running[:, None]) / running[-1], 9)  # of the blocks from one edge to another
    stages_by_rank = np.argsort(placement, kind="stable").reshape(max(placement) + 1, -1)

    def imbalance(sizes: np.ndarray) -> np.ndarray:
        """Rates each row of sizes. Of two ratings, the one that is smaller where they first differ is better."""
        stops = sizes.cumsum(axis=1)
        stage_costs = shares[stops - sizes, stops]
        rank_costs = _rounded(stage_costs[:, stages_by_rank].cumsum(axis=2)[:, :, -1], 7)  # added up in order
        largest_first = [np.sort(each, axis=1)[:, ::-1] for each in (rank_costs, stage_costs)]
        # In a tie, early stages get less: they hold the activations of more micro-batches.
        return np.hstack([*largest_first, sizes])

    sizes = np.array([len(split_range(len(costs), count, stage)) for stage in range(count)])
    rating = imbalance(sizes[None])[0]
    one_block = np.eye(count, dtype=int)
    has_moved = True
    while has_moved:
        has_moved = False
        for giver in range(count):
            first_taker = 0
            while sizes[giver] > 1 and first_taker < count:
                trials = sizes - one_block[giver] + one_block[first_taker:]
                ratings = imbalance(trials)
                decisive = (ratings != rating).argmax(axis=1)
                better = np.flatnonzero(ratings[np.arange(len(trials)), decisive] < rating[decisive])
                if not len(better):
                    break
                sizes, rating, has_moved = trials[better[0]], ratings[better[0]], True
                first_taker += better[0] + 1
    return tuple(sizes.tolist())


def _rounded(values: np.ndarray, digits: int) -> np.ndarray:
    """Rounds exactly, as Python does. NumPy's own rounding errs near a half."""
    distinct = np.unique(values)
    return np.array([round(value, digits) for value in distinct.tolist()])[np.searchsorted(distinct, values)]


def recompute_mode(index: int, partition: Partition, compute: ComputeConfig) -> str | None:
    limit = compute.recomputed_layers
    is_chosen = partition.blocks[index].is_layer and (limit is None or partition.earlier_layers(index) < limit)
    return compute.recompute if is_chosen else None


def partition_model(model: Model, layout: LayoutConfig) -> Partition:
    """Assigns a model's blocks to the stages, or raises `UserError` if the model cannot take this layout."""
    require_layout(model, layout)
    return partition_blocks(model.blocks(), layout)


def require_layout(model: Model, layout: LayoutConfig) -> None:
    """Raises `UserError` if the model cannot be split over this layout's axes."""
    require(
        layout.cp == 1 or model.supports_context_parallel,
        f"{type(model).__name__} does not support context parallelism. Drop --cp {layout.cp}.",
    )
    has_experts = model.has_experts or (model.teacher and model.teacher.has_experts)
    require(layout.ep == 1 or has_experts, f"--ep {layout.ep} deals out experts, and this model has none.")
    model.check_layout(layout)
    if model.teacher:
        try:
            partition_model(model.teacher, teacher_layout(model.teacher, layout))
        except UserError as error:
            raise UserError(f"--teacher is split as the student is, but cannot be. {error}") from None


def teacher_layout(teacher: Model, layout: LayoutConfig) -> LayoutConfig:
    """Returns the student's layout, with stages that are balanced by the teacher's own costs."""
    ep = layout.ep if teacher.has_experts else 1
    return replace(layout, dp=layout.replicas, ep=ep, pipeline_layers=(), deepspeed=False)
