"""Simulates a schedule: checks it, times it, and decides where its sends and receives go."""

import itertools
from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from megatron_lite.models.costs import Cost
from megatron_lite.pipeline.schedules import Action, B, F, Schedule, W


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
    schedule: Schedule
    events: tuple[Event, ...]  # by their end; an event comes after all that it needs

    @property
    def duration(self) -> float:
        return self.events[-1].end

    def busy_time(self, rank: int) -> float:
        return sum(event.end - event.start for event in self.events if event.rank == rank)

    @property
    def bubble(self) -> float:
        """Returns the fraction of the step in which the busiest rank idles."""
        return 1 - max(map(self.busy_time, range(len(self.schedule.actions)))) / self.duration

    def programs(self) -> list[Program]:
        """Returns each rank's actions, with the transfers between them.

        All ranks follow one order of events, so none can wait for another in a circle, even if every send blocks until
        its receive is posted. A receive stands before the action during which its data is due, so it is posted ahead.
        """
        programs: list[list[Action | Transfer]] = [[] for _ in self.schedule.actions]
        for rank, action, _, _ in self.events:
            programs[rank].append(action)
            consumer = self.schedule.consumer(action)
            if consumer and (target := self.schedule.placement[consumer.stage]) != rank:
                transfer = Transfer(rank, target, action, consumer)
                programs[rank].append(transfer)
                programs[target].append(transfer)
        return [tuple(program) for program in programs]


def simulate(schedule: Schedule, costs: Sequence[Cost], transfer_time: float = 0.0) -> Timeline:
    """Returns when each action would run. `costs` are the times of each stage for one micro-batch."""
    _check_complete(schedule)
    queues = [deque(actions) for actions in schedule.actions]
    clocks = [0.0] * len(queues)
    done: dict[Action, Event] = {}
    while any(queues):
        count = len(done)
        for rank, queue in enumerate(queues):
            while queue and all(needed in done for needed in schedule.prerequisites(queue[0])):
                action = queue.popleft()
                inputs = (done[needed] for needed in schedule.prerequisites(action))
                arrivals = (event.end if event.rank == rank else event.end + transfer_time for event in inputs)
                start = max([clocks[rank], *arrivals])
                clocks[rank] = start + _duration(action, costs[action.stage], W in schedule.kinds)
                done[action] = Event(rank, action, start, clocks[rank])
        if len(done) == count:
            raise ScheduleError(f"Deadlock: the ranks wait to run {[str(queue[0]) for queue in queues if queue]}.")
    # The sort is stable, which keeps an action that takes no time behind what it needs.
    return Timeline(schedule, tuple(sorted(done.values(), key=lambda event: event.end)))


def peak_activations(schedule: Schedule, rank: int, kept: Sequence[float], kept_for_weights: Sequence[float]) -> float:
    """Returns the most activation memory that a rank holds at once.

    `kept` is what each stage holds from a forward to its backward, and `kept_for_weights` from then to its W.
    """
    live = peak = 0.0
    for kind, stage, _ in schedule.actions[rank]:
        deferred = kept_for_weights[stage] if W in schedule.kinds else 0.0
        live += {F: kept[stage], B: deferred - kept[stage], W: -deferred}[kind]
        peak = max(peak, live)
    return peak


def check_transfers(programs: Sequence[Program]) -> None:
    """Runs the programs under the strictest reading of NCCL's rules: a transfer needs both ranks to stand at it."""
    queues = [deque(program) for program in programs]
    while any(queues):
        left = sum(map(len, queues))
        for queue in queues:
            while queue and isinstance(queue[0], Action):
                queue.popleft()
            if queue and isinstance(transfer := queue[0], Transfer):
                sides = queues[transfer.source], queues[transfer.target]
                if all(side and side[0] == transfer for side in sides):
                    for side in sides:
                        side.popleft()
        if sum(map(len, queues)) == left:
            raise ScheduleError(f"Deadlock: the ranks wait at {[queue[0] for queue in queues if queue]}.")


def _duration(action: Action, cost: Cost, defers_weights: bool) -> float:
    backward = cost.input_gradient + (0.0 if defers_weights else cost.weight_gradient)
    return {F: cost.forward, B: backward, W: cost.weight_gradient}[action.kind]


def _check_complete(schedule: Schedule) -> None:
    for rank, actions in enumerate(schedule.actions):
        stages = [stage for stage, stage_rank in enumerate(schedule.placement) if stage_rank == rank]
        required = itertools.product(schedule.kinds, stages, range(schedule.micro_batches))
        expected = Counter(Action(kind, stage, micro_batch) for kind, stage, micro_batch in required)
        wrong = (expected - Counter(actions)) + (Counter(actions) - expected)
        if wrong:
            raise ScheduleError(f"Rank {rank} does not run these exactly once: {', '.join(map(str, wrong))}.")
