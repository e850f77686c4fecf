"""Finds the rank that a hung job is waiting for, from all ranks' reports."""

import traceback
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

_LISTED_RANKS, _LISTED_WAITS = 8, 4

PackedRanks = Sequence[tuple[int, int, int]]  # each run's start, stop and stride
Frame = tuple[str, int, str]  # file, line and function


class RankReport(NamedTuple):
    host: str
    beat: int = 0  # counts this rank's heartbeats, of which there is none while it starts
    step: int | None = None
    transfer: str | None = None  # that it is waiting for
    ranks: PackedRanks = ()  # that take part in that transfer
    stack: Sequence[Frame] = ()

    def waits_for(self, rank: int) -> bool:
        return any(rank in range(*run) for run in self.ranks)


def pack_ranks(ranks: Sequence[int]) -> PackedRanks:
    """Returns a short form of a group's ranks. Those of a large group lie at even strides."""
    if len(ranks) > 1:
        run = ranks[0], ranks[-1] + 1, ranks[1] - ranks[0]
        if run[2] > 0 and tuple(range(*run)) == tuple(ranks):
            return [run]
    return [(rank, rank + 1, 1) for rank in ranks]


def silent_ranks(earlier: Sequence[RankReport], reports: Sequence[RankReport]) -> list[int]:
    return [rank for rank, report in enumerate(reports) if 0 < report.beat == earlier[rank].beat]


def describe_hang(earlier: Sequence[RankReport], reports: Sequence[RankReport], finding: str) -> str:
    """Names the ranks that have not reported since `earlier`, or else those that wait for nobody."""
    opening, silent = f"{finding}, which ends the job.", silent_ranks(earlier, reports)
    late = silent or [rank for rank, report in enumerate(reports) if report.transfer is None]
    waiting = {rank: report for rank, report in enumerate(reports) if report.transfer}
    for rank in late:
        waiting.pop(rank, None)
    if not late:
        cause = "Every rank waits for another, so a link has failed, or the ranks have started different transfers."
        return " ".join([opening, cause, *_describe_waits(waiting, "")])
    # Ranks that wait where we cannot see it have like stacks, so the rarest is the likeliest culprit.
    stacks = Counter(str(reports[rank].stack) for rank in late)
    first = min(late, key=lambda rank: stacks[str(reports[rank].stack)])
    report = reports[first]
    step = None if silent else report.step  # a silent rank may have gone on for some steps after its last report
    sentences = [opening, f"Rank {first} on {report.host} is late{_at_step(step)}."]
    if others := [rank for rank in late if rank != first]:
        hosts = _listed(list(dict.fromkeys(reports[rank].host for rank in others)))
        sentences.append(f"So {'is' if len(others) == 1 else 'are'} {_ranks(others)} on {hosts}.")
    held_up = {rank: each for rank, each in waiting.items() if each.waits_for(first)}
    sentences += _describe_waits(held_up, " for it") or _describe_waits(waiting, "")
    if silent:
        sentences.append("It does not answer: it is stopped or frozen, or its machine is cut off.")
        sentences.append("Up to a few seconds before that, it stood at:")
    elif not report.beat:
        sentences.append("It has not finished starting: reading its settings, model and data, or opening its device.")
    else:
        sentences.append("It waits for no other rank, and stands at:")
    stack = traceback.format_list([traceback.FrameSummary(*frame) for frame in report.stack])
    return f"{' '.join(sentences)}\n{''.join(stack)}".rstrip()


def _describe_waits(waiting: dict[int, RankReport], whom: str) -> list[str]:
    alike: dict[tuple[str | None, int | None], list[int]] = defaultdict(list)
    for rank, report in waiting.items():
        alike[report.transfer, report.step].append(rank)
    return [
        f"{_ranks(ranks).capitalize()} {'waits' if len(ranks) == 1 else 'wait'}{whom} in {transfer}{_at_step(step)}."
        for (transfer, step), ranks in list(alike.items())[:_LISTED_WAITS]
    ]


def _at_step(step: int | None) -> str:
    return "" if step is None else f" at step {step}"


def _ranks(ranks: Sequence[int]) -> str:
    return f"{'rank' if len(ranks) == 1 else 'ranks'} {_listed(ranks)}"


def _listed(items: Sequence[object]) -> str:
    more = f" and {len(items) - _LISTED_RANKS:,} more" if len(items) > _LISTED_RANKS else ""
    return ", ".join(map(str, items[:_LISTED_RANKS])) + more
