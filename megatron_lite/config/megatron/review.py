"""Looks up flags in the tables of those that have no effect or are refused."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

from megatron_lite.config.megatron.tables import NO_EFFECT, REFUSED


class _Row(NamedTuple):
    pattern: str
    accepted_values: list[str]  # empty for any
    reason: str
    is_refused: bool


class Review(NamedTuple):
    notices: list[str]
    refusals: list[str]
    unknown: list[str]  # flags that no table has


def _rows() -> list[_Row]:
    """Returns the tables' rows in the order of lookup: whole names, refused patterns, and then the others."""
    rows = []
    for table in (REFUSED, NO_EFFECT):
        for reason, entries in table.items():
            for entry in entries.split():
                pattern, _, values = entry.partition("=")
                rows.append(_Row(pattern, values.split("|") if values else [], reason, table is REFUSED))
    return sorted(rows, key=lambda row: "*" in row.pattern)


_ROWS = _rows()


def review(flags: Mapping[str, Sequence[str]]) -> Review:
    """Sorts flags, each with the words that followed it. Those with the same reason share a line."""
    unused, refused, unknown = defaultdict[str, list[str]](list), defaultdict[str, list[str]](list), []
    for flag, words in flags.items():
        row = _row_of(flag)
        if row is None:
            unknown.append(flag)
        elif [word.lower() for word in words] == ["false"]:  # as a --config file spells a switch that is not given
            continue
        elif row.is_refused:
            refused[row.reason].append(flag)
        elif row.accepted_values and not _is_among(" ".join(words), row.accepted_values):
            refused[f"{row.reason} Only {' or '.join(row.accepted_values)} is accepted."].append(
                " ".join([flag, *words])
            )
        else:
            unused[row.reason].append(flag)
    return Review(
        [f"{', '.join(names)} {'have' if names[1:] else 'has'} no effect. {why}" for why, names in unused.items()],
        [f"{', '.join(names)} {'are' if names[1:] else 'is'} refused. {why}" for why, names in refused.items()],
        unknown,
    )


def _row_of(flag: str) -> _Row | None:
    name = flag.removeprefix("--")
    positive = name.removeprefix("no-").removeprefix("disable-")
    return next((row for row in _ROWS if fnmatchcase(name, row.pattern) or fnmatchcase(positive, row.pattern)), None)


def _is_among(value: str, accepted: Sequence[str]) -> bool:
    try:
        return f"{float(value):g}" in accepted  # so that 0.0 is 0
    except ValueError:
        return value in accepted
