"""A micro-batch's forward and backward time in each pipeline stage, with the transfers of TP, CP and EP in it."""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from megatron_lite.config.cluster import ClusterConfig
from megatron_lite.models.costs import Cost
from megatron_lite.planning.candidate import Candidate
from megatron_lite.planning.interconnect import interconnect_of
from megatron_lite.planning.local_blocks import BlockSplit, LocalBlock, block_kinds, element_bytes
from megatron_lite.planning.stage_counts import StageCounts

# A block with this much forward work on one rank runs at half the efficiency. The GPU's figure is an assumption.
_HALF_SPEED_FLOPS, _HALF_SPEED_FLOPS_ON_CPU = 1e11, 3e8
# What a forward and a backward pass send, in units of the first. TP gathers its inputs again for the weight
# gradients, and CP's ring also carries fp32 gradients.
TP_VOLUMES, CP_VOLUMES, EP_VOLUMES = (1, 1.5), (1, 3), (1, 1)


@dataclass(frozen=True, eq=False)
class BlockTime:
    cost: Cost  # seconds
    forward_links: np.ndarray  # seconds for which the forward pass occupies each link
    backward_links: np.ndarray


@dataclass(frozen=True, eq=False)
class StageTimes:
    """Seconds for one micro-batch. The arrays of links have a row for each pipeline rank and a column for each link."""

    by_stage: np.ndarray  # a row for each stage, with the three parts of its `Cost`
    boundary_bytes: float  # bytes between two stages
    p2p_seconds: float  # to send those bytes
    busy: np.ndarray  # the forward and backward work of each rank
    bubble: np.ndarray  # for which each rank must idle in a step, while the pipeline fills and drains
    link_seconds: np.ndarray  # for which TP, CP, EP and PP together occupy each link
    free_in_forward: np.ndarray  # for which each link is idle during the layers' forward passes
    free_in_backward: np.ndarray

    @property
    def costs(self) -> list[Cost]:
        return [Cost(*row) for row in self.by_stage.tolist()]


def stage_times(candidate: Candidate, cluster: ClusterConfig) -> StageTimes:
    times = _block_times(candidate, cluster)
    return _stage_times(candidate.stages, candidate.blocks, times, candidate.layout.defers_wgrads, cluster)


def whole_model_seconds(candidate: Candidate, cluster: ClusterConfig) -> float:
    """Returns the time of a micro-batch's passes through all blocks, without recomputation."""
    times = _block_times(candidate, cluster)
    return sum(times[kind].cost.total for kind in block_kinds(candidate.model).kind_of)


def _block_times(candidate: Candidate, cluster: ClusterConfig) -> tuple[BlockTime, ...]:
    element, trained = element_bytes(candidate.compute), candidate.trained_fraction
    return _cached_block_times(
        candidate.blocks, candidate.split, element, candidate.layout.defers_wgrads, trained, cluster
    )


@lru_cache(maxsize=2048)
def _cached_block_times(
    blocks: tuple[LocalBlock, ...],
    split: BlockSplit,
    element: int,
    defers_wgrads: bool,
    trained_fraction: float,
    cluster: ClusterConfig,
) -> tuple[BlockTime, ...]:
    return tuple(_block_time(block, split, element, defers_wgrads, trained_fraction, cluster) for block in blocks)


