"""The command line, --help and YAML files, all derived from `OptionGroup` classes."""

import argparse
import dataclasses
import os
import types
import typing
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import yaml

from megatron_lite.config.options import Option, OptionGroup, flag_name
from megatron_lite.utils.errors import UserError, require

_TRUE, _FALSE = ("true", "yes", "on"), ("false", "no", "off")

Words = dict[str, list[str]]  # flags, each with the words that follow it


class ParsedFlags(NamedTuple):
    values: dict[str, Any]  # of the options that the user gave, by field name
    others: Words  # flags that are no option of the command
    mistake: str | None = None  # which kept the values from being read


def parse_flags(
    argv: Sequence[str],
    groups: Sequence[type[OptionGroup]],
    program: str,
    description: str,
    keywords: Mapping[str, Any] | None = None,
) -> ParsedFlags:
    """Returns what the user gave.

    The command line wins over a program's `keywords`, and both win over the file that --config names.
    """
    parser = _Parser(groups, program, description)
    from_keywords = {name: _as_text(value) for name, value in (keywords or {}).items() if value is not None}
    path = _config_path(argv) or from_keywords.get("config")
    from_keywords.pop("config", None)
    with _naming(path):
        from_file, others = parser.split_mapping(_read_yaml(Path(path)) if path else {})
    from_keywords, other_keywords = parser.split_mapping(from_keywords)
    argv, other_words = parser.split(argv)
    others |= other_keywords | other_words
    try:
        values = _overlaid(parser.read(parser.mapping_as_flags(from_keywords)), parser.read(argv), groups)
        with _naming(path):
            values = _overlaid(parser.read(parser.mapping_as_flags(from_file)), values, groups)
    except UserError as error:
        return ParsedFlags({}, others, str(error))
    return ParsedFlags({name: value for name, value in values.items() if name not in ("config", "local_rank")}, others)


def other_flags(argv: Sequence[str], groups: Sequence[type[OptionGroup]]) -> Words:
    return _Parser(groups, "", "").split(argv)[1]


def describe_unknown(flags: Sequence[str], groups: Sequence[type[OptionGroup]], also_known: Collection[str]) -> str:
    known, hints = [*_Parser(groups, "", "")._option_string_actions, *also_known], []
    for flag in flags:
        meant = [each for each in known if _is_slip_for(flag, each)]
        if len(meant) == 1:
            hints.append(f"Did you mean {meant[0]}?")
    return f"Unknown flag{'s' if len(flags) > 1 else ''} {', '.join(flags)}. {' '.join(hints) or 'See --help.'}"


def as_flags(given: Mapping[str, Any], groups: Sequence[type[OptionGroup]]) -> list[str]:
    """Returns the command line that `parse_flags` would read back as `given`."""
    switches = {name for group in groups for name, declared in group.options().items() if declared.switches}
    words = []
    for name, value in given.items():
        if name in switches or isinstance(value, bool):
            words.append(flag_name(value if name in switches else name if value else f"no_{name}"))
        elif value is not None:
            words += [flag_name(name), *map(str, value if isinstance(value, tuple) else (value,))]
    return words


def documented_flags(groups: Sequence[type[OptionGroup]]) -> Iterator[tuple[str, list[tuple[str, str]]]]:
    """Yields what --help shows: each group's heading, and each option's spellings and meaning."""
    for section in _Parser(groups, "", "")._action_groups[2:]:
        rows = [
            (
                f"{', '.join(action.option_strings)} {action.metavar or ''}{' ...' * (action.nargs == '+')}".strip(),
                str(action.help) % (),
            )
            for action in section._group_actions
        ]
        yield str(section.title), rows


class _TextLoader(yaml.BaseLoader):
    """Loads YAML's scalars as text, so that they mean what they do on the command line. YAML reads 010 as eight."""

    def construct_scalar(self, node: Any) -> Any:
        return None if not node.style and node.value.lower() in ("", "~", "null") else node.value


