"""Mistral and Ministral."""

from collections.abc import Mapping
from typing import Any, ClassVar

from megatron_lite.config.decoder import DecoderConfig
from megatron_lite.models.config_json.windows import layer_types, read_windows
from megatron_lite.models.llama import Llama, decoder_shape

_MISTRAL = {"vocab_size": 32000, "max_position_embeddings": 32768, "sliding_window": 4096}
_MINISTRAL = {
    **{"vocab_size": 131072, "max_position_embeddings": 32768, "rope_theta": 1e8},
    **{"sliding_window": 32768, "full_attention_layers": tuple(range(0, 36, 4))},
}


class Mistral(Llama):
    """A sliding window in every layer."""

    name = "mistral"
    title = "Mistral"
    presets: ClassVar = {"mistral-7b": decoder_shape(32, 4096, 14336, 32, 8) | _MISTRAL}
    transformers_class = "MistralForCausalLM"
    defaults: ClassVar = {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096}
    own_keys = ("sliding_window", "layer_types")  # with layer_types, transformers takes it for a Ministral

    def read_own_keys(self, stored: Mapping[str, Any]) -> dict[str, Any]:
        return read_windows(stored, stored["sliding_window"])

    def write_own_keys(self, config: DecoderConfig) -> dict[str, Any]:
        return {"sliding_window": config.sliding_window}


class Ministral(Mistral):
    """A sliding window in some layers."""

    name = "ministral"
    title = "Ministral"
    presets: ClassVar = {"ministral-8b": decoder_shape(36, 4096, 12288, 32, 8) | _MINISTRAL}
    transformers_class = "MinistralForCausalLM"

    def write_own_keys(self, config: DecoderConfig) -> dict[str, Any]:
        return super().write_own_keys(config) | {"layer_types": layer_types(config)}
