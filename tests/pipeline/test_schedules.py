"""Schedules on paper: they finish under NCCL's rules, and idle and hold what their papers say."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from megatron_lite.config.layout import LayoutConfig
from megatron_lite.models.costs import BlockInfo, Cost
from megatron_lite.pipeline.partition import partition_blocks
from megatron_lite.pipeline.schedules import Action, B, F, forward_schedule, training_schedule
from megatron_lite.pipeline.simulator import (
    ScheduleError,
    Transfer,
    check_transfers,
    pass_order,
    peak_activations,
    simulate,
)

seeded = settings(derandomize=True, deadline=None, max_examples=150)
KINDS = [("1f1b", 1), ("zero-bubble", 1), ("zbv", 2), *(("interleaved", chunks) for chunks in (1, 2, 3, 4))]


@seeded
@given(st.sampled_from(KINDS), st.integers(1, 8), st.integers(1, 26), st.randoms(use_true_random=True))
def test_every_action_runs_once_and_no_transfer_can_block_for_ever(kind, ranks, micro_batches, random):
    name, stages = kind[0], kind[1] * ranks
    training = training_schedule(name, ranks, stages, micro_batches)
    costs = [Cost(*(random.choice([0, 1, 1, 2.5, 7]) for _ in range(3))) for _ in range(stages)]
    for schedule in (training, forward_schedule(training.placement, micro_batches)):
        timeline = simulate(schedule, costs)
        programs = timeline.programs()
        assert [timeline.programs([rank])[0] for rank in range(ranks)] == programs
        check_transfers(programs)
        actions = [step for program in programs for step in program if isinstance(step, Action)]
        assert len(set(actions)) == len(actions) == len(schedule.kinds) * stages * micro_batches
        for rank, program in enumerate(programs):
            place = {step: number for number, step in enumerate(program)}
            for step in (step for step in program if isinstance(step, Transfer)):
                assert place[step.producer] < place[step] if step.source == rank else place[step] < place[step.consumer]
            for _, same in itertools.groupby(
                sorted(schedule.actions[rank], key=lambda a: (a.kind.value, a.stage)), lambda a: a[:2]
            ):
                assert [action.micro_batch for action in same] == list(range(micro_batches))  # engines rely on this


def idle_and_memory(name, ranks, chunks, micro_batches):
    """A rank's whole share of the model takes 1 for each of F, B and W, and holds 1 for each micro-batch."""
    stages = ranks * chunks
    schedule = training_schedule(name, ranks, stages, micro_batches)
    timeline = simulate(schedule, [Cost(1, 1, 1)] * stages)
    memory = max(peak_activations(pass_order(schedule), np.ones(stages), np.ones(stages)))
    return timeline.duration / chunks - 3 * micro_batches, memory / chunks, timeline


@seeded
@given(st.integers(1, 8), st.integers(2, 4), st.integers(2, 4), st.integers(0, 5))
def test_bubbles_and_memory_are_the_published_ones(ranks, chunks, rounds, extra):
    count = ranks * rounds
    assert idle_and_memory("1f1b", ranks, 1, count + extra)[:2] == (3 * (ranks - 1), ranks)
    assert idle_and_memory("zero-bubble", ranks, 1, count + extra)[:2] == (ranks - 1, ranks)
    interleaved = (3 * (ranks - 1) / chunks, ranks + (ranks - 1) / chunks)
    assert idle_and_memory("interleaved", ranks, chunks, count)[:2] == pytest.approx(interleaved)
    idle, memory, timeline = idle_and_memory("zbv", ranks, 2, count + extra)
    assert (idle, memory) == ((ranks - 1) / 2, ranks)  # all of it before a rank's first action or after its last
    for rank in range(ranks):
        own = [event for event in timeline.events if event.rank == rank]
        assert own[-1].end - own[0].start == timeline.busy_time(rank)


@pytest.mark.quick
def test_the_simulator_refuses_broken_schedules():
    good, costs = training_schedule("1f1b", 2, 2, 2), [Cost(1, 1, 1)] * 2
    first, second = good.actions
    with pytest.raises(ScheduleError, match="exactly once"):
        simulate(replace(good, actions=(first[:-1], second)), costs)
    with pytest.raises(ScheduleError, match="Deadlock"):
        simulate(replace(good, actions=(first[::-1], second)), costs)
    down, up = Transfer(0, 1, Action(F, 0, 1), Action(F, 1, 1)), Transfer(1, 0, Action(B, 1, 0), Action(B, 0, 0))
    with pytest.raises(ScheduleError, match="Deadlock"):
        check_transfers([(down, up), (up, down)])  # both send first, which gloo forgives


@seeded
@given(st.integers(1, 9), st.integers(1, 4), st.integers(0, 6), st.sampled_from(["1f1b", "interleaved", "zbv"]))
def test_no_other_partition_has_a_less_busy_rank(layers, ranks, head, name):
    costs = [0, *[1] * layers, head]
    layout = LayoutConfig(pp=ranks, pipeline_schedule=name)
    if layout.stages > len(costs):
        return
    partition = partition_blocks([BlockInfo("", Cost(cost), 0 < n <= layers) for n, cost in enumerate(costs)], layout)

    def busiest(edges):
        loads = [sum(costs[start:stop]) for start, stop in itertools.pairwise(edges)]
        return max(sum(loads[stage] for stage in partition.stages_of(rank)) for rank in range(ranks))

    assert [index for stage in partition.stages for index in stage] == list(range(len(costs))) and all(partition.stages)
    every = itertools.combinations(range(1, len(costs)), layout.stages - 1)
    best = min(busiest([0, *cuts, len(costs)]) for cuts in every)
    assert busiest([0, *(stage.stop for stage in partition.stages)]) == best