class _Parser(argparse.ArgumentParser):
    def __init__(self, groups: Sequence[type[OptionGroup]], program: str, description: str) -> None:
        super().__init__(
            prog=program,
            description=description,
            usage="%(prog)s [flags]",
            epilog="In a flag's name, _ and - are the same.",
            allow_abbrev=False,
            argument_default=argparse.SUPPRESS,
        )
        self.add_argument("--config", metavar="FILE.yaml", help="Read flags from a file. The command line wins.")
        # Some launchers add this flag. They put the same number in the environment, where it is read.
        self.add_argument("--local-rank", help=argparse.SUPPRESS)
        known: set[str] = set()  # families of models have options in common
        for group in groups:
            section = self.add_argument_group((group.__doc__ or "").splitlines()[0].rstrip("."))
            hints = typing.get_type_hints(group)
            defaults = {field.name: field.default for field in dataclasses.fields(group)}
            for name, declared in group.options().items():
                if name not in known:
                    _add_option(section, name, hints[name], defaults[name], declared)
            known |= set(group.options())

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message.removeprefix('argument ')}. See --help.")

    def read(self, argv: Sequence[str]) -> dict[str, Any]:
        words = [_with_dashes(word) for word in argv]
        chosen: dict[str, str] = {}
        for word in words:
            if isinstance(action := self._option_string_actions.get(word), argparse._StoreConstAction):
                first = chosen.setdefault(action.dest, word)
                require(first == word, f"{first} and {word} exclude each other. Give one of them.")
        values = vars(self.parse_args(words))
        return {name: tuple(value) if isinstance(value, list) else value for name, value in values.items()}

    def mapping_as_flags(self, settings: Mapping[str, Any]) -> list[str]:
        words: list[str] = []
        actions = self._option_string_actions
        for key, value in settings.items():
            flag = _flag_of_key(key)
            action = actions[flag]
            require(flag != "--config", "a configuration file cannot name another one.")
            values = value if isinstance(value, list) else [value]
            require(
                not any(isinstance(item, dict) for item in values),
                f"{key} needs a value or a list of them. Put text with a colon in quotes, or below '{key}: |'.",
            )
            require(
                all(isinstance(item, str) for item in values),
                f"{key} needs a value or a list of them. For its default, leave it out.",
            )
            if action.nargs != 0:
                words += [f"{flag}={values[0]}"] if len(values) == 1 else [flag, *values]  # it may begin with a dash
            elif _is_true(key, value):
                words.append(flag)
            elif isinstance(action, argparse.BooleanOptionalAction):
                words.append("--" + flag.removeprefix("--no-") if flag.startswith("--no-") else "--no-" + flag[2:])
            elif not isinstance(action, argparse._StoreTrueAction):
                others = [k for k in settings if actions[_flag_of_key(k)].dest == action.dest]
                is_decided = any(_is_true(other, settings[other]) for other in others)
                require(is_decided, f"'{key}: {value}' does not say which {action.dest} to use. Set that one to true.")
        return words

    def split(self, argv: Sequence[str]) -> tuple[list[str], Words]:
        """Returns the words of this parser's flags, and the other flags."""
        own: list[str] = []
        others: Words = {}
        words = own
        for word in argv:
            flag, equals, value = _with_dashes(word).partition("=")
            if flag in self._option_string_actions:
                words = own
            if _is_flag(word) and flag not in self._option_string_actions:
                words = others[flag] = [value] if equals else []
            else:
                words.append(word)
        return own, others

    def split_mapping(self, settings: Mapping[str, Any]) -> tuple[dict[str, Any], Words]:
        """Returns those of a file's or a program's values that are this parser's flags, and the other flags."""
        own: dict[str, Any] = {}
        others: Words = {}
        for key, value in settings.items():
            flag, word = _flag_of_key(key), str(value).lower()
            if flag in self._option_string_actions:
                own[key] = value
            elif word in _TRUE:
                others[flag] = []
            else:
                others[flag] = [str(item or "") for item in (value if isinstance(value, list) else [value])]
        return own, others


