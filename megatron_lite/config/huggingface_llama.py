"""Reading and writing the config.json of a Llama or its kin, for transformers 4 and 5 alike."""

import math
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from megatron_lite.config.huggingface_keys import require_switches
from megatron_lite.config.llama import LlamaConfig
from megatron_lite.errors import UserError, require

# What transformers assumes for each family where config.json is silent.
MODEL_TYPES: dict[str, dict[str, Any]] = {
    "llama": {"max_position_embeddings": 2048},
    "mistral": {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096},
    "ministral": {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096},
    "qwen2": {"max_position_embeddings": 32768, "sliding_window": 4096, "max_window_layers": 28},
    "qwen3": {"max_position_embeddings": 32768, "sliding_window": 4096, "max_window_layers": 28, "head_dim": 128},
}
# Our option, and its key in config.json.
_KEYS = {
    "num_layers": "num_hidden_layers",
    "hidden_size": "hidden_size",
    "ffn_hidden_size": "intermediate_size",
    "num_attention_heads": "num_attention_heads",
    "num_key_value_heads": "num_key_value_heads",
    "head_size": "head_dim",
    "vocab_size": "vocab_size",
    "max_position_embeddings": "max_position_embeddings",
    "tie_embeddings": "tie_word_embeddings",
    "norm_epsilon": "rms_norm_eps",
    "attention_dropout": "attention_dropout",
    "init_method_std": "initializer_range",
}
_TURN_KEYS = {"llama3": ("low_freq_factor", "high_freq_factor"), "yarn": ("beta_slow", "beta_fast")}
# The other keys that are read: for every family, inside the rotary settings, and for each family.
_SHARED_KEYS = (
    *("hidden_act", "rope_theta", "rope_scaling", "rope_parameters", "rope_interleaved", "partial_rotary_factor"),
    "original_max_position_embeddings",
)
_ROTARY_KEYS = (
    *("rope_type", "type", "rope_theta", "factor", "original_max_position_embeddings", "partial_rotary_factor"),
    *("attention_factor", "mscale", "mscale_all_dim", "truncate", *_TURN_KEYS["llama3"], *_TURN_KEYS["yarn"]),
)
_QWEN_KEYS = ("use_sliding_window", "sliding_window", "max_window_layers", "layer_types")
_OWN_KEYS = {
    "llama": ("attention_bias", "mlp_bias"),
    "mistral": ("sliding_window", "layer_types"),  # with layer_types, transformers takes it for a Ministral
    "ministral": ("sliding_window", "layer_types"),
    "qwen2": _QWEN_KEYS,
    "qwen3": (*_QWEN_KEYS, "attention_bias"),
}
_SLIDING, _FULL = "sliding_attention", "full_attention"


def unread_keys(stored: Mapping[str, Any]) -> list[str]:
    """The keys with a value that neither `from_huggingface` nor transformers' class for this model reads."""
    read = (*_KEYS.values(), *_SHARED_KEYS, *_OWN_KEYS[stored["model_type"]])
    inner = [f"the rotary {key}" for key, value in _rotary(stored).items() if value and key not in _ROTARY_KEYS]
    return [key for key, value in stored.items() if value not in (None, False) and key not in read] + inner


def from_huggingface(stored: Mapping[str, Any]) -> LlamaConfig:
    family = stored["model_type"]
    config = {"rms_norm_eps": 1e-6} | MODEL_TYPES[family] | dict(stored)
    _refuse_unsupported(config)
    flags = {name: config[key] for name, key in _KEYS.items() if config.get(key) is not None}
    attention_bias = family in ("llama", "qwen3") and bool(config.get("attention_bias"))
    flags |= {
        "qkv_bias": attention_bias or family == "qwen2",
        "attention_output_bias": attention_bias,
        "mlp_bias": family == "llama" and bool(config.get("mlp_bias")),
        "qk_norm": family == "qwen3",
    }
    return LlamaConfig.from_flags(flags | _read_window(config) | _read_rotary(config))


