"""Declaring an option once, as a dataclass field with its help text and its valid range."""

import dataclasses
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Self

from megatron_lite.utils.errors import UserError, require


class UnusedFlagRule(NamedTuple):
    """Says that some options have no effect in this job, so that a user who gave one is told."""

    applies: object
    options: Collection[str]
    when: str  # as in "without --fp16"


@dataclass(frozen=True)
class Option:
    help: str
    aliases: tuple[str, ...] = ()
    choices: tuple[Any, ...] = ()
    switches: bool = False  # each choice is a flag of its own, as in --bf16
    is_local: bool = False  # a path, which may differ from one machine of a job to another
    at_least: float | None = None
    at_most: float | None = None
    above: float | None = None
    below: float | None = None

    def check(self, name: str, value: Any) -> None:
        for item in value if isinstance(value, tuple) else (value,):
            if item is not None:
                self._check_item(name, item)

    def _check_item(self, name: str, value: Any) -> None:
        given = f"{flag_name(name)} is {value}"
        if self.choices:
            require(value in self.choices, f"{given}, but must be one of {', '.join(map(str, self.choices))}.")
        needs_number = {self.at_least, self.at_most, self.above, self.below} != {None}
        require(not needs_number or isinstance(value, int | float), f"{given}, but must be a number.")
        if isinstance(value, int | float):
            require(math.isfinite(value), f"{given}, but must be a finite number.")
            require(self.at_least is None or value >= self.at_least, f"{given}, but must be at least {self.at_least}.")
            require(self.at_most is None or value <= self.at_most, f"{given}, but must be at most {self.at_most}.")
            require(self.above is None or value > self.above, f"{given}, but must be above {self.above}.")
            require(self.below is None or value < self.below, f"{given}, but must be below {self.below}.")


def option(default: Any, help: str, **details: Any) -> Any:
    """Declares a field that is also a flag, with the details of `Option`. A default of MISSING makes it required."""
    return dataclasses.field(default=default, metadata={"option": Option(help, **details)})


def flag_name(field_name: str) -> str:
    return "--" + field_name.replace("_", "-")


@dataclass(frozen=True, kw_only=True)
class OptionGroup:
    """A group of options. The first line of a subclass's docstring is its heading in --help."""

    mutually_exclusive: ClassVar[tuple[tuple[str, ...], ...]] = ()  # options that set the same thing

    def __post_init__(self) -> None:
        for name, declared in self.options().items():
            declared.check(name, getattr(self, name))
        self.check()
        for names in self.mutually_exclusive:
            values = {name: getattr(self, name) for name in names}
            given = [
                f"{flag_name(name)} {value}" for name, value in values.items() if value != getattr(type(self), name)
            ]
            require(len(given) <= 1, f"{' and '.join(given)} set the same thing. Give only one of them.")

    def check(self) -> None:
        """Checks the rules that involve several fields."""

    def changed_options(self) -> list[str]:
        """Returns the options that differ from their defaults."""
        return [name for name in self.options() if getattr(self, name) != getattr(type(self), name)]

    def unused_flag_rules(self) -> list[UnusedFlagRule]:
        return []

    @classmethod
    def options(cls) -> dict[str, Option]:
        return {field.name: field.metadata["option"] for field in dataclasses.fields(cls) if field.metadata}

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> Self:
        """Builds the group from a checkpoint's JSON, whose keys are the options' names and so never change."""
        unknown = sorted(set(stored) - set(cls.options()))
        require(not unknown, f"The stored settings {', '.join(unknown)} are unknown. Upgrade megatron_lite.")
        return cls.from_values({name: tuple(v) if isinstance(v, list) else v for name, v in stored.items()})

    @classmethod
    def from_values(cls, values: Mapping[str, Any]) -> Self:
        """Builds the group from those of the values that are its options. The others keep their defaults."""
        for field in dataclasses.fields(cls):
            if field.metadata and field.default is dataclasses.MISSING and field.name not in values:
                raise UserError(f"{flag_name(field.name)} is required. {field.metadata['option'].help}")
        return cls(**{field.name: values[field.name] for field in dataclasses.fields(cls) if field.name in values})
