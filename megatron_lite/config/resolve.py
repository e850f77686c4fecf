"""The one step from argv, a YAML file, Python values and a DeepSpeed JSON to a command's typed settings."""

import typing
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar

from megatron_lite.config.cluster import ClusterConfig, options_from_machine
from megatron_lite.config.decoder import DecoderConfig
from megatron_lite.config.deepspeed_json import with_deepspeed_json
from megatron_lite.config.flags import parse_flags
from megatron_lite.config.fp8 import fp8_notices
from megatron_lite.config.given import Given, has_unusable_flags, review_flags
from megatron_lite.config.layout import ComputeConfig, LayoutConfig
from megatron_lite.config.lora import LoraConfig
from megatron_lite.config.megatron.defaults import default_architecture, gpt_notices, with_gpt_defaults
from megatron_lite.config.options import OptionGroup, flag_name
from megatron_lite.config.settings import ModelSettings, PlanSettings, RankSettings, Settings, TrainingSettings
from megatron_lite.config.t5 import T5Config
from megatron_lite.utils.errors import require
from megatron_lite.utils.machine import Machine

AnySettings = TypeVar("AnySettings", bound=Settings)
Values = dict[str, Any]  # of options, by field name
Groups = tuple[type[OptionGroup], ...]

ARCHITECTURE_GROUPS: Groups = (DecoderConfig, T5Config)


@dataclass(frozen=True)
class Environment:
    """What settings depend on, apart from what the user gave."""

    world_size: int | None = None  # the launcher's, or None if we are to start the ranks
    has_gpu: bool = False
    first_machine: Callable[[], Machine] = Machine  # describes rank 0's, so that all ranks plan with the same facts


@dataclass(frozen=True)
class Command(Generic[AnySettings]):
    script: str
    settings: type[AnySettings]
    groups: Groups  # whose options are its flags; the other groups of its settings keep their defaults
    summary: str
    details: str = ""
    with_defaults: Callable[[Values], Values] = dict  # applies the defaults that are this command's own
    has_megatron_defaults: bool = False

    def parse(self, argv: Sequence[str], keywords: Mapping[str, Any] | None = None) -> Given:
        """Returns what the user gave, or raises one `UserError` that names every flag that cannot be used."""
        parsed = parse_flags(argv, self.groups, self.script, f"{self.summary}. {self.details}", keywords)
        return review_flags(parsed, self.groups, self.takes_megatron_flags, self._is_gpt(parsed.values))

    def refuses_a_flag(self, argv: Sequence[str]) -> bool:
        return has_unusable_flags(argv, self.groups, self.takes_megatron_flags)

    @property
    def takes_megatron_flags(self) -> bool:
        return issubclass(self.settings, ModelSettings)

    def resolve(
        self, argv: Sequence[str], environment: Environment | None = None, keywords: Mapping[str, Any] | None = None
    ) -> AnySettings:
        """Returns the checked settings. Nothing after this reads flags, or the files that give them."""
        given = self.parse(argv, keywords)
        environment, notices = environment or Environment(), list(given.notices)
        values = dict(given.values)
        if issubclass(self.settings, TrainingSettings):
            values = self._with_deepspeed_json(values, environment, notices)
        named = set(values)
        is_gpt = self._is_gpt(values)
        values = self.with_defaults(with_gpt_defaults(values) if is_gpt else values)
        notices += gpt_notices(values) if is_gpt else []
        hints = typing.get_type_hints(self.settings)
        fields: Values = {"explicit": frozenset(named & set(values))}
        if self._leaves_layout_open(values):
            fields |= self._unplaced(values, environment, notices)
        elif issubclass(self.settings, RankSettings):
            layout = _in_world(LayoutConfig.from_values(values), values, environment)
            fields |= {"layout": layout, "compute": _compute(values, environment, notices)}
            values.setdefault("gpus", layout.world_size)
        notices += fp8_notices(values, is_gpt, is_planned="given_layout" in fields or bool(values.get("dry_run")))
        for name, hint in hints.items():
            if name not in fields and isinstance(hint, type) and issubclass(hint, OptionGroup):
                fields[name] = hint.from_values(values)
        overrides = {
            "architecture": _options_of(ARCHITECTURE_GROUPS, values),
            "default_architecture": {} if "model" in values else default_architecture(values, given.as_typed, is_gpt),
            "lora": _options_of((LoraConfig,), values),
            "as_typed": given.as_typed,
        }
        fields |= {name: value for name, value in overrides.items() if name in hints}
        return self.settings(**fields, notices=tuple(notices))

    def _is_gpt(self, values: Values) -> bool:
        return self.has_megatron_defaults or values.get("megatron_defaults", False)

    def _leaves_layout_open(self, values: Values) -> bool:
        return issubclass(self.settings, PlanSettings) or values.get("layout") == "auto"

    def _with_deepspeed_json(self, values: Values, environment: Environment, notices: list[str]) -> Values:
        if "deepspeed_config" not in values:
            return values
        if self._leaves_layout_open(values):
            return with_deepspeed_json(values, None, notices)
        grid = LayoutConfig(**{name: values[name] for name in ("tp", "pp", "cp", "dp", "ep") if name in values})
        return with_deepspeed_json(values, _in_world(grid, values, environment).replicas, notices)

    def _unplaced(self, values: Values, environment: Environment, notices: list[str]) -> Values:
        """Returns the fields of settings whose layout the planner is to choose, and adds the cluster to `values`."""
        given = _options_of((LayoutConfig,), values)
        # These two can be checked only together with the sizes that are still open.
        layout = LayoutConfig.from_values({k: v for k, v in values.items() if k not in ("dp", "pipeline_layers")})
        if issubclass(self.settings, PlanSettings):
            compute = ComputeConfig.from_values(values).on_machine(has_gpu=values.get("gpu") != "cpu")
            if compute.device == "cpu":
                values.setdefault("gpu", "cpu")
        else:
            require(
                "global_batch_size" in values,
                "--layout auto needs --global-batch-size, as the default follows the layout and so would the result.",
            )
            compute = _compute(values, environment, notices)
            smallest = LayoutConfig(**{name: given[name] for name in ("tp", "pp", "cp", "ep") if name in given})
            ranks = smallest.world_size // smallest.replicas * given.get("dp", smallest.replicas)
            values |= _cluster_of_job(values, environment, compute, ranks, notices)
        return {"layout": layout, "compute": compute, "given_layout": given}


