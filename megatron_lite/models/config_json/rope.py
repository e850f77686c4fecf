"""The rotary settings of a config.json, in the forms of transformers 4 and 5."""

import math
from collections.abc import Collection, Mapping
from typing import Any

from megatron_lite.config.decoder import DecoderConfig
from megatron_lite.layers.rope import attention_factor
from megatron_lite.models.config_json.windows import FULL, SLIDING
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
_FACTOR_KEYS = {"rope_short_factors": "short_factor", "rope_long_factors": "long_factor"}
_ROTARY_KEYS = ("rope_type", "type", "truncate", *_FACTOR_KEYS.values(), *_NUMBER_KEYS)
_KINDS = ("linear", "llama3", "yarn", "longrope")


def rotary_settings(config: Mapping[str, Any]) -> Mapping[str, Any]:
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


def read_rope(config: Mapping[str, Any], may_be_partial: bool = False) -> dict[str, Any]:
    """Returns the rotary options. `may_be_partial` says whether transformers' class can rotate part of a head."""
    rope = _with_numbers(rotary_settings(config), _NUMBER_KEYS)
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
        kind == "default" or kind in _KINDS,
        f"Rotary scaling of type {kind!r} is not supported. These are: {', '.join(_KINDS)}.",
    )
    share = rope.get("partial_rotary_factor") or config.get("partial_rotary_factor") or 1
    require(share == 1 or may_be_partial, f"partial_rotary_factor {share} is not supported: whole heads are rotated.")
    theta = rope.get("rope_theta") or config.get("rope_theta") or 10000
    flags: dict[str, Any] = {"rope_theta": float(theta), "rotary_percent": float(share)}
    if kind == "default":
        return flags
    context = config["max_position_embeddings"]
    original = config.get("original_max_position_embeddings") or rope.get("original_max_position_embeddings") or context
    factor = float(rope.get("factor") or max(1, context / original))
    flags |= {"rope_scaling": kind, "rope_scaling_factor": factor}
    if kind in _TURN_KEYS:
        slow, fast = (rope.get(key) for key in _TURN_KEYS[kind])
        flags |= {"rope_original_length": original, "rope_slow_turns": slow or 1.0, "rope_fast_turns": fast}
    if kind == "longrope":
        flags |= {name: tuple(map(float, rope.get(key) or ())) for name, key in _FACTOR_KEYS.items()}
        flags |= {"rope_original_length": original, "rope_attention_factor": rope.get("attention_factor")}
    if kind == "yarn":
        flags |= {
            "rope_attention_factor": rope.get("attention_factor"),
            "rope_truncate": bool(rope.get("truncate", True)),
        }
        if rope.get("attention_factor") is None and rope.get("mscale") and rope.get("mscale_all_dim"):
            top, bottom = (1 + 0.1 * rope[key] * math.log(factor) for key in ("mscale", "mscale_all_dim"))
            flags["rope_attention_factor"] = top / bottom
    return flags


def read_rope_by_layer_type(config: Mapping[str, Any], window_theta: float) -> dict[str, Any]:
    """Returns the rotary options where layers with a window have their own base, by default `window_theta`."""
    by_type = config.get("rope_parameters") or {}
    require(set(by_type) <= {FULL, SLIDING}, f"rope_parameters must have settings for {FULL} and {SLIDING}.")
    full = {**(by_type.get(FULL) or {}), **(config.get("rope_scaling") or {})}
    shared = {**config, "rope_scaling": None, "original_max_position_embeddings": None}  # as transformers ignores it
    in_window = read_rope(shared | {"rope_parameters": by_type.get(SLIDING), "rope_theta": window_theta})
    require("rope_scaling" not in in_window, f"Rotary scaling is not supported for {SLIDING}, only for {FULL}.")
    flags = read_rope(shared | {"rope_parameters": full})
    require(
        flags.get("rope_truncate", True),
        "The rotary truncate is false, which transformers 4 applies to this family and 5 does not. Remove it.",
    )
    return flags | {"window_rope_theta": in_window["rope_theta"]}


def write_rope_by_layer_type(config: DecoderConfig) -> dict[str, Any]:
    """Returns rope_parameters for each kind of layer, and for transformers 4 the keys of `write_rope`."""
    stored = write_rope(config)
    full = {"rope_type": "default", "rope_theta": config.rope_theta, **(stored["rope_scaling"] or {})}
    in_window = {"rope_type": "default", "rope_theta": config.window_rope_theta or config.rope_theta}
    return stored | {"rope_parameters": {FULL: full, SLIDING: in_window}}


def write_rope(config: DecoderConfig) -> dict[str, Any]:
    """Returns the rotary keys of a config.json. transformers 4 reads them, and 5 converts them."""
    stored: dict[str, Any] = {"rope_theta": config.rope_theta, "rope_scaling": None}
    if (kind := config.rope_scaling) == "none":
        return stored
    scaling: dict[str, Any] = {"rope_type": kind, "factor": config.rope_scaling_factor}
    if kind != "linear":
        scaling["original_max_position_embeddings"] = config.rope_original_length
    if kind in _TURN_KEYS:
        slow, fast = _TURN_KEYS[kind]
        scaling |= {slow: config.rope_slow_turns, fast: config.fast_turns}
    if kind == "longrope":
        scaling |= {key: list(getattr(config, name)) for name, key in _FACTOR_KEYS.items()}
        # transformers 4 reads the original length only here, and derives the factor from it.
        stored["original_max_position_embeddings"] = original = config.rope_original_length or 1
        if config.rope_scaling_factor != config.max_position_embeddings / original:
            scaling["attention_factor"] = attention_factor(config)
    if kind in ("yarn", "longrope") and config.rope_attention_factor:
        scaling["attention_factor"] = config.rope_attention_factor
    if kind == "yarn" and not config.rope_truncate:
        scaling["truncate"] = False
    return stored | {"rope_scaling": scaling}


def unread_rope_keys(stored: Mapping[str, Any]) -> list[str]:
    rope = rotary_settings(stored)
    settings = [rope[kind] or {} for kind in (FULL, SLIDING) if kind in rope] or [rope]
    return [
        f"the rotary {key}" for each in settings for key, value in each.items() if value and key not in _ROTARY_KEYS
    ]
