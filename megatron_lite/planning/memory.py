"""The tensors that a rank holds at its peak. The runtime, its libraries and fragmentation come on top."""

import math
import operator
from dataclasses import astuple, dataclass

from megatron_lite.pipeline.simulator import peak_activations
from megatron_lite.planning.candidate import Candidate, ModelState
from megatron_lite.tensor_parallel.head import tokens_per_chunk


@dataclass(frozen=True)
class Memory:
    """In bytes."""

    weights: float
    gradients: float
    optimizer: float  # the moments, and the masters if the weights are not fp32
    activations: float
    working: float  # what lives only within one block

    @property
    def total(self) -> float:
        return sum(astuple(self))


def peak_memory(candidate: Candidate) -> Memory:
    """Of the fullest rank."""
    stages = candidate.partition.stages
    kept, kept_for_weights = (
        [sum(candidate.bytes_of(i, getattr(candidate.usages[i], kind)) for i in stage) for stage in stages]
        for kind in ("kept", "kept_for_weights")
    )
    for number, stage in enumerate(stages):
        kept[number] += sum(_received_tokens(candidate, index) for index in stage)
    schedule = candidate.schedule
    ranks = []
    for rank in range(candidate.layout.pp):
        dense, experts = (_state(candidate, state) for state in candidate.states(rank))
        weights, gradients, optimizer = map(operator.add, dense, experts)
        activations = peak_activations(schedule, rank, kept, kept_for_weights)
        ranks.append(Memory(weights, gradients, optimizer, activations, _working(candidate, rank)))
    return max(ranks, key=lambda memory: memory.total)


def _received_tokens(candidate: Candidate, index: int) -> float:
    routing = candidate.usages[index].routing
    return candidate.sent_tokens(index) if routing and routing.keeps_tokens else 0.0


def _state(candidate: Candidate, state: ModelState) -> tuple[float, float, float]:
    layout, parameters = candidate.layout, state.parameters

    def sharded(size: float, from_stage: int) -> float:
        return size / state.shards if layout.zero_stage >= from_stage else size

    weights, gradients = (
        sharded(parameters * candidate.element_bytes, 3),
        sharded(parameters * 4 * candidate.trained_share, 2),
    )
    main_parameters = 0 if candidate.element_bytes == 4 else parameters * 4
    if layout.offload:
        return weights if layout.zero_stage < 3 else 0, gradients if layout.zero_stage < 2 else 0, 0
    return weights, gradients, sharded((state.optimizer_bytes + main_parameters) * candidate.trained_share, 1)


def _working(candidate: Candidate, rank: int) -> float:
    layout, compute, largest = candidate.layout, candidate.compute, 0.0
    for index in candidate.partition.blocks_of(rank):
        usage, plain = candidate.usages[index], candidate.model.usage(index, None, bool(compute.compile))
        # What is recomputed, and the gradients of the widest activations.
        working = 1.5 * candidate.bytes_of(index, plain.kept) - candidate.bytes_of(index, usage.kept)
        if compute.mlp_chunk_size:  # of the MLP's part of that, one chunk's
            without_mlp = candidate.model.usage(index, "mlp", bool(compute.compile))
            mlp = candidate.bytes_of(index, plain.kept) - candidate.bytes_of(index, without_mlp.kept)
            working -= 1.5 * mlp * max(0, 1 - compute.mlp_chunk_size / (candidate.samples * candidate.model.seq_length))
        if layout.cp > 1:  # two visitors' keys and values, and three fp32 gradients of them
            working += usage.cp_comm * candidate.samples * candidate.share(index) * (2 * candidate.element_bytes + 12)
        if usage.routing:  # two copies of the tokens for each of their experts, and those on their way
            copies = 2 * usage.routing.top_k * usage.output * candidate.samples * candidate.element_bytes / layout.tp
            working += copies + 2 * candidate.sent_tokens(index)
        tokens, vocabulary = usage.logits
        if vocabulary:
            width = -(-vocabulary // layout.tp)
            logits = width * tokens_per_chunk(math.ceil(tokens * candidate.samples), width, compute.device or "cpu")
            is_in_place = compute.compile or candidate.element_bytes == 4
            working += logits * (candidate.element_bytes if is_in_place else 14)
        largest = max(largest, working)
    sizes = sorted(map(candidate.block_size, candidate.partition.blocks_of(rank)))
    bucket = sizes[-1]
    # gloo's reduce-scatter receives every other rank's term before it adds.
    receiving = 4 * bucket * (1 - 1 / layout.dp_shard) if compute.device == "cpu" and layout.zero_stage else 0
    if layout.zero_stage < 2:
        return max(largest, receiving)
    # One block's gradients are whole while others are being reduced. Weights are prefetched up to twice the largest.
    whole = 4 * sum(sizes[-3:]) + 2 * candidate.element_bytes * bucket * (layout.zero_stage == 3)
    return largest + whole + receiving
