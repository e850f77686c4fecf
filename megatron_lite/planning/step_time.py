"""A step's time, from arithmetic, bandwidths and the pipeline simulator."""

from dataclasses import dataclass
from typing import NamedTuple

from megatron_lite.config.cluster import ClusterConfig
from megatron_lite.models.costs import Cost
from megatron_lite.pipeline.simulator import Timeline, simulate
from megatron_lite.planning.candidate import Candidate, ModelState

# Assumptions, not measurements.
_LINK_EFFICIENCY = 0.75
_LATENCY_SECONDS = 20e-6
_HOP_SECONDS = 5e-6  # for each member of a collective's ring
_HALF_SPEED_FLOPS = 1e11  # a block with this much forward work on one GPU runs at half the efficiency


@dataclass(frozen=True)
class StepTime:
    seconds: float
    timeline: Timeline
    traffic: dict[str, float]  # bytes that the busiest rank sends in a step, by axis


def least_seconds(candidate: Candidate, cluster: ClusterConfig) -> float:
    """A bound that needs no simulation: the busiest rank's work."""
    costs, ranks = _stage_costs(candidate, cluster), range(candidate.layout.pp)
    return candidate.micro_batches * max(sum(costs[s].total for s in candidate.partition.stages_of(r)) for r in ranks)


