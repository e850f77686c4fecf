"""Mistral and Ministral: Llama with a sliding window, in all layers or in some."""

from collections.abc import Mapping
from typing import Any, ClassVar

from megatron_lite.config.decoder import DecoderConfig
from megatron_lite.models.huggingface_windows import layer_types, read_windows
from megatron_lite.models.llama import Llama


class Mistral(Llama):
    name = "mistral"
    transformers_class = "MistralForCausalLM"
    defaults: ClassVar = {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096}
    own_keys = ("sliding_window", "layer_types")  # with layer_types, transformers takes it for a Ministral

    def read_own_keys(self, stored: Mapping[str, Any]) -> dict[str, Any]:
        return read_windows(stored, stored["sliding_window"])

    def write_own_keys(self, config: DecoderConfig) -> dict[str, Any]:
        return {"sliding_window": config.sliding_window}


class Ministral(Mistral):
    name = "ministral"
    transformers_class = "MinistralForCausalLM"

    def write_own_keys(self, config: DecoderConfig) -> dict[str, Any]:
        return super().write_own_keys(config) | {"layer_types": layer_types(config)}
