"""A step's time, from the passes, the pipeline simulator and ZeRO's transfers."""

from dataclasses import dataclass
from functools import lru_cache

from megatron_lite.config.cluster import ClusterConfig
from megatron_lite.pipeline.schedules import training_schedule
from megatron_lite.pipeline.simulator import Timeline, simulate
from megatron_lite.planning.candidate import Candidate
from megatron_lite.planning.passes import CP_PASSES, EP_PASSES, TP_PASSES, Passes, passes_of
from megatron_lite.planning.zero_time import zero_time


@dataclass(frozen=True)
class StepTime:
    seconds: float
    bubble: float  # the share of the pipeline's time in which its busiest rank idles
    traffic: dict[str, float]  # bytes that the busiest rank sends in a step, by axis


def step_time(candidate: Candidate, cluster: ClusterConfig) -> StepTime:
    layout, count, passes = candidate.layout, candidate.micro_batches, passes_of(candidate, cluster)
    enough = candidate.enough_micro_batches
    pipeline = _simulated_seconds(passes, layout.schedule, enough)
    if count > enough:
        last_round = pipeline - _simulated_seconds(passes, layout.schedule, enough - layout.pp)
        pipeline += (count - enough) * last_round / layout.pp
    pipeline = max(pipeline, _least_pipeline_seconds(passes, count))

    def most(sizes: list[float]) -> float:
        return count * float(candidate.stages.rank_sums(sizes).max())

    traffic = {
        "tp": sum(TP_PASSES) * most([block.tp_bytes for block in candidate.blocks]),
        "cp": sum(CP_PASSES) * most([block.cp_bytes for block in candidate.blocks]),
        "ep": sum(EP_PASSES) * most([block.ep_bytes for block in candidate.blocks]),
        "pp": 2 * passes.handed_on * count * (layout.stages // layout.pp),
        "dp": zero_time(candidate, cluster, passes).sent,
    }
    bubble = max(0.0, 1 - count * float(passes.busy.max()) / pipeline)
    return StepTime(_with_zero(pipeline, candidate, cluster, passes), bubble, traffic)


def least_pipeline_seconds(candidate: Candidate, cluster: ClusterConfig) -> float:
    """Returns a bound on the step's time that holds under any ZeRO stage, and needs no simulation."""
    return _least_pipeline_seconds(passes_of(candidate, cluster), candidate.micro_batches)


def least_seconds(candidate: Candidate, cluster: ClusterConfig) -> float:
    """Returns a bound on the step's time that needs no simulation."""
    passes = passes_of(candidate, cluster)
    return _with_zero(_least_pipeline_seconds(passes, candidate.micro_batches), candidate, cluster, passes)


def step_timeline(candidate: Candidate, cluster: ClusterConfig) -> Timeline:
    """Simulates every micro-batch of the step, for a picture."""
    return _simulate(passes_of(candidate, cluster), candidate.layout.schedule, candidate.micro_batches)


def _least_pipeline_seconds(passes: Passes, micro_batches: int) -> float:
    return float((passes.lead + micro_batches * passes.busy).max())


def _with_zero(pipeline_seconds: float, candidate: Candidate, cluster: ClusterConfig, passes: Passes) -> float:
    """Adds ZeRO's time. However well transfers hide, no link carries those of two axes at once."""
    zero = zero_time(candidate, cluster, passes)
    busiest_link = float((candidate.micro_batches * passes.occupied + zero.occupied).max())
    return max(pipeline_seconds + zero.exposed, busiest_link)


@lru_cache(maxsize=256)
def _simulated_seconds(passes: Passes, schedule: str, micro_batches: int) -> float:
    return _simulate(passes, schedule, micro_batches).duration


def _simulate(passes: Passes, schedule: str, micro_batches: int) -> Timeline:
    actions = training_schedule(schedule, len(passes.busy), len(passes.by_stage), micro_batches)
    return simulate(actions, passes.costs, passes.transfer)
