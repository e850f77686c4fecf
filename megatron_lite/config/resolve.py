"""The one step from argv, a YAML file, Python values and a DeepSpeed JSON to a command's typed settings."""

import typing
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from megatron_lite.config.cluster import ClusterConfig
from megatron_lite.config.decoder import DecoderConfig
from megatron_lite.config.deepspeed_json import with_deepspeed_json
from megatron_lite.config.flags import as_flags, parse_flags
from megatron_lite.config.layout import ComputeConfig, LayoutConfig
from megatron_lite.config.lora import LoraConfig
from megatron_lite.config.options import OptionGroup, flag_name
from megatron_lite.config.settings import PlanSettings, RankSettings, Settings, TrainingSettings
from megatron_lite.config.t5 import T5Config

AnySettings = TypeVar("AnySettings", bound=Settings)
Values = dict[str, Any]  # of options, by field name
Groups = tuple[type[OptionGroup], ...]

ARCHITECTURE_GROUPS: Groups = (DecoderConfig, T5Config)


@dataclass(frozen=True)
class Environment:
    """What settings depend on, apart from what the user gave."""

    world_size: int | None = None  # the launcher's, or None if we are to start the ranks
    has_gpu: bool = False


@dataclass(frozen=True)
class Command(Generic[AnySettings]):
    script: str
    settings: type[AnySettings]
    groups: Groups  # whose options are its flags; the other groups of its settings keep their defaults
    summary: str
    details: str = ""
    with_defaults: Callable[[Values], Values] = dict  # applies the defaults that are this command's own

    def parse(self, argv: Sequence[str], keywords: Mapping[str, Any] | None = None) -> Values:
        return parse_flags(argv, self.groups, self.script, f"{self.summary}. {self.details}", keywords)

    def resolve(
        self, argv: Sequence[str], environment: Environment | None = None, keywords: Mapping[str, Any] | None = None
    ) -> AnySettings:
        """Returns the checked settings. Nothing after this reads flags, or the files that give them."""
        typed = self.parse(argv, keywords)
        environment, notices = environment or Environment(), list[str]()
        values = dict(typed)
        if issubclass(self.settings, TrainingSettings):
            values = self._with_deepspeed_json(values, environment, notices)
        named = set(values)
        values = self.with_defaults(values)
        hints = typing.get_type_hints(self.settings)
        fields: Values = {"explicit": frozenset(named & set(values))}
        if issubclass(self.settings, RankSettings):
            fields |= self._placed(values, environment, notices)
            if not issubclass(self.settings, PlanSettings):
                values.setdefault("gpus", fields["layout"].world_size)
        for name, hint in hints.items():
            if name not in fields and isinstance(hint, type) and issubclass(hint, OptionGroup):
                fields[name] = hint.from_values(values)
        overrides = {
            "architecture": _options_of(ARCHITECTURE_GROUPS, values),
            "lora": _options_of((LoraConfig,), values),
            "as_typed": {name: as_flags({name: value}, self.groups) for name, value in typed.items()},
        }
        fields |= {name: value for name, value in overrides.items() if name in hints}
        return self.settings(**fields, notices=tuple(notices))

    def _with_deepspeed_json(self, values: Values, environment: Environment, notices: list[str]) -> Values:
        if "deepspeed_config" not in values:
            return values
        if issubclass(self.settings, PlanSettings):
            return with_deepspeed_json(values, None, notices)
        grid = LayoutConfig(**{name: values[name] for name in ("tp", "pp", "cp", "dp", "ep") if name in values})
        return with_deepspeed_json(values, _in_world(grid, values, environment).replicas, notices)

    def _placed(self, values: Values, environment: Environment, notices: list[str]) -> Values:
        """Returns the layout and the compute settings, with what the world and the device decide filled in."""
        layout = LayoutConfig.from_values(values)
        if issubclass(self.settings, PlanSettings):
            return {"layout": layout, "compute": ComputeConfig.from_values(values).on_machine(has_gpu=True)}
        is_dry_run = values.get("dry_run", False)
        for name in ("device", "distributed_backend"):
            if is_dry_run and values.get(name) in ("cpu", "gloo"):
                notices.append(
                    f"{flag_name(name)} {values.pop(name)} has no effect on a dry run, which rehearses GPUs."
                )
        compute = ComputeConfig.from_values(values).on_machine(is_dry_run or environment.has_gpu)
        return {"layout": _in_world(layout, values, environment), "compute": compute}


def _in_world(layout: LayoutConfig, values: Values, environment: Environment) -> LayoutConfig:
    if values.get("dry_run") and "gpus" in values:
        return layout.in_world(ClusterConfig.from_values(values).gpus, "--gpus gives")
    return layout.in_world(environment.world_size)


def _options_of(groups: Groups, values: Values) -> Values:
    return {name: values[name] for group in groups for name in group.options() if name in values}
