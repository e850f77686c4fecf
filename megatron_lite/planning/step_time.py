"""A step's time, from arithmetic, bandwidths and the pipeline simulator."""

from dataclasses import dataclass

from megatron_lite.config.cluster import ClusterConfig
from megatron_lite.models.costs import Cost
from megatron_lite.pipeline.simulator import Timeline, simulate
from megatron_lite.planning.candidate import Candidate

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
    parameters, others = max(map(candidate.parameters, ranks)), 1 - 1 / layout.dp_shard
    gradient_bytes = 2 if candidate.compute.grad_reduce_in_bf16 else 4
    reduced = gradient_bytes * parameters * others
    gathered = (candidate.element_bytes if layout.zero_stage else gradient_bytes) * parameters * others
    reduced *= count if layout.zero_stage >= 2 else 1
    gathered *= 2 * count if layout.zero_stage == 3 else 1
    # Data-parallel transfers hide behind the passes in which they run, all but one block's.
    passes = count if layout.zero_stage >= 2 else 1
    cover = max(timeline.busy_time(rank) for rank in ranks) / count * passes
    transfer = _transfer_seconds(reduced + gathered, cluster, layout.tp * layout.dp_shard, layout.tp) if others else 0
    blocks_of = candidate.partition.blocks_of
    collectives = len(blocks_of(0)) * (passes + (2 * count if layout.zero_stage == 3 else 1))
    transfer += collectives * (layout.dp_shard - 1) * _HOP_SECONDS
    exposed = max(transfer - cover, transfer / len(blocks_of(0)))
    # The replicas of a shard sum it once a step, behind the last micro-batch.
    replicated = 2 * gradient_bytes * parameters / layout.dp_shard * (1 - 1 / layout.dp_replicate)
    if replicated:
        summing = _transfer_seconds(replicated, cluster, layout.tp * layout.dp_cp, layout.tp * layout.dp_shard)
        exposed += max(summing - cover / passes / 2, summing / len(blocks_of(0)))
    updated = parameters / (layout.dp_shard if layout.zero_stage else 1)
    update = 34 * updated / cluster.gpu_spec.memory_bandwidth  # the norm's pass and AdamW's
    traffic = {
        "tp": max(sum(_tp_bytes(candidate, index) for index in blocks_of(rank)) for rank in ranks) * 2.5 * count,
        "cp": max(sum(_cp_bytes(candidate, i) for i in blocks_of(rank)) for rank in ranks) * 4 * count,
        "pp": 2 * handed_on * count * (layout.stages // layout.pp) * (layout.pp > 1),
        "dp": reduced + gathered + replicated,
    }
    return StepTime(timeline.duration + exposed + update, timeline, traffic)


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
    repeated = usage.recomputed or 0.1 * (usage.kept != candidate.model.usage(index, None, True).kept)
    # Half of backward's collectives hide behind the weight gradients, unless those are deferred.
    hidden = 0.0 if candidate.layout.schedule in ("zero-bubble", "zbv") else 0.5
    backward = flops.input_gradient * seconds + (1 - hidden) * exchange + repeated * forward
    backward += max(0.3 * ring, 3 * ring - flops.input_gradient * seconds / 2)  # fp32 gradients travel too
    return Cost(forward, backward, flops.weight_gradient * seconds)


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
