"""What ZeRO's transfers and the optimizer add to a step. Transfers hide only while no other axis uses their link."""

from typing import NamedTuple

import numpy as np

from megatron_lite.config.cluster import ClusterConfig
from megatron_lite.planning.candidate import Candidate
from megatron_lite.planning.interconnect import interconnect_of
from megatron_lite.planning.local_blocks import element_bytes
from megatron_lite.planning.stage_times import StageTimes

_UPDATE_BYTES = 34  # for each parameter: the norm's pass and AdamW's
_HOST_BANDWIDTH = 10e9  # bytes/s for each rank, at which an offloaded update is assumed to run


class ZeroTime(NamedTuple):
    """What ZeRO costs in a step. The two single figures are those of the pipeline rank with the most."""

    exposed: float  # seconds by which its transfers and the update lengthen the step
    link_seconds: np.ndarray  # in a step, for each pipeline rank and each link
    sent: float  # bytes in a step


def zero_time(candidate: Candidate, cluster: ClusterConfig, times: StageTimes) -> ZeroTime:
    layout, counts, links = candidate.layout, candidate.parameters, interconnect_of(cluster)
    stage, count, trained = layout.zero_stage, candidate.micro_batches, candidate.trained_fraction
    dense = counts.layers + counts.tables
    total = np.maximum(1, dense + counts.experts)
    gradient_bytes = trained * (2 if candidate.compute.grad_reduce_in_bf16 else 4)
    weight_bytes = element_bytes(candidate.compute) * (1 if stage == 3 else trained) if stage else 0
    # For one byte of each parameter: a pass among the ranks that shard, and an all-reduce among a shard's replicas.
    sharding, summing = np.zeros((2, layout.pp, 2))
    sharded, summed, updated = np.zeros((3, layout.pp))
    for size, shards, replicas, stride in (
        (dense, layout.dp_shard, layout.dp_replicate, layout.tp),
        (counts.experts, layout.edp_shard, layout.edp_replicate, layout.ep),
    ):
        if not stage:
            shards, replicas = 1, shards * replicas
        among_shards, among_replicas = size * (1 - 1 / shards), 2 * size / shards * (1 - 1 / replicas)
        sharding += among_shards[:, None] * links.ring(shards, stride)
        summing += among_replicas[:, None] * links.ring(replicas, stride * shards)
        sharded, summed, updated = sharded + among_shards, summed + among_replicas, updated + trained * size / shards
    # Each block is a collective of its own, whose ring delays it on the slower link.
    blocks = candidate.stages.by_rank.sum(axis=1)[:, None]
    hops = blocks * links.hop_latency * (layout.dp_shard - 1) * (sharding > 0) if stage else 0.0
    summing = gradient_bytes * summing + blocks * links.hop_latency * 2 * np.log2(layout.dp_replicate) * (summing > 0)
    gather, reduction = weight_bytes * sharding + hops, gradient_bytes * sharding + hops
    # ZeRO-3 gathers again for backward, except for the embedding, the head and the weights that are still whole.
    again = np.maximum(0, counts.layers + counts.experts - 2 * counts.largest_block) / total * (stage == 3)
    regather = again[:, None] * gather
    gathers, reductions = count if stage == 3 else 1, count if stage >= 2 else 1
    # The first block's weights are needed first and its gradients come last, so they have nothing to hide behind.
    first = (counts.first_block / total)[:, None]
    last = reduction + summing
    forward, backward = _windows(candidate, times)
    exposed = np.maximum(gather - forward, first * gather).max(axis=1)
    exposed += np.maximum(last + regather - backward, first * last).max(axis=1)
    if stage == 3:
        exposed += (count - 1) * np.maximum(0, gather - times.free_in_forward).max(axis=1)
    if stage >= 2:
        exposed += (count - 1) * np.maximum(0, reduction + regather - times.free_in_backward).max(axis=1)
    sent = sharded * (gathers * weight_bytes * (1 + again) + reductions * gradient_bytes) + summed * gradient_bytes
    exposed += links.cpu_seconds_per_byte * sent
    exposed += _UPDATE_BYTES * updated / (_HOST_BANDWIDTH if layout.offload else cluster.gpu_spec.memory_bandwidth)
    link_seconds = gathers * (gather + regather) + reductions * reduction + summing
    return ZeroTime(float(exposed.max()), link_seconds, float(sent.max()))


def _windows(candidate: Candidate, times: StageTimes) -> tuple[np.ndarray, np.ndarray]:
    """Returns the free time of each link behind which a step's first gathers and its last reductions can hide."""
    layout = candidate.layout
    # A whole round of micro-batches passes one stage before the rank's next stage needs its weights.
    chunks = layout.stages // layout.pp
    in_round = min(layout.pp, candidate.micro_batches) if layout.zero_stage < 2 else 1
    micro_batches = (1 + (chunks - 1) * in_round) / chunks
    return micro_batches * times.free_in_forward, micro_batches * times.free_in_backward
