"""Qwen2 and Qwen3."""

from collections.abc import Mapping
from typing import Any, ClassVar

from megatron_lite.config.decoder import DecoderConfig
from megatron_lite.models.config_json.windows import layer_types, read_windows
from megatron_lite.models.llama import Llama, attention_biases, decoder_shape

_QWEN_2_5 = {
    "vocab_size": 151936,
    "max_position_embeddings": 32768,
    "rope_theta": 1000000.0,
    "norm_epsilon": 1e-6,
    "qkv_bias": True,
    "tie_embeddings": True,
}
_QWEN_3 = {
    **{"vocab_size": 151936, "max_position_embeddings": 40960, "rope_theta": 1e6, "norm_epsilon": 1e-6},
    "qk_norm": True,
}


class Qwen2(Llama):
    """Biases on queries, keys and values."""

    name = "qwen2"
    title = "Qwen2, Qwen2.5"
    presets: ClassVar = {"qwen2.5-1.5b": decoder_shape(28, 1536, 8960, 12, 2) | _QWEN_2_5}
    transformers_class = "Qwen2ForCausalLM"
    defaults: ClassVar = {"max_position_embeddings": 32768, "sliding_window": 4096, "max_window_layers": 28}
    own_keys: ClassVar[tuple[str, ...]] = ("use_sliding_window", "sliding_window", "max_window_layers", "layer_types")

    def read_own_keys(self, stored: Mapping[str, Any]) -> dict[str, Any]:
        window = stored["sliding_window"] if stored.get("use_sliding_window") else None
        return read_windows(stored, window, stored["max_window_layers"]) | {"qkv_bias": True}

    def write_own_keys(self, config: DecoderConfig) -> dict[str, Any]:
        return {
            "use_sliding_window": config.sliding_window is not None,
            "sliding_window": config.sliding_window,
            "layer_types": layer_types(config),
            "max_window_layers": len(config.full_attention_layers),
        }


class Qwen3(Qwen2):
    """Each head's queries and keys are normalised."""

    name = "qwen3"
    title = "Qwen3"
    presets: ClassVar = {"qwen3-8b": decoder_shape(36, 4096, 12288, 32, 8) | _QWEN_3}
    transformers_class = "Qwen3ForCausalLM"
    defaults: ClassVar = Qwen2.defaults | {"head_dim": 128}
    own_keys = (*Qwen2.own_keys, "attention_bias")

    def read_own_keys(self, stored: Mapping[str, Any]) -> dict[str, Any]:
        return super().read_own_keys(stored) | attention_biases(stored) | {"qk_norm": True}

    def write_own_keys(self, config: DecoderConfig) -> dict[str, Any]:
        return super().write_own_keys(config) | {"attention_bias": config.qkv_bias}
