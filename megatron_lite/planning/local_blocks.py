"""What one block costs one rank: its parameters, and a micro-batch's arithmetic, memory and traffic."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import torch

from megatron_lite.config.layout import ComputeConfig
from megatron_lite.distributed.device import DTYPES
from megatron_lite.expert_parallel.dispatch import chance_of_visit
from megatron_lite.models.costs import BlockInfo, BlockUsage, Cost, Footprint
from megatron_lite.models.model import Model
from megatron_lite.sharding.parameters import declared_parameters
from megatron_lite.tensor_parallel.group import TensorParallelGroup
from megatron_lite.tensor_parallel.head_chunks import tokens_per_chunk
from megatron_lite.tensor_parallel.linear import LocalLinear

_SELECTIVE_FRACTION = 0.1  # of a forward pass, that selective recomputation repeats


class BlockSplit(NamedTuple):
    """The parts of a layout that decide a rank's share of a block."""

    tp: int
    cp: int
    ep: int
    sequence_parallel: bool
    micro_batch: int


@dataclass(frozen=True, eq=False)
class LocalBlock:
    """A block on the first rank of TP and EP, whose shards are the largest. Sizes are in bytes, for one micro-batch."""

    is_layer: bool
    dense: Mapping[str, int]  # the elements of each parameter
    experts: int  # the elements of the local experts
    flops: Cost
    recomputed: float  # the share of the forward pass that runs twice
    is_selective: bool  # selective recomputation repeats no transfer
    kept: float  # activations saved from forward to backward
    kept_for_weights: float  # those that a deferred wgrad needs for longer
    working: float  # what lives only within the block
    output: float
    tp_bytes: float  # these three are sent in a forward pass
    cp_bytes: float
    ep_bytes: float
    tp_collectives: float


class BlockKinds(NamedTuple):
    """Groups a model's equal layers into kinds, so that each kind's costs are worked out once."""

    blocks: tuple[BlockInfo, ...]
    examples: tuple[int, ...]  # the first block of each kind
    kind_of: tuple[int, ...]  # for each block


@lru_cache(maxsize=4)
def block_kinds(model: Model) -> BlockKinds:
    blocks = tuple(model.blocks())
    keys = [(block.cost, model.usage(i, None, True)) if block.is_layer else i for i, block in enumerate(blocks)]
    distinct = list(dict.fromkeys(keys))
    return BlockKinds(blocks, tuple(map(keys.index, distinct)), tuple(map(distinct.index, keys)))


@lru_cache(maxsize=4096)
def local_blocks(model: Model, split: BlockSplit, compute: ComputeConfig, mode: str | None) -> tuple[LocalBlock, ...]:
    """Returns a rank's share of each kind of block, if layers recompute as `mode` says."""
    kinds = block_kinds(model)
    return tuple(_local_block(model, index, kinds.blocks[index], split, compute, mode) for index in kinds.examples)


def largest_layer_matrix(model: Model) -> int:
    """Returns the elements of the largest logical tensor in any layer."""
    kinds = block_kinds(model)
    layers = [index for index in kinds.examples if kinds.blocks[index].is_layer] or kinds.examples
    return max(_parameters(model, index, 1).largest_tensor for index in layers)


def element_bytes(compute: ComputeConfig) -> int:
    return DTYPES[compute.precision or "fp32"].itemsize


