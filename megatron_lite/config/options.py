"""Declaring an option once, as a dataclass field with its help text and its valid range."""

import dataclasses
import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from megatron_lite.errors import UserError, require

# Whether it applies, how the names of the options that then do nothing begin, and when that is.
IdleRule = tuple[object, Iterable[str], str]


@dataclass(frozen=True)
class Option:
    help: str
    aliases: tuple[str, ...] = ()
    choices: tuple[Any, ...] = ()
    switches: bool = False  # each choice is a flag of its own, as in --bf16
    at_least: float | None = None
    above: float | None = None
    below: float | None = None

    def check(self, name: str, value: Any) -> None:
        given = f"{flag_name(name)} is {value}"
        if self.choices:
            require(value in self.choices, f"{given}, but must be one of {', '.join(map(str, self.choices))}.")
        needs_number = (self.at_least, self.above, self.below) != (None, None, None)
        require(not needs_number or isinstance(value, int | float), f"{given}, but must be a number.")
        if isinstance(value, int | float):
            require(math.isfinite(value), f"{given}, but must be a finite number.")
            require(self.at_least is None or value >= self.at_least, f"{given}, but must be at least {self.at_least}.")
            require(self.above is None or value > self.above, f"{given}, but must be above {self.above}.")
            require(self.below is None or value < self.below, f"{given}, but must be below {self.below}.")


def option(default: Any, help: str, **details: Any) -> Any:
    """A field that is also a flag. A default of `dataclasses.MISSING` makes it required; see `Option` for details."""
    return dataclasses.field(default=default, metadata={"option": Option(help, **details)})


def flag_name(field_name: str) -> str:
    return "--" + field_name.replace("_", "-")


def idle_notices(given: Collection[str], rules: Iterable[IdleRule]) -> list[str]:
    return [
        f"{flag_name(name)} has no effect {when}."
        for applies, beginnings, when in rules
        for name in sorted(given)
        if applies and name.startswith(tuple(beginnings))
    ]


@dataclass(frozen=True, kw_only=True)
class Settings:
    """A group of options. The first line of a subclass's docstring is its heading in --help."""

    rivals: ClassVar[tuple[tuple[str, ...], ...]] = ()  # options that set the same thing

    def __post_init__(self) -> None:
        for name, declared in self.options().items():
            value = getattr(self, name)
            for item in value if isinstance(value, tuple) else (value,):
                if item is not None:
                    declared.check(name, item)
        self.check()
        for names in self.rivals:
            values = {name: getattr(self, name) for name in names}
            given = [
                f"{flag_name(name)} {value}" for name, value in values.items() if value != getattr(type(self), name)
            ]
            require(len(given) <= 1, f"{' and '.join(given)} set the same thing. Give only one of them.")

    def check(self) -> None:
        """Rules that involve several fields."""

    def idle_rules(self) -> list[IdleRule]:
        return []

    @classmethod
    def options(cls) -> dict[str, Option]:
        return {field.name: field.metadata["option"] for field in dataclasses.fields(cls) if field.metadata}

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> Self:
        """From the JSON of `dataclasses.asdict`."""
        unknown = sorted(set(stored) - set(cls.options()))
        require(not unknown, f"The stored settings {', '.join(unknown)} are unknown. Upgrade megatron_lite.")
        return cls.from_flags({name: tuple(v) if isinstance(v, list) else v for name, v in stored.items()})

    @classmethod
    def from_flags(cls, given: Mapping[str, Any]) -> Self:
        """Takes this group's options out of parsed flags; the others keep their defaults."""
        for field in dataclasses.fields(cls):
            if field.default is dataclasses.MISSING and field.name not in given:
                raise UserError(f"{flag_name(field.name)} is required. {field.metadata['option'].help}")
        return cls(**{name: given[name] for name in cls.options() if name in given})
