"""Reading and writing PEFT's adapter_config.json."""

import json
import math
import os
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Self

from megatron_lite.config.lora import LoraConfig
from megatron_lite.models.config_json.keys import require_switches
from megatron_lite.utils.errors import require
from megatron_lite.utils.hub import split_revision

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
TENSOR_PREFIX = "base_model.model."
# Ours, for settings that a run changed. transformers would take a folder with a config.json for a whole model.
BASE_CONFIG = "base_model_config.json"
# These do not change a trained model, or show in the tensors. Any other key must be null, false or empty.
_HARMLESS = {
    *("auto_mapping", "peft_version", "inference_mode", "lora_dropout", "runtime_config", "fan_in_fan_out"),
    *("megatron_core", "qalora_group_size", "eva_config", "bias"),
}
# What these may be. The other ways to initialise, such as PiSSA, also change the model's own weights.
_CHOICES = {
    "peft_type": ("LORA",),
    "task_type": (None, "CAUSAL_LM", "SEQ_2_SEQ_LM"),
    "init_lora_weights": (None, True, False, "gaussian", "eva", "orthogonal"),
}


@dataclass(frozen=True)
class PeftConfig:
    """Holds the keys of adapter_config.json that are honoured, with PEFT's defaults."""

    base_model_name_or_path: str = ""
    revision: str = ""
    r: int = 8
    lora_alpha: float = 8
    use_rslora: bool = False
    rank_pattern: Mapping[str, int] = field(default_factory=dict)
    alpha_pattern: Mapping[str, float] = field(default_factory=dict)
    target_modules: str | Collection[str] = "all-linear"
    exclude_modules: str | Collection[str] = ()
    layers_to_transform: int | Collection[int] = ()
    layers_pattern: str | Collection[str] = ()
    modules_to_save: Collection[str] = ()
    ensure_weight_tying: bool = False

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> Self:
        for key, choices in _CHOICES.items():
            listed = ", ".join(json.dumps(choice) for choice in choices if choice is not None)
            require(stored.get(key) in choices, f"{key} is {json.dumps(stored.get(key))}, but must be one of {listed}.")
        honoured = [each.name for each in fields(cls)]
        others = [key for key, value in stored.items() if value and key not in (*honoured, *_HARMLESS, *_CHOICES)]
        require(not others, f"{', '.join(others)} is not supported, only plain LoRA. Merge the adapters with PEFT.")
        require_switches(stored, ("use_rslora", "ensure_weight_tying"))
        config = cls(**{key: stored[key] for key in honoured if stored.get(key) is not None})
        require(type(config.r) is int and config.r > 0, f"r is {config.r!r}, but must be a whole number above 0.")
        require(type(config.lora_alpha) in (int, float), f"lora_alpha is {config.lora_alpha!r}, but must be a number.")
        return config

    @property
    def base(self) -> str:
        name = self.base_model_name_or_path
        return f"{name}@{self.revision}" if name and self.revision and not os.path.isdir(name) else name

    def rank(self, module: str) -> int:
        return _by_pattern(self.rank_pattern, module, self.r)

    def scale(self, module: str) -> float:
        rank = self.rank(module)
        return _by_pattern(self.alpha_pattern, module, self.lora_alpha) / (math.sqrt(rank) if self.use_rslora else rank)

    def adapts(self, module: str) -> bool:
        if _is_named(self.exclude_modules, module):
            return False
        if isinstance(self.target_modules, str):
            return self.target_modules == "all-linear" or _is_named(self.target_modules, module)
        layers = [self.layers_to_transform] if isinstance(self.layers_to_transform, int) else self.layers_to_transform
        number = re.search(r"\.(\d+)\.", module)
        is_in_layers = not layers or module in self.target_modules or bool(number and int(number[1]) in layers)
        return is_in_layers and _is_named(self.target_modules, module)


def to_peft(
    config: LoraConfig, base: str, targets: Mapping[str, int], has_encoder: bool, is_transposed: bool
) -> dict[str, Any]:
    """Returns an adapter_config.json. `base` is an absolute path, or a hub name with or without a revision.

    `targets` are PEFT's modules, each with the number of our adapters that it joins.
    """
    name, revision = (base, None) if os.path.isabs(base) else split_revision(base)
    joined = {target: count for target, count in targets.items() if count > 1}
    return {
        "peft_type": "LORA",
        "task_type": "SEQ_2_SEQ_LM" if has_encoder else "CAUSAL_LM",
        "base_model_name_or_path": name,
        "revision": revision,
        "r": config.lora_rank,
        "lora_alpha": config.lora_alpha,
        "lora_dropout": config.lora_dropout,
        "target_modules": sorted(targets),
        "rank_pattern": {target: count * config.lora_rank for target, count in joined.items()},
        "alpha_pattern": {target: count * config.lora_alpha for target, count in joined.items()},
        "fan_in_fan_out": is_transposed,
    }


def _by_pattern(values: Mapping[str, Any], module: str, default: Any) -> Any:
    return next((value for key, value in values.items() if re.fullmatch(rf"(.*\.)?({key})", module)), default)


def _is_named(names: str | Collection[str], module: str) -> bool:
    """Returns whether `names`, a regular expression for the whole name or a list of endings, match the module."""
    if isinstance(names, str):
        return re.fullmatch(names, module) is not None
    return any(f".{module}".endswith(f".{name}") for name in names)