def _local_block(
    model: Model, index: int, block: BlockInfo, split: BlockSplit, compute: ComputeConfig, mode: str | None
) -> LocalBlock:
    mode = mode if block.is_layer else None
    if compute.mlp_chunk_size:  # which recomputes the MLP
        mode = {None: "mlp", "attention": "full"}.get(mode, mode)
    usage, plain, without_mlp = (model.usage(index, each, bool(compute.compile)) for each in (mode, None, "mlp"))
    samples, element = split.micro_batch / split.cp, element_bytes(compute)
    stream = model.activation_type(DTYPES[compute.precision or "fp32"]).itemsize  # of what passes between blocks
    local_stream = stream / (split.tp if split.sequence_parallel else 1)
    own, whole = _parameters(model, index, split.tp), _parameters(model, index, 1)
    share = own.for_all_tokens / whole.for_all_tokens if whole.for_all_tokens else 1 / split.tp

    def size(footprint: Footprint) -> float:
        return (
            (footprint.tp_sharded * share + footprint.replicated) * element + footprint.sp_sharded * local_stream
        ) * samples

    experts, sent_tokens = 0, 0.0
    # What is recomputed, and the gradients of the widest activations.
    working = 1.5 * size(plain.kept) - size(usage.kept) + _logits_bytes(usage, samples, split.tp, compute)
    if compute.mlp_chunk_size:  # of the MLP's part of that, one chunk's
        mlp = size(plain.kept) - size(without_mlp.kept)
        working -= 1.5 * mlp * max(0, 1 - compute.mlp_chunk_size / (samples * model.seq_length))
    if compute.fp8_format and block.is_layer:
        tokens_per_channel = samples * model.seq_length**2 / max(usage.output, 1)  # of the hidden size
        working += _fp8_bytes(max(own.dense.values(), default=0), tokens_per_channel, compute)
    if split.cp > 1:  # the keys and values of two other ranks, and three fp32 gradients of them
        working += usage.cp_comm * samples * share * (2 * element + 12)
    if routing := usage.routing:
        local_experts, tokens = -(-routing.experts // split.ep), usage.output * samples * element / split.tp
        experts = whole.experts // routing.experts * local_experts
        if split.ep > 1:  # the rank's own are among them
            sent_tokens = tokens * split.ep * chance_of_visit(routing.experts, local_experts, routing.top_k)
        working += 2 * routing.top_k * tokens + 2 * sent_tokens  # two copies for each expert, and those on their way
    cost, part = block.cost, samples * share
    return LocalBlock(
        is_layer=block.is_layer,
        dense=own.dense,
        experts=experts,
        flops=Cost(cost.forward * part, cost.input_gradient * part, cost.weight_gradient * part),
        recomputed=_SELECTIVE_FRACTION if mode == "selective" else usage.recomputed,
        is_selective=mode == "selective",
        kept=size(usage.kept) + (sent_tokens if routing and routing.keeps_tokens else 0.0),
        kept_for_weights=size(usage.kept_for_weights),
        working=working,
        output=usage.output * samples * local_stream,
        tp_bytes=usage.tp_comm * samples * (element + stream) * (1 - 1 / split.tp),  # a gather and a reduce-scatter
        cp_bytes=usage.cp_comm * part * element * (split.cp - 1),
        ep_bytes=2 * sent_tokens * (1 - 1 / split.ep),  # tokens to the experts, and results back
        tp_collectives=(4 if block.is_layer else 2) if usage.tp_comm and split.tp > 1 else 0,
    )


def _fp8_bytes(weight: int, tokens_per_channel: float, compute: ComputeConfig) -> float:
    """Returns what the casts of a layer's largest matmul hold: its weight, and the activations of its wide side."""
    wide = weight * tokens_per_channel
    uncompiled = 0 if compute.compile else 8 * max(weight, wide)  # a copy in fp32, and its quotient
    for_wgrad = wide + 4 * weight if compute.has_fp8_wgrad else 0  # a transposed copy, and the fp32 product
    return weight + wide + uncompiled + for_wgrad


def _logits_bytes(usage: BlockUsage, samples: float, tp: int, compute: ComputeConfig) -> float:
    tokens, vocabulary = usage.logits
    if not vocabulary:
        return 0.0
    width, element = -(-vocabulary // tp), element_bytes(compute)
    logits = width * tokens_per_chunk(math.ceil(tokens * samples), width, compute.device or "cpu")
    is_in_place = compute.compile or element == 4
    return logits * (element if is_in_place else 14)


class _Parameters(NamedTuple):
    """Numbers of elements."""

    dense: dict[str, int]  # of each parameter
    for_all_tokens: int  # of those together, without the matrices that a rank applies only to its local tokens
    experts: int
    largest_tensor: int  # a logical one, whole


@lru_cache(maxsize=1024)
def _parameters(model: Model, index: int, ranks: int) -> _Parameters:
    """Counts the dense parameters on the first of that many TP ranks, and those of all experts together."""
    with torch.device("meta"):
        block = model.build_block(index, TensorParallelGroup(tuple(range(ranks))))
    declared = [(module, sharding) for module, _, sharding in declared_parameters(block)]
    dense = {sharding.name: sharding.numel for _, sharding in declared if not sharding.experts}
    local = sum(sharding.numel for module, sharding in declared if isinstance(module, LocalLinear))
    experts = sum(sharding.numel for _, sharding in declared if sharding.experts)
    sizes = [math.prod(part.tensor.shape) for _, sharding in declared for part in sharding.slices]
    return _Parameters(dense, sum(dense.values()) - local, experts, max(sizes, default=0))
