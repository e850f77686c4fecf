"""Simulates a schedule: checks it, times it, and decides where its sends and receives go."""

import itertools
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from megatron_lite.models.costs import Cost
from megatron_lite.pipeline.schedules import Action, ActionKind, B, F, Schedule, W
from megatron_lite.utils.garbage import without_garbage_collection


class ScheduleError(Exception):
    """A schedule that would hang or compute the wrong thing."""


class Event(NamedTuple):
    rank: int
    action: Action
    start: float
    end: float


class Transfer(NamedTuple):
    """A step in the programs of two ranks: `source` sends the producer's result, and `target` receives it."""

    source: int
    target: int
    producer: Action
    consumer: Action


Program = tuple[Action | Transfer, ...]


@dataclass(frozen=True)
class Timeline:
    """When each action runs. A large schedule has 100,000 of them, so these are lists and not one record for each."""

    schedule: Schedule
    actions: list[Action]  # each comes after all that it needs
    starts: list[float]
    ends: list[float]

    @property
    def duration(self) -> float:
        return max(self.ends)

    @property
    def events(self) -> list[Event]:
        """Returns the actions with their ranks and times, in the order in which they end."""
        placement, actions = self.schedule.placement, self.actions
        return [Event(placement[actions[i].stage], actions[i], self.starts[i], self.ends[i]) for i in self._by_end()]

    def busy_time(self, rank: int) -> float:
        times = zip(self.actions, self.starts, self.ends, strict=True)
        return sum(end - start for action, start, end in times if self.schedule.placement[action.stage] == rank)

    @property
    def bubble(self) -> float:
        """Returns the fraction of the step in which the busiest rank idles."""
        return 1 - max(map(self.busy_time, range(len(self.schedule.actions)))) / self.duration

    def programs(self, ranks: Sequence[int] | None = None) -> list[Program]:
        """Returns the actions of those ranks, by default of all, with the transfers between them.

        All ranks follow one order of events, so none can wait for another in a circle, even if every send blocks until
        its receive is posted. A receive stands before the action during which its data is due, so it is posted ahead.
        """
        schedule, placement = self.schedule, self.schedule.placement
        ranks = range(len(schedule.actions)) if ranks is None else ranks
        routes = {}  # of the passes whose results these ranks send or receive
        for kind, stage in itertools.product(schedule.kinds, range(len(placement))):
            if consumer := schedule.consumer(Action(kind, stage, 0)):
                source, target = placement[stage], placement[consumer.stage]
                if source != target and (source in ranks or target in ranks):
                    routes[kind, stage] = target, consumer.stage
        programs: list[list[Action | Transfer]] = [[] for _ in schedule.actions]
        for index in self._by_end():
            kind, stage, micro_batch = action = self.actions[index]
            source = placement[stage]
            programs[source].append(action)
            if route := routes.get((kind, stage)):
                target, next_stage = route
                transfer = Transfer(source, target, action, Action(kind, next_stage, micro_batch))
                programs[source].append(transfer)
                programs[target].append(transfer)
        return [tuple(programs[rank]) for rank in ranks]

    def _by_end(self) -> list[int]:
        # The sort is stable, which keeps an action that takes no time behind what it needs.
        return np.argsort(self.ends, kind="stable").tolist()


class _Pass(NamedTuple):
    """One kind of action on one stage, while it is being simulated."""

    ends: list[float | None]  # for each micro-batch, or None until it has run
    input_ends: Sequence[float | None]  # the same of its prerequisite
    delay: float  # of its input's transfer
    duration: float


def simulate(schedule: Schedule, costs: Sequence[Cost], transfer_time: float = 0.0) -> Timeline:
    """Returns when each action would run. `costs` are the times of each stage for one micro-batch."""
    _check_complete(schedule)
    passes = _passes(schedule, costs, transfer_time)
    actions: list[Action] = []
    starts: list[float] = []
    ends: list[float] = []
    clocks, positions = [0.0] * len(schedule.actions), [0] * len(schedule.actions)
    while True:
        count = len(actions)
        for rank, queue in enumerate(schedule.actions):
            clock, position = clocks[rank], positions[rank]
            while position < len(queue):
                kind, stage, micro_batch = action = queue[position]
                own_ends, input_ends, delay, duration = passes[kind][stage]
                input_end = input_ends[micro_batch]
                if input_end is None:
                    break
                if input_end + delay > clock:
                    clock = input_end + delay
                actions.append(action)
                starts.append(clock)
                clock += duration
                ends.append(clock)
                own_ends[micro_batch] = clock
                position += 1
            clocks[rank], positions[rank] = clock, position
        if len(actions) == count:
            break
    if waiting := [str(queue[at]) for queue, at in zip(schedule.actions, positions, strict=True) if at < len(queue)]:
        raise ScheduleError(f"Deadlock: the ranks wait to run {waiting}.")
    return Timeline(schedule, actions, starts, ends)


