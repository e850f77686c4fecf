"""Pipeline schedules as data: for each rank, the list of what it computes, in order."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from functools import lru_cache
from typing import NamedTuple

from megatron_lite.utils.garbage import without_garbage_collection
from megatron_lite.utils.ranges import split_range


class ActionKind(StrEnum):
    FORWARD = "F"
    BACKWARD = "B"
    WEIGHTS = "W"  # the weight gradients that a backward pass deferred


F, B, W = ActionKind.FORWARD, ActionKind.BACKWARD, ActionKind.WEIGHTS


class Action(NamedTuple):
    kind: ActionKind
    stage: int
    micro_batch: int

    def __str__(self) -> str:
        return f"{self.kind.value}{self.micro_batch} of stage {self.stage}"


@dataclass(frozen=True)
class Schedule:
    placement: tuple[int, ...]  # the pipeline rank of each stage
    actions: tuple[tuple[Action, ...], ...] = field(hash=False)  # for each rank; too many to hash in every step
    micro_batches: int
    kinds: tuple[ActionKind, ...]  # what each stage does once for each micro-batch

    def consumer(self, action: Action) -> Action | None:
        """Returns the action of a neighbouring stage that takes this one's result, if there is one."""
        if action.kind is W:
            return None
        stage = action.stage + 1 if action.kind is F else action.stage - 1
        return action._replace(stage=stage) if 0 <= stage < len(self.placement) else None

    def prerequisite(self, kind: ActionKind, stage: int) -> tuple[ActionKind, int] | None:
        """Returns the kind and the stage of the pass that a micro-batch must have finished just before this one."""
        if kind is F:
            return (F, stage - 1) if stage else None
        if kind is W:
            return B, stage
        return (B, stage + 1) if stage + 1 < len(self.placement) else (F, stage)


def place_stages(name: str, ranks: int, stages: int) -> tuple[int, ...]:
    if name == "zbv":
        return (*range(ranks), *reversed(range(ranks)))
    return tuple(stage % ranks for stage in range(stages))


@lru_cache(maxsize=8)
@without_garbage_collection()
def training_schedule(name: str, ranks: int, stages: int, micro_batches: int) -> Schedule:
    placement = place_stages(name, ranks, stages)
    plan, kinds = _PLANS[name]
    stages_by_rank = [
        [stage for stage, stage_rank in enumerate(placement) if stage_rank == rank] for rank in range(ranks)
    ]
    actions = tuple(tuple(plan(rank, ranks, stages_by_rank[rank], micro_batches)) for rank in range(ranks))
    return Schedule(placement, actions, micro_batches, kinds)


@lru_cache(maxsize=8)
def forward_schedule(placement: tuple[int, ...], micro_batches: int) -> Schedule:
    """Returns a schedule of forward passes alone.

    Micro-batches enter one tick apart, and each rank takes its work in the order in which it arrives.
    """
    everything = (Action(F, stage, micro) for stage in range(len(placement)) for micro in range(micro_batches))
    ordered = sorted(everything, key=lambda action: (action.stage + action.micro_batch, action.micro_batch))
    ranks = range(max(placement) + 1)
    actions = tuple(tuple(action for action in ordered if placement[action.stage] == rank) for rank in ranks)
    return Schedule(placement, actions, micro_batches, (F,))


def _one_forward_one_backward(rank: int, ranks: int, stages: Sequence[int], micro_batches: int) -> list[Action]:
    forwards, backwards = ([Action(kind, stages[0], micro) for micro in range(micro_batches)] for kind in (F, B))
    return _alternate(forwards, backwards, warm_up=ranks - rank - 1)


def interleaved_rounds(ranks: int, micro_batches: int) -> list[range]:
    """Returns the rounds in which micro-batches pass a rank's stages.

    A round smaller than the pipeline would starve it.
    """
    count = max(1, micro_batches // ranks)
    return [split_range(micro_batches, count, index) for index in range(count)]


def _interleaved(rank: int, ranks: int, stages: Sequence[int], micro_batches: int) -> list[Action]:
    rounds = interleaved_rounds(ranks, micro_batches)
    forwards = [Action(F, stage, micro) for members in rounds for stage in stages for micro in members]
    backwards = [Action(B, stage, micro) for members in rounds for stage in reversed(stages) for micro in members]
    return _alternate(forwards, backwards, warm_up=(len(stages) - 1) * len(rounds[0]) + 2 * (ranks - rank - 1))


def _zero_bubble(rank: int, ranks: int, stages: Sequence[int], micro_batches: int) -> list[Action]:
    """Returns a rank's actions under ZB-H1 (Qi et al., 2024).

    That is 1F1B in which rank r keeps r weight passes back, to fill its idle time at the end.
    """
    actions = []
    for action in _one_forward_one_backward(rank, ranks, stages, micro_batches):
        actions.append(action)
        if action.kind is B and action.micro_batch >= rank:
            actions.append(Action(W, action.stage, action.micro_batch - rank))
    return actions + [Action(W, stages[0], micro) for micro in range(max(0, micro_batches - rank), micro_batches)]


def _zero_bubble_v(rank: int, ranks: int, stages: Sequence[int], micro_batches: int) -> list[Action]:
    """Returns a rank's actions under ZB-V (Qi et al., 2024).

    A micro-batch goes down the ranks and back up, so all hold the same memory.
    """
    down, up = stages
    below = ranks - rank
    full = max(micro_batches, 2 * ranks - 1)  # a shorter batch leaves out the pattern's end
    pattern = [
        *[(F, down)] * (2 * below - 1),
        *[(F, up), (F, down)] * rank,
        *[(F, up), (B, up), (W, up)] * below,
        *[(F, down), (B, down), (W, down), (F, up), (B, up), (W, up)] * (full - ranks),
        *[(B, down), (B, up)] * rank,
        *[(B, down), (W, down)] * below,
        *[(W, up), (W, down)] * rank,
    ]
    return [action for action in _numbered(pattern) if action.micro_batch < micro_batches]


def _numbered(pattern: Iterable[tuple[ActionKind, int]]) -> Iterable[Action]:
    seen: Counter[tuple[ActionKind, int]] = Counter()
    for step in pattern:
        yield Action(*step, seen[step])
        seen[step] += 1


def _alternate(forwards: list[Action], backwards: list[Action], warm_up: int) -> list[Action]:
    pairs = itertools.zip_longest(forwards[warm_up:], backwards)
    return forwards[:warm_up] + [action for pair in pairs for action in pair if action is not None]


_PLANS: dict[str, tuple[Callable[[int, int, Sequence[int], int], list[Action]], tuple[ActionKind, ...]]] = {
    "1f1b": (_one_forward_one_backward, (F, B)),
    "interleaved": (_interleaved, (F, B)),
    "zero-bubble": (_zero_bubble, (F, B, W)),
    "zbv": (_zero_bubble_v, (F, B, W)),
}
