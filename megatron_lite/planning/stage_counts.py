"""A model's pipeline stages as counts of each kind of block, so that a sum over a stage or a rank is cheap."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from megatron_lite.config.layout import ComputeConfig, LayoutConfig
from megatron_lite.models.model import Model
from megatron_lite.pipeline.partition import Partition, partition_blocks, recompute_mode
from megatron_lite.planning.local_blocks import block_kinds


@dataclass(frozen=True, eq=False)
class StageCounts:
    """Counts the blocks of each stage and of each pipeline rank.

    There is a column for each kind of block without recomputation, and then one for each kind with it.
    """

    partition: Partition
    by_stage: np.ndarray
    by_rank: np.ndarray

    def stage_sums(self, values: Sequence[float]) -> np.ndarray:
        return (self.by_stage * values).sum(axis=1)  # no matmul, whose rounding may differ between machines

    def rank_sums(self, values: Sequence[float]) -> np.ndarray:
        return (self.by_rank * values).sum(axis=1)

    def rank_maxima(self, values: Sequence[float]) -> np.ndarray:
        return ((self.by_rank > 0) * values).max(axis=1)


def count_stages(model: Model, layout: LayoutConfig, recomputed_layers: int | None) -> StageCounts:
    """Counts the blocks, where the first `recomputed_layers` of each stage recompute, or all for None."""
    return _counted(model, layout.pp, layout.schedule, layout.stages, layout.pipeline_layers, recomputed_layers)


@lru_cache(maxsize=2048)
def _counted(
    model: Model, pp: int, schedule: str, stages: int, layers: tuple[int, ...], recomputed_layers: int | None
) -> StageCounts:
    kinds, partition = block_kinds(model), _partition(model, pp, schedule, stages, layers)
    count = len(kinds.examples)
    compute = ComputeConfig(recompute_granularity="full", recompute_num_layers=recomputed_layers)  # any mode will do
    by_stage, by_rank = np.zeros((stages, 2 * count)), np.zeros((pp, 2 * count))
    for number, stage in enumerate(partition.stages):
        for index in stage:
            by_stage[number, kinds.kind_of[index] + (count if recompute_mode(index, partition, compute) else 0)] += 1
    np.add.at(by_rank, list(partition.placement), by_stage)
    return StageCounts(partition, by_stage, by_rank)


@lru_cache(maxsize=256)
def _partition(model: Model, pp: int, schedule: str, stages: int, layers: tuple[int, ...]) -> Partition:
    layout = LayoutConfig(pp=pp, pipeline_schedule=schedule, virtual_stages=stages // pp, pipeline_layers=layers)
    return partition_blocks(block_kinds(model).blocks, layout)