def _compute(values: Values, environment: Environment, notices: list[str]) -> ComputeConfig:
    """Returns the compute settings, with what the device decides filled in."""
    is_dry_run = values.get("dry_run", False)
    require(
        not (is_dry_run and values.get("gpu") == "cpu"), "A dry run rehearses GPUs, so --gpu cpu has none to rehearse."
    )
    for name in ("device", "distributed_backend"):
        if is_dry_run and values.get(name) in ("cpu", "gloo"):
            notices.append(f"{flag_name(name)} {values.pop(name)} has no effect on a dry run, which rehearses GPUs.")
    compute = ComputeConfig.from_values(values).on_machine(is_dry_run or environment.has_gpu)
    if compute.device == "cpu" and compute.attention_backend:
        notices.append("--attention-backend has no effect on the CPU.")
        return replace(compute, attention_backend=None)
    return compute


def _cluster_of_job(
    values: Values, environment: Environment, compute: ComputeConfig, least_ranks: int, notices: list[str]
) -> Values:
    """Returns the cluster options that --layout auto plans with. `least_ranks` is what the given sizes need."""
    if values.get("dry_run"):  # its cluster is not this machine
        return {"gpus": values.get("gpus", environment.world_size or least_ranks)}
    require(
        compute.device == "cpu" or values.get("gpu") != "cpu", "--gpu cpu plans for CPU ranks, so add --device cpu."
    )
    machine = environment.first_machine()
    of_machine = max(least_ranks, machine.gpus if compute.device == "cuda" else 1)
    ranks = environment.world_size or values.get("gpus", of_machine)
    if values.get("gpus", ranks) != ranks:
        notices.append(f"--gpus {values['gpus']} has no effect, as the launcher started {ranks} ranks.")
    if environment.world_size is None:  # we start all ranks here
        machine = replace(machine, ranks=ranks)
    given = _options_of((ClusterConfig,), values)
    return options_from_machine(machine, compute.device, given, compute.share_gpus) | given | {"gpus": ranks}


def _in_world(layout: LayoutConfig, values: Values, environment: Environment) -> LayoutConfig:
    if values.get("dry_run") and "gpus" in values:
        return layout.in_world(ClusterConfig.from_values(values).gpus, "--gpus gives")
    return layout.in_world(environment.world_size)


def _options_of(groups: Groups, values: Values) -> Values:
    return {name: values[name] for group in groups for name in group.options() if name in values}