def step_time(candidate: Candidate, cluster: ClusterConfig) -> StepTime:
    layout, ranks, count = candidate.layout, range(candidate.layout.pp), candidate.micro_batches
    costs = _stage_costs(candidate, cluster)
    handed_on = max(usage.output for usage in candidate.usages) * candidate.samples * candidate.stream_bytes
    handed_on /= layout.tp if layout.sequence_parallel else 1
    timeline = simulate(candidate.schedule, costs, _transfer_seconds(handed_on, cluster, layout.world_size))
    blocks_of = candidate.partition.blocks_of
    states = max(map(candidate.states, ranks), key=lambda states: sum(state.parameters for state in states))
    transfers = [_zero_transfers(candidate, cluster, state) for state in states if state.parameters]
    # Data-parallel transfers hide behind the passes in which they run, all but one block's.
    passes = count if layout.zero_stage >= 2 else 1
    cover = max(timeline.busy_time(rank) for rank in ranks) / count * passes
    sharding, summing = sum(each.sharding for each in transfers), sum(each.summing for each in transfers)
    exposed = max(sharding - cover, sharding / len(blocks_of(0)))
    # The replicas of a shard sum it once a step, behind the last micro-batch.
    exposed += max(summing - cover / passes / 2, summing / len(blocks_of(0)))
    updated = sum(state.parameters / (state.shards if layout.zero_stage else 1) for state in states)
    update = 34 * updated / cluster.gpu_spec.memory_bandwidth  # the norm's pass and AdamW's
    traffic = {
        "tp": max(sum(_tp_bytes(candidate, index) for index in blocks_of(rank)) for rank in ranks) * 2.5 * count,
        "cp": max(sum(_cp_bytes(candidate, i) for i in blocks_of(rank)) for rank in ranks) * 4 * count,
        "ep": max(sum(_ep_bytes(candidate, i) for i in blocks_of(rank)) for rank in ranks) * 2 * count,
        "pp": 2 * handed_on * count * (layout.stages // layout.pp) * (layout.pp > 1),
        "dp": sum(each.sent for each in transfers),
    }
    return StepTime(timeline.duration + exposed + update, timeline, traffic)


class _ZeroTransfers(NamedTuple):
    sent: float  # bytes in a step
    sharding: float  # seconds among the ranks that shard
    summing: float  # seconds among the replicas of a shard


def _zero_transfers(candidate: Candidate, cluster: ClusterConfig, state: ModelState) -> _ZeroTransfers:
    stage, count = candidate.layout.zero_stage, candidate.micro_batches
    reductions, gathers = count if stage >= 2 else 1, 2 * count if stage == 3 else 1
    gradient_bytes = 2 if candidate.compute.grad_reduce_in_bf16 else 4
    per_parameter = reductions * gradient_bytes + gathers * (candidate.element_bytes if stage else gradient_bytes)
    sharded = per_parameter * state.parameters * (1 - 1 / state.shards)
    replicated = 2 * gradient_bytes * state.parameters / state.shards * (1 - 1 / state.replicas)
    span = state.stride * state.shards
    hops = len(candidate.partition.blocks_of(0)) * (reductions + gathers) * (state.shards - 1)
    return _ZeroTransfers(
        sharded + replicated,
        _transfer_seconds(sharded, cluster, span, state.stride) + hops * _HOP_SECONDS if sharded else 0.0,
        _transfer_seconds(replicated, cluster, span * state.replicas, span) if replicated else 0.0,
    )


def _stage_costs(candidate: Candidate, cluster: ClusterConfig) -> list[Cost]:
    return [sum((_block_cost(candidate, cluster, i) for i in stage), Cost()) for stage in candidate.partition.stages]


def _block_cost(candidate: Candidate, cluster: ClusterConfig, index: int) -> Cost:
    flops, usage = candidate.partition.blocks[index].cost, candidate.usages[index]
    samples = candidate.samples * candidate.share(index)
    peak = cluster.gpu_spec.flops / (1 if candidate.element_bytes == 2 else 16)
    seconds = samples / (peak * cluster.efficiency) * (1 + _HALF_SPEED_FLOPS / max(flops.forward * samples, 1))
    tp_comm = _tp_bytes(candidate, index)
    exchange = _transfer_seconds(tp_comm, cluster, candidate.layout.tp) + 3 * _LATENCY_SECONDS if tp_comm else 0.0
    # The ring's transfers hide behind attention, which is taken to be a third of the block.
    ring = _transfer_seconds(_cp_bytes(candidate, index), cluster, candidate.layout.tp * candidate.layout.cp)
    ring = ring if usage.cp_comm and candidate.layout.cp > 1 else 0.0
    forward = flops.forward * seconds + exchange + max(0.1 * ring, ring - flops.forward * seconds / 3)
    # Half of the all-to-alls hide behind the experts' matmuls, and their counts stall the host.
    all_to_all = _transfer_seconds(_ep_bytes(candidate, index), cluster, candidate.layout.ep)
    all_to_all = max(all_to_all / 2, all_to_all - flops.forward * seconds / 4) if _ep_bytes(candidate, index) else 0.0
    forward += all_to_all + (5 * _LATENCY_SECONDS if all_to_all else 0.0)
    repeated = usage.recomputed or 0.1 * (usage.kept != candidate.model.usage(index, None, True).kept)
    # Half of backward's collectives hide behind the weight gradients, unless those are deferred.
    hidden = 0.0 if candidate.layout.schedule in ("zero-bubble", "zbv") else 0.5
    backward = flops.input_gradient * seconds + (1 - hidden) * exchange + repeated * forward
    backward += max(0.3 * ring, 3 * ring - flops.input_gradient * seconds / 2)  # fp32 gradients travel too
    # Each micro-batch reads all local experts and adds to their fp32 gradients, however few tokens each gets.
    per_byte = candidate.block_experts(index) / cluster.gpu_spec.memory_bandwidth
    reading = candidate.element_bytes * per_byte
    return Cost(forward + reading, backward + all_to_all + reading, flops.weight_gradient * seconds + 8 * per_byte)


def _ep_bytes(candidate: Candidate, index: int) -> float:
    """Returns the bytes that a rank sends in a block's forward pass: tokens to experts, and results back."""
    return 2 * candidate.sent_tokens(index) * (1 - 1 / candidate.layout.ep)


def _tp_bytes(candidate: Candidate, index: int) -> float:
    """Bytes that a rank sends in a block's forward pass: a sum is a reduce-scatter and an all-gather."""
    elements = candidate.usages[index].tp_comm * candidate.samples
    return elements * (candidate.element_bytes + candidate.stream_bytes) * (1 - 1 / candidate.layout.tp)


def _cp_bytes(candidate: Candidate, index: int) -> float:
    """Bytes of keys and values that a rank sends in a block's forward pass."""
    elements = candidate.usages[index].cp_comm * candidate.samples * candidate.share(index)
    return elements * candidate.element_bytes * (candidate.layout.cp - 1)


def _transfer_seconds(size: float, cluster: ClusterConfig, span: int, stride: int | None = None) -> float:
    """A group with several members in each machine, every `stride`-th rank, uses the network links of all of them."""
    members = max(1, cluster.gpus_per_node // stride) if stride else 1
    bandwidth = min(cluster.gpu_spec.link_bandwidth, cluster.bandwidth(span) * members)
    return _LATENCY_SECONDS + size / (bandwidth * _LINK_EFFICIENCY)