def to_huggingface(config: LlamaConfig, preferred_family: str | None = None) -> dict[str, Any]:
    """Under the first family whose config.json reads back as this same model."""
    stored = {key: getattr(config, name) for name, key in _KEYS.items()} | _write_rotary(config)
    windows = [config.window(layer) for layer in range(config.num_layers)]
    layer_types = [_SLIDING if window else _FULL for window in windows]
    qwen_window = {
        "use_sliding_window": config.sliding_window is not None,
        "sliding_window": config.sliding_window,
        "layer_types": layer_types,
        "max_window_layers": len(config.full_attention_layers),
    }
    own_keys: dict[str, dict[str, Any]] = {
        "llama": {"attention_bias": config.qkv_bias, "mlp_bias": config.mlp_bias},
        "mistral": {"sliding_window": config.sliding_window},
        "ministral": {"sliding_window": config.sliding_window, "layer_types": layer_types},
        "qwen2": qwen_window,
        "qwen3": qwen_window | {"attention_bias": config.qkv_bias},
    }
    for family in sorted(own_keys, key=lambda family: family != preferred_family):
        names = {"model_type": family, "architectures": [f"{family.capitalize()}ForCausalLM"], "hidden_act": "silu"}
        candidate = names | stored | own_keys[family]
        if _structure(from_huggingface(candidate)) == _structure(config):
            return candidate
    used = [name for name, value in _structure(config).items() if value and name != "windows"]
    raise UserError(
        f"No Hugging Face architecture combines {', '.join(used + ['sliding_window'] * any(windows))} in this way, so "
        f"this model cannot be exported. The known ones are: {', '.join(own_keys)}."
    )


def _structure(config: LlamaConfig) -> dict[str, Any]:
    """What sets the families apart."""
    switches = {name: value for name, value in asdict(config).items() if name.endswith(("_bias", "qk_norm"))}
    return switches | {"windows": [config.window(layer) for layer in range(config.num_layers)]}


def _write_rotary(config: LlamaConfig) -> dict[str, Any]:
    """transformers 4 reads the first two keys, and 5 converts them."""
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


def _refuse_unsupported(config: Mapping[str, Any]) -> None:
    for key in ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "vocab_size"):
        require(isinstance(config.get(key), int), f"{key} is {config.get(key)!r}, but must be a whole number.")
    require_switches(config, ("tie_word_embeddings", "attention_bias", "mlp_bias", "use_sliding_window"))
    require(not config.get("is_encoder_decoder"), "is_encoder_decoder is true, but the model has no encoder.")
    activation = config.get("hidden_act", "silu")
    require(activation in ("silu", "swish"), f"hidden_act {activation!r} is not supported, only 'silu'.")
    require(not config.get("rope_interleaved"), "rope_interleaved is not supported.")
    for name in config.get("architectures") or ():
        require(name.endswith("ForCausalLM"), f"The architecture {name} is not supported, only causal language models.")


def _read_window(config: Mapping[str, Any]) -> dict[str, Any]:
    if config["model_type"] == "llama":
        return {}
    is_qwen, layers = config["model_type"].startswith("qwen"), range(config["num_hidden_layers"])
    window = config["sliding_window"] if config.get("use_sliding_window") or not is_qwen else None
    if kinds := config.get("layer_types"):
        require(
            isinstance(kinds, list) and len(kinds) == len(layers),
            f"layer_types must list one kind for each of the {len(layers)} layers.",
        )
        others = sorted(set(kinds) - {_SLIDING, _FULL})
        require(not others, f"layer_types has {', '.join(others)}. Only {_FULL} and {_SLIDING} are supported.")
        require(window or _SLIDING not in kinds, f"layer_types has {_SLIDING}, but no sliding_window is in use.")
        full = tuple(layer for layer in layers if kinds[layer] == _FULL)
    else:
        full = tuple(layers[: config["max_window_layers"]]) if is_qwen else ()
    return {"sliding_window": window, "full_attention_layers": full} if window else {}


def _rotary(config: Mapping[str, Any]) -> Mapping[str, Any]:
    return config.get("rope_scaling") or config.get("rope_parameters") or {}


def _read_rotary(config: Mapping[str, Any]) -> dict[str, Any]:
    rope = _rotary(config)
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