@without_garbage_collection()
def rank_program(schedule: Schedule, costs: Sequence[Cost], rank: int, check: bool) -> Program:
    """Returns one rank's program. With `check`, it also checks that the transfers of all ranks can finish."""
    timeline = simulate(schedule, costs)
    if not check:
        return timeline.programs([rank])[0]
    programs = timeline.programs()
    check_transfers(programs)
    return programs[rank]


def pass_order(schedule: Schedule) -> np.ndarray:
    """Returns each rank's actions as indices into a table that lists every stage's F, then their B, then their W."""
    first = {kind: number * len(schedule.placement) for number, kind in enumerate((F, B, W))}
    return np.array([[first[kind] + stage for kind, stage, _ in actions] for actions in schedule.actions])


def peak_activations(order: np.ndarray, kept: np.ndarray, kept_for_weights: np.ndarray) -> np.ndarray:
    """Returns the most activation memory that each rank holds at once, under a schedule's `pass_order`.

    `kept` is what each stage holds from a forward to its backward, and `kept_for_weights` from then to its W.
    """
    has_weight_passes = order[0].max() >= 2 * len(kept)
    deferred = kept_for_weights if has_weight_passes else np.zeros_like(kept)
    return np.concatenate([kept, deferred - kept, -deferred])[order].cumsum(axis=1).max(axis=1)


def check_transfers(programs: Sequence[Program]) -> None:
    """Runs the programs under the strictest reading of NCCL's rules: a transfer needs both ranks to stand at it."""
    queues = [iter([step for step in program if type(step) is Transfer]) for program in programs]
    standing_at = [next(queue, None) for queue in queues]
    moved = list(range(len(queues)))
    while moved:
        rank = moved.pop()
        while (transfer := standing_at[rank]) is not None:
            other = transfer.target if transfer.source == rank else transfer.source
            if standing_at[other] != transfer:
                break
            standing_at[rank], standing_at[other] = next(queues[rank], None), next(queues[other], None)
            moved.append(other)
    if waiting := [transfer for transfer in standing_at if transfer is not None]:
        raise ScheduleError(f"Deadlock: the ranks wait at {waiting}.")


def _passes(schedule: Schedule, costs: Sequence[Cost], transfer_time: float) -> dict[ActionKind, list[_Pass]]:
    placement, count = schedule.placement, schedule.micro_batches
    ends: dict[tuple[ActionKind, int] | None, list[float | None]] = {None: [0.0] * count}
    ends |= {(kind, stage): [None] * count for kind in schedule.kinds for stage in range(len(placement))}

    def of(kind: ActionKind, stage: int) -> _Pass:
        needed = schedule.prerequisite(kind, stage)
        delay = transfer_time if needed and placement[needed[1]] != placement[stage] else 0.0
        return _Pass(ends[kind, stage], ends[needed], delay, _duration(kind, costs[stage], W in schedule.kinds))

    return {kind: [of(kind, stage) for stage in range(len(placement))] for kind in schedule.kinds}


def _duration(kind: ActionKind, cost: Cost, defers_weights: bool) -> float:
    backward = cost.input_gradient + (0.0 if defers_weights else cost.weight_gradient)
    return {F: cost.forward, B: backward, W: cost.weight_gradient}[kind]


def _check_complete(schedule: Schedule) -> None:
    for rank, actions in enumerate(schedule.actions):
        stages = [stage for stage, stage_rank in enumerate(schedule.placement) if stage_rank == rank]
        required = (schedule.kinds, stages, range(schedule.micro_batches))
        is_whole = len(actions) == math.prod(map(len, required))
        if not (is_whole and set(actions).issuperset(itertools.product(*required))):
            expected = Counter(itertools.starmap(Action, itertools.product(*required)))
            wrong = (expected - Counter(actions)) + (Counter(actions) - expected)
            raise ScheduleError(f"Rank {rank} does not run these exactly once: {', '.join(map(str, wrong))}.")
