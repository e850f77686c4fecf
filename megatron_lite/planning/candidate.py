"""One way to run a model, with the facts that the memory and the time model both start from."""

from dataclasses import dataclass
from functools import cached_property, lru_cache

import torch

from megatron_lite.config.layout import ComputeConfig, LayoutConfig
from megatron_lite.distributed.device import DTYPES
from megatron_lite.models.costs import BlockUsage, Footprint
from megatron_lite.models.model import Model
from megatron_lite.optim.adamw import AdamW
from megatron_lite.optim.optimizer import Optimizer, Role
from megatron_lite.pipeline.partition import Partition, partition_blocks, recompute_mode
from megatron_lite.pipeline.schedules import Schedule, training_schedule
from megatron_lite.sharding.parameters import declared_parameters
from megatron_lite.tensor_parallel.group import TensorParallelGroup


@dataclass(frozen=True)
class Candidate:
    model: Model
    layout: LayoutConfig
    compute: ComputeConfig
    micro_batch: int
    global_batch: int
    optimizer: type[Optimizer] = AdamW

    @cached_property
    def partition(self) -> Partition:
        layout = self.layout
        fields = {
            name: getattr(layout, name) for name in ("pp", "pipeline_schedule", "virtual_stages", "pipeline_layers")
        }
        return _partition(self.model, LayoutConfig(**fields))

    @property
    def micro_batches(self) -> int:
        return self.global_batch // (self.micro_batch * self.layout.replicas)

    @property
    def samples(self) -> float:
        """What a rank holds of a micro-batch."""
        return self.micro_batch / self.layout.cp

    @property
    def schedule(self) -> Schedule:
        return training_schedule(self.layout.schedule, self.layout.pp, self.layout.stages, self.micro_batches)

    @property
    def element_bytes(self) -> int:
        return DTYPES[self.compute.precision or "fp32"].itemsize

    @property
    def stream_bytes(self) -> int:
        """Of an element of what passes between blocks."""
        return self.model.activation_type(DTYPES[self.compute.precision or "fp32"]).itemsize

    @cached_property
    def usages(self) -> list[BlockUsage]:
        blocks = range(len(self.partition.blocks))
        modes = (recompute_mode(index, self.partition, self.compute) for index in blocks)
        if self.compute.mlp_chunk_size:  # which recomputes the MLP
            modes = ("mlp" if mode is None else "full" if mode == "attention" else mode for mode in modes)
        return [self.model.usage(index, mode, bool(self.compute.compile)) for index, mode in enumerate(modes)]

    def block_parameters(self, index: int) -> dict[str, int]:
        """On the first tensor-parallel rank, whose shares are the largest."""
        return _parameters(self.model, index, self.layout.tp)

    def share(self, index: int) -> float:
        """That rank's part of the block's work."""
        whole = sum(_parameters(self.model, index, 1).values())
        return sum(self.block_parameters(index).values()) / whole if whole else 1 / self.layout.tp

    def parameters(self, rank: int) -> int:
        blocks = self.partition.blocks_of(rank)
        return sum({name: n for index in blocks for name, n in self.block_parameters(index).items()}.values())

    def optimizer_bytes(self, rank: int) -> float:
        """Returns the size of the optimizer's state for that pipeline rank's parameters, before ZeRO shards it."""
        roles: dict[str, tuple[int, Role]] = {
            name: (count, "matrix" if self.partition.blocks[index].is_layer else "embedding")
            for index in self.partition.blocks_of(rank)
            for name, count in self.block_parameters(index).items()
        }
        return sum(count * self.optimizer.state_bytes(role) for count, role in roles.values())

    def bytes_of(self, index: int, footprint: Footprint) -> float:
        """For one micro-batch."""
        stream = (
            self.stream_bytes
            / self.element_bytes
            * footprint.sp_sharded
            / (self.layout.tp if self.layout.sequence_parallel else 1)
        )
        return (
            (footprint.tp_sharded * self.share(index) + stream + footprint.replicated)
            * self.samples
            * self.element_bytes
        )


@lru_cache(maxsize=256)
def _partition(model: Model, layout: LayoutConfig) -> Partition:
    return partition_blocks(model.blocks(), layout)


@lru_cache(maxsize=4096)
def _parameters(model: Model, index: int, ranks: int) -> dict[str, int]:
    with torch.device("meta"):
        block = model.build_block(index, TensorParallelGroup(tuple(range(ranks))))
    return {sharding.name: sharding.numel for _, _, sharding in declared_parameters(block)}
