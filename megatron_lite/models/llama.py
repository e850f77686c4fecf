"""Llama in Hugging Face's files. Its relatives subclass it, and say where their config.json differs."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any, ClassVar

from megatron_lite.config.decoder import DecoderConfig
from megatron_lite.models.decoder import Decoder
from megatron_lite.models.family import Family
from megatron_lite.models.huggingface_keys import require_switches
from megatron_lite.models.huggingface_rope import ROPE_KEYS, read_rope, unread_rope_keys, write_rope
from megatron_lite.utils.errors import UserError, require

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

_SWITCHES = ("tie_word_embeddings", "attention_bias", "mlp_bias", "use_sliding_window", "qkv_bias", "norm_topk_prob")
_ROUTING = (
    *("moe_router_topk", "moe_router_score_function", "renormalizes", "moe_router_topk_scaling_factor"),
    *("moe_router_num_groups", "moe_router_group_topk"),
)


def decoder_shape(layers: int, hidden: int, ffn: int, heads: int, kv_heads: int) -> dict[str, Any]:
    return {
        "num_layers": layers,
        "hidden_size": hidden,
        "ffn_hidden_size": ffn,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
    }


_LLAMA_2 = {"vocab_size": 32000, "max_position_embeddings": 4096}


_LLAMA_3 = {"vocab_size": 128256, "max_position_embeddings": 8192, "rope_theta": 500000.0}


_LLAMA_3_1 = _LLAMA_3 | {
    "max_position_embeddings": 131072,
    "rope_scaling": "llama3",
    "rope_scaling_factor": 8.0,
    "rope_original_length": 8192,
}


_LLAMA_3_2 = _LLAMA_3_1 | {"rope_scaling_factor": 32.0, "tie_embeddings": True}


_SMOLLM_2 = {"vocab_size": 49152, "max_position_embeddings": 8192, "rope_theta": 100000.0, "tie_embeddings": True}


_PRESETS: dict[str, dict[str, Any]] = {
    "tiny": decoder_shape(4, 64, 176, 4, 2) | {"vocab_size": 1024, "max_position_embeddings": 128},
    "llama-56m": decoder_shape(8, 512, 1408, 8, 4) | {"vocab_size": 32000, "max_position_embeddings": 512},
    "smollm2-135m": decoder_shape(30, 576, 1536, 9, 3) | _SMOLLM_2,
    "llama-7b": decoder_shape(32, 4096, 11008, 32, 32) | {"vocab_size": 32000, "norm_epsilon": 1e-6},
    "llama2-7b": decoder_shape(32, 4096, 11008, 32, 32) | _LLAMA_2,
    "llama2-13b": decoder_shape(40, 5120, 13824, 40, 40) | _LLAMA_2,
    "llama2-70b": decoder_shape(80, 8192, 28672, 64, 8) | _LLAMA_2,
    "llama3-8b": decoder_shape(32, 4096, 14336, 32, 8) | _LLAMA_3,
    "llama3-70b": decoder_shape(80, 8192, 28672, 64, 8) | _LLAMA_3,
    "llama3.1-8b": decoder_shape(32, 4096, 14336, 32, 8) | _LLAMA_3_1,
    "llama3.1-70b": decoder_shape(80, 8192, 28672, 64, 8) | _LLAMA_3_1,
    "llama3.1-405b": decoder_shape(126, 16384, 53248, 128, 8) | _LLAMA_3_1,
    "llama3.2-1b": decoder_shape(16, 2048, 8192, 32, 8) | _LLAMA_3_2,
    "llama3.2-3b": decoder_shape(28, 3072, 8192, 24, 8) | _LLAMA_3_2,
}


class Llama(Family):
    name = "llama"
    model = Decoder
    presets = _PRESETS
    spare_tensors = ("rotary_emb.inv_freq",)
    transformers_class = "LlamaForCausalLM"
    defaults: ClassVar[dict[str, Any]] = {"max_position_embeddings": 2048}  # transformers' for keys that are missing
    own_keys: ClassVar[tuple[str, ...]] = ("attention_bias", "mlp_bias")  # those that `read_own_keys` reads

    def read_own_keys(self, stored: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the options that this family's config.json gives in a way of its own."""
        has_bias = bool(stored.get("attention_bias"))
        return {"qkv_bias": has_bias, "attention_output_bias": has_bias, "mlp_bias": bool(stored.get("mlp_bias"))}

    def write_own_keys(self, config: DecoderConfig) -> dict[str, Any]:
        return {"attention_bias": config.qkv_bias, "mlp_bias": config.mlp_bias}

    def read_config(self, stored: Mapping[str, Any]) -> DecoderConfig:
        stored = {"rms_norm_eps": 1e-6, **self.defaults, **stored}
        for key in ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "vocab_size"):
            require(isinstance(stored.get(key), int), f"{key} is {stored.get(key)!r}, but must be a whole number.")
        require_switches(stored, _SWITCHES)
        require(not stored.get("is_encoder_decoder"), "is_encoder_decoder is true, but the model has no encoder.")
        activation = stored.get("hidden_act", "silu")
        require(activation in ("silu", "swish"), f"hidden_act {activation!r} is not supported, only 'silu'.")
        for name in stored.get("architectures") or ():
            require(name.endswith("ForCausalLM"), f"The architecture {name} is not supported, only causal models.")
        values = {name: stored[key] for name, key in _KEYS.items() if stored.get(key) is not None}
        return DecoderConfig.from_values(values | read_rope(stored) | self.read_own_keys(stored))

    def unread_keys(self, stored: Mapping[str, Any]) -> list[str]:
        read = (*_KEYS.values(), "hidden_act", *ROPE_KEYS, *self.own_keys)
        unread = [key for key, value in stored.items() if value not in (None, False) and key not in read]
        window = stored.get("sliding_window") if "sliding_window" in unread else None
        require(
            not isinstance(window, int) or window >= (stored.get("max_position_embeddings") or 0),
            f"sliding_window is {window}, which transformers applies to a {self.name} in generation but not in "
            "training. Remove it, or make the model_type mistral.",
        )
        return unread + unread_rope_keys(stored)

    def write_config(self, config: DecoderConfig) -> dict[str, Any] | None:
        stored = {key: getattr(config, name) for name, key in _KEYS.items()} | write_rope(config)
        stored |= {"model_type": self.name, "architectures": [self.transformers_class], "hidden_act": "silu"}
        stored |= self.write_own_keys(config)
        with suppress(UserError):
            if _structure(self.read_config(stored)) == _structure(config):
                return stored
        return None


def _structure(config: DecoderConfig) -> tuple[object, ...]:
    """Returns what sets the families apart."""
    windows = [config.window(layer) for layer in range(config.num_layers)]
    routing = [getattr(config, name) for name in _ROUTING] if config.num_experts else []
    return config.shapes(), windows, config.qkv_clip, routing
