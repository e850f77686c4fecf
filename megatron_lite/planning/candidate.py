"""One way to run a model, with the facts that the memory and the time model both start from."""

from dataclasses import dataclass
from functools import cached_property, lru_cache

import torch

from megatron_lite.config.layout import ComputeConfig, LayoutConfig
from megatron_lite.config.run import micro_batch_count
from megatron_lite.distributed.device import DTYPES
from megatron_lite.expert_parallel.dispatch import chance_of_visit
from megatron_lite.models.costs import BlockUsage, Footprint
from megatron_lite.models.model import Model
from megatron_lite.optim.adamw import AdamW
from megatron_lite.optim.optimizer import Optimizer, Role
from megatron_lite.pipeline.partition import Partition, partition_blocks, recompute_mode
from megatron_lite.pipeline.schedules import Schedule, training_schedule
from megatron_lite.sharding.parameters import declared_parameters
from megatron_lite.tensor_parallel.group import TensorParallelGroup


@dataclass(frozen=True)
class ModelState:
    """Parameters that ZeRO shards over the same ranks, before it does."""

    parameters: int
    optimizer_bytes: float
    shards: int
    replicas: int  # of each shard
    stride: int  # between the ranks that shard them


@dataclass(frozen=True)
class Candidate:
    model: Model
    layout: LayoutConfig
    compute: ComputeConfig
    micro_batch: int
    global_batch: int
    optimizer: type[Optimizer] = AdamW
    trained_share: float = 1.0  # of the parameters; LoRA's adapters count as a share of the weights that they adapt

    @cached_property
    def partition(self) -> Partition:
        layout = self.layout
        fields = {
            name: getattr(layout, name) for name in ("pp", "pipeline_schedule", "virtual_stages", "pipeline_layers")
        }
        return _partition(self.model, LayoutConfig(**fields))

    @property
    def micro_batches(self) -> int:
        return micro_batch_count(self.global_batch, self.micro_batch, self.layout.replicas)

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
        """Counts each dense parameter on the first tensor-parallel rank, whose shards are the largest."""
        return _parameters(self.model, index, self.layout.tp)[0]

    def block_experts(self, index: int) -> int:
        """Counts the parameters of a block's experts on the first expert-parallel rank, which has the most."""
        routing = self.usages[index].routing
        if routing is None:
            return 0
        return _parameters(self.model, index, 1)[1] // routing.experts * -(-routing.experts // self.layout.ep)

    def block_size(self, index: int) -> int:
        return sum(self.block_parameters(index).values()) + self.block_experts(index)

    def sent_tokens(self, index: int) -> float:
        """Returns the bytes of a micro-batch's tokens that a rank sends to experts, its own among them."""
        routing, ranks = self.usages[index].routing, self.layout.ep
        if routing is None or ranks == 1:
            return 0.0
        copies = ranks * chance_of_visit(routing.experts, -(-routing.experts // ranks), routing.top_k)
        return copies * self.usages[index].output * self.samples * self.element_bytes / self.layout.tp

    def share(self, index: int) -> float:
        """Returns the first tensor-parallel rank's part of the block's work."""
        whole = sum(_parameters(self.model, index, 1)[0].values())
        return sum(self.block_parameters(index).values()) / whole if whole else 1 / self.layout.tp

    def states(self, rank: int) -> tuple[ModelState, ModelState]:
        """Describes that pipeline rank's dense parameters, and its experts."""
        layout, blocks = self.layout, self.partition.blocks_of(rank)
        dense: dict[str, tuple[int, Role]] = {
            name: (count, "matrix" if self.partition.blocks[index].is_layer else "embedding")
            for index in blocks
            for name, count in self.block_parameters(index).items()
        }
        parameters = sum(count for count, _ in dense.values())
        optimizer_bytes = sum(count * self.optimizer.state_bytes(role) for count, role in dense.values())
        experts = sum(map(self.block_experts, blocks))
        expert_bytes = experts * self.optimizer.state_bytes("matrix")
        return (
            ModelState(parameters, optimizer_bytes, layout.dp_shard, layout.dp_replicate, layout.tp),
            ModelState(experts, expert_bytes, layout.edp_shard, layout.edp_replicate, layout.ep),
        )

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
def _parameters(model: Model, index: int, ranks: int) -> tuple[dict[str, int], int]:
    """Counts each dense parameter on the first of that many TP ranks, and those of all experts together."""
    with torch.device("meta"):
        block = model.build_block(index, TensorParallelGroup(tuple(range(ranks))))
    shardings = [sharding for _, _, sharding in declared_parameters(block)]
    dense = {sharding.name: sharding.numel for sharding in shardings if not sharding.experts}
    return dense, sum(sharding.numel for sharding in shardings if sharding.experts)