def _is_slip_for(typed: str, known: str) -> bool:
    """Whether the two differ by a typing mistake. Names that are merely alike can mean different things."""
    if sorted(typed.split("-")) == sorted(known.split("-")) or typed.replace("-", "") == known.replace("-", ""):
        return True
    start = len(os.path.commonprefix([typed, known]))  # noqa: RUF071 (not paths)
    end = len(os.path.commonprefix([typed[start:][::-1], known[start:][::-1]]))  # noqa: RUF071
    wrong, right = typed[start : len(typed) - end], known[start : len(known) - end]
    is_cut_short = not wrong and not end and typed.count("-") > 2
    is_one_slip = max(len(wrong), len(right)) == 1 or (len(wrong) == 2 and wrong == right[::-1])
    return len(known) > len("--tp") and (wrong + right).isalpha() and (is_cut_short or is_one_slip)


def _overlaid(
    below: Mapping[str, Any], above: Mapping[str, Any], groups: Sequence[type[OptionGroup]]
) -> dict[str, Any]:
    """Joins two sources of values. An option `above` also displaces those below that it excludes."""
    chosen = {name for name, value in above.items() if value is not False}
    excluded = {name for group in groups for names in group.mutually_exclusive if chosen & set(names) for name in names}
    return {name: value for name, value in below.items() if name not in excluded} | dict(above)


def _as_text(value: Any) -> Any:
    """Spells a Python value as a YAML file would, so that one parser checks both."""
    return [str(item) for item in value] if isinstance(value, list | tuple) else str(value)


@contextmanager
def _naming(path: str | None) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"In {path}: {error}") from None


def _config_path(argv: Sequence[str]) -> str | None:
    finder = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    finder.add_argument("--config", nargs="?")
    return finder.parse_known_args(argv)[0].config


def _read_yaml(path: Path) -> dict[str, Any]:
    try:
        settings = yaml.load(path.read_bytes(), _TextLoader) or {}
    except (OSError, yaml.YAMLError) as error:
        raise UserError(f"cannot read this file as YAML: {error}") from None
    is_flat = isinstance(settings, dict) and all(
        _is_flag(_flag_of_key(key)) and "=" not in str(key) for key in settings
    )
    require(is_flat, "expected lines of the form 'flag-name: value'.")
    return settings


def _flag_of_key(key: object) -> str:
    return flag_name(str(key).lstrip("-"))


def _add_option(section: argparse._ArgumentGroup, name: str, hint: Any, default: Any, declared: Option) -> None:
    if declared.switches:
        for choice in declared.choices:
            text = declared.help.format(choice)
            section.add_argument(flag_name(choice), dest=name, action="store_const", const=choice, help=text)
        return
    if isinstance(hint, types.UnionType):
        (hint,) = (member for member in typing.get_args(hint) if member is not types.NoneType)
    details: dict[str, Any] = {}
    if typing.get_origin(hint) is tuple:
        hint, details["nargs"] = typing.get_args(hint)[0], "+"
    if hint is bool:
        details["action"] = "store_true" if "_no_" in name else argparse.BooleanOptionalAction  # no double negatives
    else:
        placeholder = "{" + ",".join(map(str, declared.choices)) + "}" if declared.choices else None
        details |= {"type": hint, "metavar": placeholder or {int: "N", float: "X"}.get(hint, "TEXT")}
    text = declared.help
    if default not in (None, (), "", dataclasses.MISSING) and default is not False:
        shown = " ".join(map(str, default)) if isinstance(default, tuple) else str(default)
        text += f" Default: {shown.strip() or repr(shown)}."
    flags = [flag_name(spelling) for spelling in (name, *declared.aliases)]
    section.add_argument(*flags, dest=name, help=text.replace("%", "%%"), **details)


def _is_flag(word: str) -> bool:
    return word.startswith("--") and " " not in word.partition("=")[0]


def _with_dashes(word: str) -> str:
    flag, equals, value = word.partition("=")
    return flag.replace("_", "-") + equals + value if _is_flag(word) else word


def _is_true(key: str, value: Any) -> bool:
    word = str(value).lower()
    require(word in _TRUE + _FALSE, f"{key} is {value}, but must be true or false.")
    return word in _TRUE
