"""Gemma 2 and the text model of Gemma 3."""

from collections.abc import Mapping
from typing import Any, ClassVar

from megatron_lite.config.decoder import DecoderConfig
from megatron_lite.models.config_json.rope import read_rope_by_layer_type, write_rope
from megatron_lite.models.config_json.windows import every_nth, layer_types, read_periodic_windows
from megatron_lite.models.llama import Llama, attention_biases, decoder_shape
from megatron_lite.utils.errors import require

_LAYERS = {"norm_placement": "sandwich", "norm_zero_centered": True}


def _preset(
    layers: int, hidden: int, ffn: int, heads: int, kv_heads: int, head_size: int, period: int
) -> dict[str, Any]:
    return decoder_shape(layers, hidden, ffn, heads, kv_heads) | {
        **_LAYERS,
        **{"head_size": head_size, "activation_func": "gelu_new", "norm_epsilon": 1e-6, "tie_embeddings": True},
        **{"embedding_multiplier": hidden**0.5, "full_attention_layers": every_nth(period, layers)},
    }


_GEMMA_2 = {
    **{"vocab_size": 256000, "max_position_embeddings": 8192, "sliding_window": 4096},
    **{"attention_softcap": 50.0, "logit_softcap": 30.0},
}
_GEMMA_3 = {"qk_norm": True, "rope_theta": 1e6, "window_rope_theta": 1e4}
_SMALL_GEMMA_3 = _GEMMA_3 | {"vocab_size": 262144, "max_position_embeddings": 32768, "sliding_window": 512}
_LARGE_GEMMA_3 = _GEMMA_3 | {
    **{"vocab_size": 262208, "max_position_embeddings": 131072, "sliding_window": 1024},
    **{"rope_scaling": "linear", "rope_scaling_factor": 8.0},
}


class Gemma2(Llama):
    """Norms of 1 + w before and after each part, a GELU gate, soft caps, and a window on every other layer."""

    name = "gemma2"
    title = "Gemma 2"
    presets: ClassVar = {
        "gemma2-2b": _preset(26, 2304, 9216, 8, 4, 256, period=2) | _GEMMA_2,
        "gemma2-9b": _preset(42, 3584, 14336, 16, 8, 256, period=2) | _GEMMA_2,
        "gemma2-27b": _preset(46, 4608, 36864, 32, 16, 128, period=2) | _GEMMA_2 | {"softmax_scale": 144**-0.5},
    }
    transformers_class = "Gemma2ForCausalLM"
    activation_key = "hidden_activation"
    keys: ClassVar = {
        **Llama.keys,
        "logit_softcap": "final_logit_softcapping",
        "attention_softcap": "attn_logit_softcapping",
    }
    defaults: ClassVar = {
        **{"vocab_size": 256000, "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256},
        **{"max_position_embeddings": 8192, "sliding_window": 4096, "query_pre_attn_scalar": 256},
        **{"hidden_activation": "gelu_pytorch_tanh", "tie_word_embeddings": True},
        **{"final_logit_softcapping": 30.0, "attn_logit_softcapping": 50.0},
    }
    # Published files have the last three too, which transformers does not read.
    own_keys: ClassVar[tuple[str, ...]] = (
        *("attention_bias", "query_pre_attn_scalar", "sliding_window", "layer_types", "use_bidirectional_attention"),
        *("hidden_act", "cache_implementation", "sliding_window_size"),
    )

    def read_own_keys(self, stored: Mapping[str, Any]) -> dict[str, Any]:
        require(not stored.get("use_bidirectional_attention"), "use_bidirectional_attention is not supported.")
        require(stored["hidden_size"] % stored["num_attention_heads"] == 0, "A Gemma's heads must divide hidden_size.")
        scales = {
            "embedding_multiplier": stored["hidden_size"] ** 0.5,
            "softmax_scale": stored["query_pre_attn_scalar"] ** -0.5,
        }
        return _LAYERS | scales | attention_biases(stored) | read_periodic_windows(stored, self.window_period(stored))

    def window_period(self, stored: Mapping[str, Any]) -> int:
        return 2

    def write_own_keys(self, config: DecoderConfig) -> dict[str, Any]:
        return {
            "attention_bias": config.qkv_bias,
            "query_pre_attn_scalar": round(config.softmax_scale**-2) if config.softmax_scale else config.head_size,
            "sliding_window": config.sliding_window or config.max_position_embeddings,  # transformers needs one
            "layer_types": layer_types(config),
        }


class Gemma3(Gemma2):
    """Gemma 2 with QK norms and no caps. Five of six layers have a window, and their own RoPE."""

    name = "gemma3_text"
    other_types = ("gemma3",)
    title = "Gemma 3"
    presets: ClassVar = {
        "gemma3-1b": _preset(26, 1152, 6912, 4, 1, 256, period=6) | _SMALL_GEMMA_3,
        "gemma3-4b": _preset(34, 2560, 10240, 8, 4, 256, period=6) | _LARGE_GEMMA_3,
        "gemma3-12b": _preset(48, 3840, 15360, 16, 8, 256, period=6) | _LARGE_GEMMA_3,
        "gemma3-27b": _preset(62, 5376, 21504, 32, 16, 128, period=6) | _LARGE_GEMMA_3 | {"softmax_scale": 168**-0.5},
    }
    transformers_class = "Gemma3ForCausalLM"
    keys: ClassVar = {**Llama.keys, "logit_softcap": "final_logit_softcapping"}
    defaults: ClassVar = Gemma2.defaults | {
        **{"vocab_size": 262208, "max_position_embeddings": 131072, "final_logit_softcapping": None},
        **{"rope_theta": 1e6, "rope_local_base_freq": 1e4, "sliding_window_pattern": 6},
    }
    own_keys = (*Gemma2.own_keys, "sliding_window_pattern", "rope_local_base_freq")

    def read_own_keys(self, stored: Mapping[str, Any]) -> dict[str, Any]:
        return super().read_own_keys(stored) | {"qk_norm": True}

    def window_period(self, stored: Mapping[str, Any]) -> int:
        return stored["sliding_window_pattern"]

    def read_positions(self, stored: Mapping[str, Any]) -> dict[str, Any]:
        return read_rope_by_layer_type(stored, stored["rope_local_base_freq"])

    def write_positions(self, config: DecoderConfig) -> dict[str, Any]:
        return write_rope(config) | {"rope_local_base_freq": config.window_rope_theta or config.rope_theta}
