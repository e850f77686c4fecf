"""The rotary settings of a config.json, in the forms of transformers 4 and 5."""

import math
from collections.abc import Collection, Mapping
from typing import Any

from megatron_lite.config.decoder import DecoderConfig
from megatron_lite.utils.errors import UserError, require

ROPE_KEYS = (
    *("rope_theta", "rope_scaling", "rope_parameters", "rope_interleaved", "partial_rotary_factor"),
    "original_max_position_embeddings",
)
_TURN_KEYS = {"llama3": ("low_freq_factor", "high_freq_factor"), "yarn": ("beta_slow", "beta_fast")}
_NUMBER_KEYS = (
    *("rope_theta", "factor", "original_max_position_embeddings", "partial_rotary_factor"),
    *("attention_factor", "mscale", "mscale_all_dim", *_TURN_KEYS["llama3"], *_TURN_KEYS["yarn"]),
)
_ROTARY_KEYS = ("rope_type", "type", "truncate", *_NUMBER_KEYS)


def _rotary(config: Mapping[str, Any]) -> Mapping[str, Any]:
    key = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
    rope = config.get(key) or {}
    require(isinstance(rope, Mapping), f"{key} is {rope!r}, but must be an object.")
    return rope


def _with_numbers(settings: Mapping[str, Any], keys: Collection[str]) -> dict[str, Any]:
    """Returns the settings with a number or None under each of `keys`. Text that spells a number is converted."""
    converted = dict(settings)
    for key in keys:
        if (value := settings.get(key)) is not None and type(value) not in (int, float):
            try:
                converted[key] = float(str(value))
            except ValueError:
                raise UserError(f"{key} is {value!r}, but must be a number.") from None
    return converted


def read_rope(config: Mapping[str, Any]) -> dict[str, Any]:
    rope = _with_numbers(_rotary(config), _NUMBER_KEYS)
    config = _with_numbers(config, [key for key in ROPE_KEYS if key in _NUMBER_KEYS])
    require(not config.get("rope_interleaved"), "rope_interleaved is not supported.")
    require(
        rope.get("rope_type") or rope.get("type") or rope.get("factor") in (None, 1),
        f"The rotary settings have the factor {rope.get('factor')}, but no rope_type that says how to apply it.",
    )
    nested = [key for key, value in rope.items() if isinstance(value, dict)]
    require(not nested, f"rope_parameters for each kind of layer ({', '.join(nested)}) are not supported.")
    kind = rope.get("rope_type") or rope.get("type") or "default"
    require(
        kind in ("default", "linear", "llama3", "yarn"),
        f"Rotary scaling of type {kind!r} is not supported. These are: linear, llama3, yarn.",
    )
    share = rope.get("partial_rotary_factor") or config.get("partial_rotary_factor") or 1
    require(share == 1, f"partial_rotary_factor {share} is not supported: whole heads are rotated.")
    require(rope.get("truncate", True), "YaRN with truncate set to false is not supported.")
    flags: dict[str, Any] = {"rope_theta": float(rope.get("rope_theta") or config.get("rope_theta") or 10000)}
    if kind == "default":
        return flags
    context = config["max_position_embeddings"]
    original = config.get("original_max_position_embeddings") or rope.get("original_max_position_embeddings") or context
    factor = float(rope.get("factor") or context / original)
    flags |= {"rope_scaling": kind, "rope_scaling_factor": factor}
    if kind in _TURN_KEYS:
        slow, fast = (rope.get(key) for key in _TURN_KEYS[kind])
        flags |= {"rope_original_length": original, "rope_slow_turns": slow or 1.0, "rope_fast_turns": fast}
    if kind == "yarn":
        flags["rope_attention_factor"] = rope.get("attention_factor")
        if rope.get("attention_factor") is None and rope.get("mscale") and rope.get("mscale_all_dim"):
            top, bottom = (1 + 0.1 * rope[key] * math.log(factor) for key in ("mscale", "mscale_all_dim"))
            flags["rope_attention_factor"] = top / bottom
    return flags


def write_rope(config: DecoderConfig) -> dict[str, Any]:
    """Returns rope_theta and rope_scaling for a config.json. transformers 4 reads them, and 5 converts them."""
    if config.rope_scaling == "none":
        return {"rope_theta": config.rope_theta, "rope_scaling": None}
    scaling: dict[str, Any] = {"rope_type": config.rope_scaling, "factor": config.rope_scaling_factor}
    if config.rope_scaling in _TURN_KEYS:
        slow, fast = _TURN_KEYS[config.rope_scaling]
        scaling |= {slow: config.rope_slow_turns, fast: config.fast_turns}
        scaling["original_max_position_embeddings"] = config.rope_original_length
    if config.rope_scaling == "yarn" and config.rope_attention_factor:
        scaling["attention_factor"] = config.rope_attention_factor
    return {"rope_theta": config.rope_theta, "rope_scaling": scaling}


def unread_rope_keys(stored: Mapping[str, Any]) -> list[str]:
    return [f"the rotary {key}" for key, value in _rotary(stored).items() if value and key not in _ROTARY_KEYS]
