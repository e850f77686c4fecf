"""Reading and writing the config.json of a T5 or an mT5, for transformers 4 and 5 alike."""

from collections.abc import Mapping
from typing import Any

from megatron_lite.config.huggingface_keys import require_switches
from megatron_lite.config.t5 import T5Config
from megatron_lite.errors import require

# What transformers assumes where config.json is silent.
_T5 = {"vocab_size": 32128, "d_model": 512, "d_kv": 64, "d_ff": 2048, "num_layers": 6, "num_heads": 8}
_MT5 = {"vocab_size": 250112, "d_ff": 1024, "num_layers": 8, "num_heads": 6, "feed_forward_proj": "gated-gelu"}
MODEL_TYPES: dict[str, dict[str, Any]] = {"t5": _T5, "mt5": _T5 | _MT5 | {"tie_word_embeddings": False}}
# Our option, and its key in config.json.
_KEYS = {
    "num_layers": "num_layers",
    "decoder_num_layers": "num_decoder_layers",
    "hidden_size": "d_model",
    "ffn_hidden_size": "d_ff",
    "num_attention_heads": "num_heads",
    "head_size": "d_kv",
    "vocab_size": "vocab_size",
    "relative_attention_num_buckets": "relative_attention_num_buckets",
    "relative_attention_max_distance": "relative_attention_max_distance",
    "decoder_start_id": "decoder_start_token_id",
    "eos_id": "eos_token_id",
    "norm_epsilon": "layer_norm_epsilon",
    "attention_dropout": "dropout_rate",
    "hidden_dropout": "dropout_rate",
}
_SYNONYMS = {"swish": "silu", "gelu_pytorch_tanh": "gelu_new"}
# Other names of keys. In transformers they win.
_ALIASES = {
    "hidden_size": "d_model",
    "num_attention_heads": "num_heads",
    "num_hidden_layers": "num_layers",
    "head_dim": "d_kv",
}
_SWITCHES = ("tie_word_embeddings", "scale_decoder_outputs", "is_gated_act")


def unread_keys(stored: Mapping[str, Any]) -> list[str]:
    """The keys with a value that neither `from_huggingface` nor transformers' class for this model reads."""
    read = (*_KEYS.values(), *_ALIASES, *_SWITCHES, "feed_forward_proj", "dense_act_fn")
    return [key for key, value in stored.items() if value not in (None, False) and key not in read]


def from_huggingface(stored: Mapping[str, Any]) -> T5Config:
    """transformers 5 calls every T5 tied, so the weights have the last word on that."""
    config = MODEL_TYPES[stored["model_type"]] | dict(stored)
    config["num_decoder_layers"] = config.get("num_decoder_layers") or config["num_layers"]
    config |= {key: config[alias] for alias, key in _ALIASES.items() if config.get(alias) is not None}
    require_switches(config, _SWITCHES)
    for name in config.get("architectures") or ():
        is_whole = name.endswith(("ForConditionalGeneration", "WithLMHeadModel"))
        require(is_whole, f"The architecture {name} is not supported, only an encoder and a decoder with their head.")
    projection = config.get("feed_forward_proj", "relu")
    activation = config.get("dense_act_fn") or {"gated-gelu": "gelu_new"}.get(projection, projection.split("-")[-1])
    is_tied = config.get("tie_word_embeddings") is not False
    flags = {name: config[key] for name, key in _KEYS.items() if config.get(key) is not None}
    if isinstance(flags.get("eos_id"), list):
        flags["eos_id"] = flags["eos_id"][0]
    flags |= {
        "gated_mlp": bool(config.get("is_gated_act", projection.startswith("gated-"))),
        "activation": _SYNONYMS.get(activation, activation),
        "tie_embeddings": is_tied,
        "scale_outputs": config["model_type"] == "t5" and bool(config.get("scale_decoder_outputs", is_tied)),
    }
    return T5Config.from_flags(flags)


def to_huggingface(config: T5Config, preferred_type: str | None = None) -> dict[str, Any]:
    model_type = "mt5" if preferred_type == "mt5" and not config.scale_outputs else "t5"
    projection = f"gated-{config.activation}" if config.gated_mlp else config.activation
    return {key: getattr(config, name) for name, key in _KEYS.items()} | {
        "model_type": model_type,
        "architectures": [f"{model_type.upper()}ForConditionalGeneration"],
        "is_encoder_decoder": True,
        "feed_forward_proj": "gated-gelu" if projection == "gated-gelu_new" else projection,
        "dense_act_fn": config.activation,
        # To transformers 4 the first key means both tied and scaled.
        "tie_word_embeddings": config.tie_embeddings and config.scale_outputs,
        "scale_decoder_outputs": config.scale_outputs,
    }
