"""Llama in Hugging Face's files. Its relatives subclass it, and say where their config.json differs."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any, ClassVar

from megatron_lite.config.decoder import DecoderConfig
from megatron_lite.models.config_json.keys import keys_with_values, require_switches, whole_number
from megatron_lite.models.config_json.rope import ROPE_KEYS, read_rope, unread_rope_keys, write_rope
from megatron_lite.models.decoder import Decoder
from megatron_lite.models.decoder_function import function_of
from megatron_lite.models.family import Family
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
_SIZES = ("num_layers", "hidden_size", "ffn_hidden_size", "num_attention_heads", "vocab_size")
# transformers' names of activations, and ours.
_ACTIVATIONS = {
    **{"silu": "silu", "swish": "silu", "gelu": "gelu", "relu": "relu", "relu2": "relu2"},
    **dict.fromkeys(("gelu_pytorch_tanh", "gelu_new", "gelu_fast"), "gelu_new"),
}


def decoder_shape(layers: int, hidden: int, ffn: int, heads: int, kv_heads: int) -> dict[str, Any]:
    return {
        "num_layers": layers,
        "hidden_size": hidden,
        "ffn_hidden_size": ffn,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
    }


def attention_biases(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Reads attention_bias, which stands for all four projections."""
    return dict.fromkeys(("qkv_bias", "attention_output_bias"), bool(stored.get("attention_bias")))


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
    """RMSNorm before each part, rotary positions, grouped queries and a SwiGLU MLP."""

    name = "llama"
    title = "Llama 1 to 3, SmolLM2"
    model = Decoder
    presets = _PRESETS
    spare_tensors: ClassVar[tuple[str, ...]] = ("rotary_emb.inv_freq",)
    transformers_class = "LlamaForCausalLM"
    keys: ClassVar[Mapping[str, str]] = _KEYS  # options that config.json holds as they are, and their keys
    activation_key = "hidden_act"
    has_partial_rope = False  # whether transformers' class can rotate part of a head
    defaults: ClassVar[dict[str, Any]] = {"max_position_embeddings": 2048}  # transformers' for keys that are missing
    own_keys: ClassVar[tuple[str, ...]] = ("attention_bias", "mlp_bias")  # those that `read_own_keys` reads

    def read_own_keys(self, stored: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the options that this family's config.json gives in a way of its own."""
        return attention_biases(stored) | {"mlp_bias": bool(stored.get("mlp_bias"))}

    def write_own_keys(self, config: DecoderConfig) -> dict[str, Any]:
        return {"attention_bias": config.qkv_bias, "mlp_bias": config.mlp_bias}

    def read_positions(self, stored: Mapping[str, Any]) -> dict[str, Any]:
        return read_rope(stored, self.has_partial_rope)

    def write_positions(self, config: DecoderConfig) -> dict[str, Any]:
        return write_rope(config) | ({"partial_rotary_factor": config.rotary_percent} if self.has_partial_rope else {})

    def read_config(self, stored: Mapping[str, Any]) -> DecoderConfig:
        stored = {"rms_norm_eps": 1e-6, "hidden_act": "silu", **self.defaults, **stored}
        for key in (self.keys[name] for name in _SIZES if name in self.keys):
            whole_number(stored, key)
        require_switches(stored, (*_SWITCHES, *(key for key, value in self.defaults.items() if type(value) is bool)))
        require(not stored.get("is_encoder_decoder"), "is_encoder_decoder is true, but the model has no encoder.")
        activation = stored[self.activation_key]
        require(
            activation in _ACTIVATIONS,
            f"{self.activation_key} {activation!r} is not supported. These are: {', '.join(_ACTIVATIONS)}.",
        )
        for name in stored.get("architectures") or ():
            require(
                name.endswith("ForCausalLM") or name == self.transformers_class,
                f"The architecture {name} is not supported, only causal models.",
            )
        values = {name: stored[key] for name, key in self.keys.items() if stored.get(key) is not None}
        values["activation_func"] = _ACTIVATIONS[activation]
        return DecoderConfig.from_values(values | self.read_positions(stored) | self.read_own_keys(stored))

    def unread_keys(self, stored: Mapping[str, Any]) -> list[str]:
        read = (*self.keys.values(), self.activation_key, *ROPE_KEYS, *self.own_keys)
        unread = keys_with_values(stored, read)
        window = stored.get("sliding_window") if "sliding_window" in unread else None
        require(
            not isinstance(window, int) or window >= (stored.get("max_position_embeddings") or 0),
            f"sliding_window is {window}, which transformers applies to a {self.name} in generation but not in "
            "training. Remove it, or make the model_type mistral.",
        )
        return unread + unread_rope_keys(stored)

    def write_config(self, config: DecoderConfig) -> dict[str, Any] | None:
        if self.name == Llama.name and config.hidden_size % config.num_attention_heads:
            return None  # transformers 5 refuses such a Llama, but reads it as a Mistral or a Qwen
        stored = {key: getattr(config, name) for name, key in self.keys.items()} | self.write_positions(config)
        names = (self.defaults.get(self.activation_key, "silu"), *_ACTIVATIONS)
        activation = next((name for name in names if _ACTIVATIONS[name] == config.activation_func), "silu")
        stored |= {"model_type": self.name, "architectures": [self.transformers_class], self.activation_key: activation}
        stored |= self.write_own_keys(config)
        with suppress(UserError):
            if function_of(self.read_config(stored)) == function_of(config):
                return stored
        return None
