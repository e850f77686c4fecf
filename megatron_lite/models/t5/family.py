"""T5 and mT5 in Hugging Face's files, for transformers 4 and 5 alike."""

from collections.abc import Mapping
from typing import Any, ClassVar

from megatron_lite.config.t5 import T5Config
from megatron_lite.models.config_json.keys import keys_with_values, require_switches, with_aliases
from megatron_lite.models.family import Family
from megatron_lite.models.t5.model import T5
from megatron_lite.models.t5.presets import T5_PRESETS
from megatron_lite.utils.errors import require

# What transformers assumes where config.json is silent.
_T5 = {"vocab_size": 32128, "d_model": 512, "d_kv": 64, "d_ff": 2048, "num_layers": 6, "num_heads": 8}
_MT5 = {"vocab_size": 250112, "d_ff": 1024, "num_layers": 8, "num_heads": 6, "feed_forward_proj": "gated-gelu"}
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
_ALIASES = {
    "hidden_size": "d_model",
    "num_attention_heads": "num_heads",
    "num_hidden_layers": "num_layers",
    "head_dim": "d_kv",
}
_SWITCHES = ("tie_word_embeddings", "scale_decoder_outputs", "is_gated_act")


class T5Family(Family):
    """An encoder and a decoder, with biases by distance in place of rotary positions."""

    name = "t5"
    title = "T5, Flan-T5"
    model = T5
    presets = T5_PRESETS
    embedding_aliases = ("encoder.embed_tokens.weight", "decoder.embed_tokens.weight")
    spare_tensors = ("EncDecAttention.relative_attention_bias.weight",)
    ties_by_default = True
    defaults: ClassVar[dict[str, Any]] = _T5
    can_scale_outputs = True

    def unread_keys(self, stored: Mapping[str, Any]) -> list[str]:
        read = (*_KEYS.values(), *_ALIASES, *_SWITCHES, "feed_forward_proj", "dense_act_fn")
        return keys_with_values(stored, read)

    def read_config(self, stored: Mapping[str, Any]) -> T5Config:
        config = self.defaults | dict(stored)
        config["num_decoder_layers"] = config.get("num_decoder_layers") or config["num_layers"]
        config = with_aliases(config, _ALIASES)
        require_switches(config, _SWITCHES)
        for name in config.get("architectures") or ():
            is_whole = name.endswith(("ForConditionalGeneration", "WithLMHeadModel"))
            require(
                is_whole, f"The architecture {name} is not supported, only an encoder and a decoder with their head."
            )
        projection = config.get("feed_forward_proj", "relu")
        activation = config.get("dense_act_fn") or {"gated-gelu": "gelu_new"}.get(projection, projection.split("-")[-1])
        # transformers 5 calls every T5 tied, so the weights have the last word on that.
        is_tied = config.get("tie_word_embeddings") is not False
        values = {name: config[key] for name, key in _KEYS.items() if config.get(key) is not None}
        if isinstance(values.get("eos_id"), list):
            values["eos_id"] = values["eos_id"][0]
        values |= {
            "gated_mlp": bool(config.get("is_gated_act", projection.startswith("gated-"))),
            "activation": _SYNONYMS.get(activation, activation),
            "tie_embeddings": is_tied,
            "scale_outputs": self.can_scale_outputs and bool(config.get("scale_decoder_outputs", is_tied)),
        }
        return T5Config.from_values(values)

    def write_config(self, config: T5Config) -> dict[str, Any] | None:
        if config.scale_outputs and not self.can_scale_outputs:
            return None
        projection = f"gated-{config.activation}" if config.gated_mlp else config.activation
        return {key: getattr(config, name) for name, key in _KEYS.items()} | {
            "model_type": self.name,
            "architectures": [f"{self.name.upper()}ForConditionalGeneration"],
            "is_encoder_decoder": True,
            "feed_forward_proj": "gated-gelu" if projection == "gated-gelu_new" else projection,
            "dense_act_fn": config.activation,
            # To transformers 4 the first key means both tied and scaled.
            "tie_word_embeddings": config.tie_embeddings and config.scale_outputs,
            "scale_decoder_outputs": config.scale_outputs,
        }

    def lacking_in_transformers_4(self, config: T5Config) -> str | None:
        return "scale the outputs of an untied T5" if config.scale_outputs and not config.tie_embeddings else None


class MT5Family(T5Family):
    """T5 v1.1 with a vocabulary for many languages."""

    name = "mt5"
    title = "mT5"
    defaults: ClassVar = _T5 | _MT5 | {"tie_word_embeddings": False}
    can_scale_outputs = False
