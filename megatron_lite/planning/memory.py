"""The tensors that a rank holds at its peak. The runtime, its libraries and fragmentation come on top."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from megatron_lite.config.layout import LayoutConfig
from megatron_lite.optim.optimizer import MatrixOptimizer
from megatron_lite.pipeline.schedules import training_schedule
from megatron_lite.pipeline.simulator import pass_order, peak_activations
from megatron_lite.planning.candidate import Candidate, RankParameters
from megatron_lite.planning.local_blocks import LocalBlock, element_bytes, largest_layer_matrix
from megatron_lite.planning.stage_counts import StageCounts
from megatron_lite.zero.matrix_owners import ROUND_ELEMENTS


@dataclass(frozen=True)
class Memory:
    """In bytes."""

    weights: float
    gradients: float
    optimizer: float  # the moments, and the masters if the weights are not fp32
    activations: float
    working: float  # what lives only within one block, or what an update needs beyond the activations' room

    @property
    def total(self) -> float:
        return self.weights + self.gradients + self.optimizer + self.activations + self.working


def peak_memory(candidate: Candidate) -> Memory:
    """Returns the memory of the fullest rank."""
    activations, in_blocks = _activations(
        candidate.stages, candidate.blocks, candidate.layout.schedule, candidate.simulated_micro_batches
    )
    working = np.maximum(_working(candidate, in_blocks), _whole_matrices(candidate) - activations)
    by_rank = np.array([*_model_state(candidate), activations, working])
    return Memory(*by_rank[:, by_rank.sum(axis=0).argmax()].tolist())


def memory_lower_bound(candidate: Candidate) -> float:
    """Returns a bound that needs no schedule: the model state of the fullest rank."""
    return float(np.sum(_model_state(candidate), axis=0).max())


def _model_state(candidate: Candidate) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns the bytes of weights, gradients and optimizer state on each pipeline rank."""
    element, state_bytes = element_bytes(candidate.compute), candidate.optimizer.state_bytes
    moments = state_bytes("matrix"), state_bytes("embedding")
    return _state(candidate.parameters, candidate.layout, element, moments, candidate.trained_fraction)


@lru_cache(maxsize=16)
def _state(
    counts: RankParameters, layout: LayoutConfig, element: int, moments: tuple[float, float], trained: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    def held(from_stage: int, matrix_bytes: float, table_bytes: float) -> np.ndarray:
        dense, experts = counts.layers * matrix_bytes + counts.tables * table_bytes, counts.experts * matrix_bytes
        if layout.zero_stage < from_stage:
            return dense + experts
        return np.zeros_like(dense) if layout.offload else dense / layout.dp_shard + experts / layout.edp_shard

    main = 0 if element == 4 else 4
    optimizer = held(1, *(size + main for size in moments))
    return held(3, element, element), trained * held(2, 4, 4), trained * optimizer


@lru_cache(maxsize=256)
def _activations(
    stages: StageCounts, blocks: tuple[LocalBlock, ...], schedule: str, micro_batches: int
) -> tuple[np.ndarray, np.ndarray]:
    """Returns each pipeline rank's peak of kept activations, and the most that one of its blocks adds to them."""
    order = _pass_order(schedule, len(stages.by_rank), len(stages.by_stage), micro_batches)
    kept = stages.stage_sums([block.kept for block in blocks])
    kept_for_weights = stages.stage_sums([block.kept_for_weights for block in blocks])
    return peak_activations(order, kept, kept_for_weights), stages.rank_maxima([block.working for block in blocks])


@lru_cache(maxsize=256)
def _pass_order(schedule: str, ranks: int, stages: int, micro_batches: int) -> np.ndarray:
    return pass_order(training_schedule(schedule, ranks, stages, micro_batches))


def _working(candidate: Candidate, in_blocks: np.ndarray) -> np.ndarray:
    layout, counts, gradient_bytes = candidate.layout, candidate.parameters, 4 * candidate.trained_fraction
    # gloo's reduce-scatter receives every other rank's term before it adds.
    receives = candidate.compute.device == "cpu" and layout.zero_stage
    receiving = counts.largest_block * (gradient_bytes * (1 - 1 / layout.dp_shard) if receives else 0)
    if layout.zero_stage < 2:
        return np.maximum(in_blocks, receiving)
    # One block's gradients are whole while others are being reduced. Weights are prefetched up to twice the largest.
    prefetched = 2 * element_bytes(candidate.compute) * counts.largest_block if layout.zero_stage == 3 else 0
    return in_blocks + gradient_bytes * counts.three_largest_blocks + prefetched + receiving


def _whole_matrices(candidate: Candidate) -> np.ndarray | float:
    """Returns the buffers of a matrix optimizer's update, which TP and ZeRO cannot make smaller than one matrix."""
    if not issubclass(candidate.optimizer, MatrixOptimizer):
        return 0.0
    layout, counts, trained = candidate.layout, candidate.parameters, candidate.trained_fraction
    in_shards = trained * (counts.layers / layout.dp_shard + counts.experts / layout.edp_shard)
    stage_ranks = layout.world_size // layout.pp
    mean_owned = trained * (counts.layers * layout.tp + counts.experts * layout.ep) / stage_ranks
    rounds = np.maximum(np.ceil(mean_owned / ROUND_ELEMENTS), 1)
    largest = trained * largest_layer_matrix(candidate.model)
    owned = mean_owned / rounds + largest
    # A round's matrices are there as a message, a stack, two iterates and Gram matrices, beside the next round's
    # message. The shards of up to three rounds are on their way.
    owned_copies = np.where(rounds > 1, 6, 5)
    return element_bytes(candidate.compute) * (owned_copies * owned + np.minimum(rounds, 3) * in_shards / rounds)
