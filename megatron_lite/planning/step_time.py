"""A step's time, from the stages' times, the pipeline simulator and ZeRO's transfers."""

from dataclasses import dataclass
from functools import lru_cache

from megatron_lite.config.cluster import ClusterConfig
from megatron_lite.pipeline.schedules import training_schedule
from megatron_lite.pipeline.simulator import Timeline, simulate
from megatron_lite.planning.candidate import Candidate
from megatron_lite.planning.stage_times import CP_VOLUMES, EP_VOLUMES, TP_VOLUMES, StageTimes, stage_times
from megatron_lite.planning.zero_time import zero_time


@dataclass(frozen=True)
class StepTime:
    seconds: float
    bubble: float  # the share of the pipeline's time in which its busiest rank idles
    traffic: dict[str, float]  # bytes that the busiest rank sends in a step, by axis


def step_time(candidate: Candidate, cluster: ClusterConfig) -> StepTime:
    layout, count, times = candidate.layout, candidate.micro_batches, stage_times(candidate, cluster)
    simulated = candidate.simulated_micro_batches
    pipeline = _simulated_seconds(times, layout.schedule, simulated)
    if count > simulated:
        last_round = pipeline - _simulated_seconds(times, layout.schedule, simulated - layout.pp)
        pipeline += (count - simulated) * last_round / layout.pp
    pipeline = max(pipeline, _pipeline_lower_bound(times, count))

    def most(sizes: list[float]) -> float:
        return count * float(candidate.stages.rank_sums(sizes).max())

    traffic = {
        "tp": sum(TP_VOLUMES) * most([block.tp_bytes for block in candidate.blocks]),
        "cp": sum(CP_VOLUMES) * most([block.cp_bytes for block in candidate.blocks]),
        "ep": sum(EP_VOLUMES) * most([block.ep_bytes for block in candidate.blocks]),
        "pp": 2 * times.boundary_bytes * count * (layout.stages // layout.pp),
        "dp": zero_time(candidate, cluster, times).sent,
    }
    bubble = max(0.0, 1 - count * float(times.busy.max()) / pipeline)
    return StepTime(_with_zero(pipeline, candidate, cluster, times), bubble, traffic)


def pipeline_lower_bound(candidate: Candidate, cluster: ClusterConfig) -> float:
    """Returns a bound on the step's time that holds under any ZeRO stage, and needs no simulation."""
    return _pipeline_lower_bound(stage_times(candidate, cluster), candidate.micro_batches)


def step_lower_bound(candidate: Candidate, cluster: ClusterConfig) -> float:
    """Returns a bound on the step's time that needs no simulation."""
    times = stage_times(candidate, cluster)
    return _with_zero(_pipeline_lower_bound(times, candidate.micro_batches), candidate, cluster, times)


def step_timeline(candidate: Candidate, cluster: ClusterConfig) -> Timeline:
    """Simulates every micro-batch of the step, for --timeline."""
    return _simulate(stage_times(candidate, cluster), candidate.layout.schedule, candidate.micro_batches)


def _pipeline_lower_bound(times: StageTimes, micro_batches: int) -> float:
    return float((times.bubble + micro_batches * times.busy).max())


def _with_zero(pipeline_seconds: float, candidate: Candidate, cluster: ClusterConfig, times: StageTimes) -> float:
    """Adds ZeRO's time. However well transfers hide, no link carries those of two axes at once."""
    zero = zero_time(candidate, cluster, times)
    busiest_link = float((candidate.micro_batches * times.link_seconds + zero.link_seconds).max())
    return max(pipeline_seconds + zero.exposed, busiest_link)


@lru_cache(maxsize=256)
def _simulated_seconds(times: StageTimes, schedule: str, micro_batches: int) -> float:
    return _simulate(times, schedule, micro_batches).duration


def _simulate(times: StageTimes, schedule: str, micro_batches: int) -> Timeline:
    actions = training_schedule(schedule, len(times.busy), len(times.by_stage), micro_batches)
    return simulate(actions, times.costs, times.p2p_seconds)
