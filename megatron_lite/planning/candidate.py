"""A model under one layout, micro-batch and recomputation, from which its memory and step time are predicted."""

from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np

from megatron_lite.config.fp8 import FP8_OPTIONS
from megatron_lite.config.layout import ComputeConfig, LayoutConfig
from megatron_lite.config.run import micro_batch_count
from megatron_lite.models.model import Model
from megatron_lite.optim.adamw import AdamW
from megatron_lite.optim.optimizer import Optimizer
from megatron_lite.planning.local_blocks import BlockSplit, LocalBlock, block_kinds, local_blocks
from megatron_lite.planning.stage_counts import StageCounts, count_stages
from megatron_lite.planning.steady_state import micro_batches_to_simulate


@dataclass(frozen=True, eq=False)
class RankParameters:
    """Counts parameters on each pipeline rank, before ZeRO shards them."""

    layers: np.ndarray  # the dense ones in layers
    tables: np.ndarray  # those of the other blocks, such as the embedding and the head
    experts: np.ndarray
    first_block: np.ndarray
    largest_block: np.ndarray
    three_largest_blocks: np.ndarray


@dataclass(frozen=True)
class Candidate:
    model: Model
    layout: LayoutConfig
    compute: ComputeConfig
    micro_batch: int
    global_batch: int
    optimizer: type[Optimizer] = AdamW
    trained_fraction: float = 1.0  # of the parameters, or for LoRA the adapters' size over the model's

    @cached_property
    def stages(self) -> StageCounts:
        return count_stages(self.model, self.layout, self.compute.recomputed_layers)

    @cached_property
    def split(self) -> BlockSplit:
        layout = self.layout
        return BlockSplit(layout.tp, layout.cp, layout.ep, layout.sequence_parallel, self.micro_batch)

    @cached_property
    def blocks(self) -> tuple[LocalBlock, ...]:
        """Returns a rank's share of each kind of block, in the order of the columns of `stages`."""
        plain = _without_recomputation(self.compute)
        return local_blocks(self.model, self.split, plain, None) + local_blocks(
            self.model, self.split, plain, self.compute.recompute
        )

    @cached_property
    def parameters(self) -> RankParameters:
        stages = count_stages(self.model, self.layout, None)
        return _rank_parameters(self.model, stages, self.layout.tp, self.layout.ep)

    @cached_property
    def micro_batches(self) -> int:
        return micro_batch_count(self.global_batch, self.micro_batch, self.layout.replicas)

    @cached_property
    def simulated_micro_batches(self) -> int:
        return micro_batches_to_simulate(self.layout.schedule, self.layout.pp, self.micro_batches)


@lru_cache(maxsize=1024)
def _without_recomputation(compute: ComputeConfig) -> ComputeConfig:
    return ComputeConfig(
        device=compute.device,
        precision=compute.precision,
        compile=compute.compile,
        mlp_chunk_size=compute.mlp_chunk_size,
        **{name: getattr(compute, name) for name in FP8_OPTIONS},
    )


@lru_cache(maxsize=2048)
def _rank_parameters(model: Model, stages: StageCounts, tp: int, ep: int) -> RankParameters:
    by_kind = local_blocks(model, BlockSplit(tp, 1, ep, True, 1), ComputeConfig(), None)
    kind_of = block_kinds(model).kind_of
    rows = []
    for rank in range(len(stages.by_rank)):
        blocks = [by_kind[kind_of[index]] for index in stages.partition.blocks_of(rank)]
        sizes = [sum(block.dense.values()) + block.experts for block in blocks]
        layers = sum(sum(block.dense.values()) for block in blocks if block.is_layer)
        # By name, as a tied embedding is held once.
        tables = {name: count for block in blocks if not block.is_layer for name, count in block.dense.items()}
        experts = sum(block.experts for block in blocks)
        rows.append((layers, sum(tables.values()), experts, sizes[0], max(sizes), sum(sorted(sizes)[-3:])))
    return RankParameters(*np.array(rows, dtype=float).T)