def _block_time(
    block: LocalBlock, split: BlockSplit, element: int, defers_wgrads: bool, trained: float, cluster: ClusterConfig
) -> BlockTime:
    links, flops, spec = interconnect_of(cluster), block.flops, cluster.gpu_spec
    per_flop = _seconds_per_flop(max(flops.forward, 1), element, cluster)
    forward, backward = flops.forward * per_flop, flops.input_gradient * per_flop
    tp = block.tp_bytes * links.ring(split.tp, 1)
    cp = block.cp_bytes * links.sends(split.cp, split.tp)
    ep = block.ep_bytes * links.all_to_all(split.ep, 1)
    exchange, ring, all_to_all = float(tp.max()), float(cp.max()), float(ep.max())
    # Half of the all-to-alls hide behind the experts' matmuls, and their counts stall the host.
    all_to_all = max(all_to_all / 2, all_to_all - forward / 4) + 5 * links.latency if block.ep_bytes else 0.0
    # The ring's transfers hide behind attention, which is taken to be a third of the block.
    forward += exchange + all_to_all + max(0.1 * ring, ring - forward / 3)
    # Of TP's 1.5 exchanges in backward, one hides behind the weight gradients, or half of one if those are deferred.
    backward += (1.0 if defers_wgrads else 0.5) * exchange + all_to_all + max(0.3 * ring, 3 * ring - backward / 2)
    sizes = np.array([block.tp_bytes, block.cp_bytes, block.ep_bytes])
    forward += links.cpu_seconds_per_byte * sizes.sum() + block.tp_collectives * links.latency
    backward += block.tp_collectives * TP_VOLUMES[1] * links.latency
    backward += links.cpu_seconds_per_byte * (sizes * (TP_VOLUMES[1], CP_VOLUMES[1], EP_VOLUMES[1])).sum()
    backward += block.recomputed * forward
    # Each micro-batch reads all local experts and adds to their fp32 gradients, however few tokens each gets.
    per_byte = block.experts / spec.memory_bandwidth
    weights = trained * (flops.weight_gradient * per_flop + 8 * per_byte)
    cost = Cost(float(forward + element * per_byte), float(backward + element * per_byte), weights)
    in_backward = TP_VOLUMES[1] * tp + CP_VOLUMES[1] * cp + EP_VOLUMES[1] * ep
    repeated = 0.0 if block.is_selective else block.recomputed
    return BlockTime(cost, tp + cp + ep, in_backward + repeated * (tp + cp + ep))


def _seconds_per_flop(forward_flops: float, element: int, cluster: ClusterConfig) -> float:
    """Small blocks are slower: a GPU by a fixed time for each, and a CPU as narrow matmuls reuse less of its cache."""
    rate = cluster.gpu_spec.flops * cluster.efficiency
    if cluster.is_cpu:
        return (1 + math.sqrt(_HALF_SPEED_FLOPS_ON_CPU / forward_flops)) / rate
    return (1 + _HALF_SPEED_FLOPS / forward_flops) / (rate if element == 2 else rate / 16)


@lru_cache(maxsize=1024)
def _stage_times(
    stages: StageCounts,
    blocks: tuple[LocalBlock, ...],
    times: tuple[BlockTime, ...],
    defers_wgrads: bool,
    cluster: ClusterConfig,
) -> StageTimes:
    links, pp = interconnect_of(cluster), len(stages.by_rank)
    boundary_bytes = max(block.output for block in blocks) if pp > 1 else 0.0
    sending = boundary_bytes * links.sends(pp, cluster.gpus // pp)
    p2p_seconds = float(sending.max()) + links.latency if pp > 1 else 0.0
    forward = stages.stage_sums([time.cost.forward for time in times]) + links.cpu_seconds_per_byte * boundary_bytes
    backward = (
        stages.stage_sums([time.cost.input_gradient for time in times]) + links.cpu_seconds_per_byte * boundary_bytes
    )
    weights = stages.stage_sums([time.cost.weight_gradient for time in times])
    # Rank r's first stage is stage r. Deferred weight gradients can fill the drain.
    waited_for = forward + p2p_seconds if defers_wgrads else forward + backward + weights + 2 * p2p_seconds
    through = waited_for[:pp]
    # Each stage sends once each way, except at the pipeline's two ends.
    pipeline = sending * (len(stages.by_stage) - 1) / pp

    def on_ranks(seconds: list[np.ndarray]) -> np.ndarray:
        return (stages.by_rank[:, :, None] * np.array(seconds)).sum(axis=1)

    def free(seconds: list[np.ndarray]) -> np.ndarray:
        in_layers = on_ranks([each * block.is_layer for each, block in zip(seconds, blocks, strict=True)])
        return np.maximum(0, in_layers - pipeline)

    return StageTimes(
        by_stage=np.column_stack([forward, backward, weights]),
        boundary_bytes=boundary_bytes,
        p2p_seconds=p2p_seconds,
        busy=np.bincount(stages.partition.placement, forward + backward + weights),
        bubble=through.cumsum() - through,
        link_seconds=on_ranks([time.forward_links + time.backward_links for time in times]) + 2 * pipeline,
        free_in_forward=free([time.cost.forward - time.forward_links for time in times]),
        free_in_backward=free([time.cost.total - time.cost.forward - time.backward_links for time in times]),
    )
