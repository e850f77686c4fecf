"""Reviews what the user gave, so that one message names every flag that cannot be used."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from megatron_lite.config.flags import ParsedFlags, Words, as_flags, describe_unknown, other_flags
from megatron_lite.config.megatron.legacy import LegacyConfig
from megatron_lite.config.megatron.review import Review, review
from megatron_lite.config.megatron.spellings import TRANSLATED
from megatron_lite.config.megatron.translation import Translation
from megatron_lite.config.options import OptionGroup
from megatron_lite.utils.errors import UserError, require

_LIKE_A_FLAG = re.compile(r"\s*[-\N{EN DASH}\N{EM DASH}]+[a-z]")


class Given(NamedTuple):
    values: dict[str, Any]  # by option, with Megatron's spellings turned into ours
    as_typed: Words  # by option or by Megatron's flag: the words that give it again
    notices: list[str]


def review_flags(
    parsed: ParsedFlags, groups: Sequence[type[OptionGroup]], takes_megatron_flags: bool, is_gpt: bool
) -> Given:
    """Raises `UserError` unless all flags can be used. `is_gpt` says whether Megatron's defaults apply."""
    spelled, (notices, refusals, unknown) = _sorted(parsed.others, takes_megatron_flags)
    values = parsed.values
    # The tables do not say which flags take a value, so a mistyped flag would pass for the value of the one before.
    for word in (word for words in parsed.others.values() for word in words if _LIKE_A_FLAG.match(word)):
        refusals.append(f"{word!r} is no flag. A flag begins with two hyphens, and its value is a word of its own.")
    if parsed.mistake:
        refusals.append(parsed.mistake)
    elif takes_megatron_flags:
        options = {name for group in groups for name in group.options()}
        translation = Translation(values, spelled, options, is_gpt)
        values = translation.values
        notices += translation.notices
        refusals += translation.refusals + LegacyConfig.refusals(values)
    refusals += _out_of_range(values, groups)
    if unknown:
        refusals.append(describe_unknown(unknown, groups, TRANSLATED if takes_megatron_flags else ()))
    require(len(refusals) < 2, "\n  ".join(["Several flags cannot be used:", *refusals]))
    require(not refusals, "".join(refusals))
    as_typed = {name: as_flags({name: value}, groups) for name, value in parsed.values.items()}
    return Given(values, as_typed | {flag: [flag, *words] for flag, words in spelled.items()}, notices)


def has_unusable_flags(argv: Sequence[str], groups: Sequence[type[OptionGroup]], takes_megatron_flags: bool) -> bool:
    """Returns whether a flag is unknown or refused. It opens no --config, which may be a pipe."""
    _, reviewed = _sorted(other_flags(argv, groups), takes_megatron_flags)
    return bool(reviewed.refusals or reviewed.unknown)


def _sorted(others: Words, takes_megatron_flags: bool) -> tuple[Words, Review]:
    """Returns the flags to translate, and the review of the rest."""
    if not takes_megatron_flags:
        return {}, Review([], [], list(others))
    spelled = {flag: words for flag, words in others.items() if flag in TRANSLATED}
    return spelled, review({flag: words for flag, words in others.items() if flag not in spelled})


def _out_of_range(values: Mapping[str, Any], groups: Sequence[type[OptionGroup]]) -> Iterator[str]:
    """Yields the faults that each value has on its own. As in the parser, an option's first group declares it."""
    declared = {name: each for group in reversed(groups) for name, each in group.options().items()}
    for name, value in values.items():
        try:
            declared[name].check(name, value)
        except UserError as error:
            yield str(error)
