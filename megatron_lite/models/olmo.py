"""OLMo 2 and OLMo 3."""

from collections.abc import Mapping
from typing import Any, ClassVar

from megatron_lite.config.decoder import DecoderConfig
from megatron_lite.models.config_json.rope import read_rope_by_layer_type, write_rope_by_layer_type
from megatron_lite.models.config_json.windows import every_nth, layer_types, read_periodic_windows
from megatron_lite.models.llama import Llama, attention_biases, decoder_shape

_LAYERS = {"norm_placement": "post", "qk_norm_across_heads": True}
_OLMO_2 = _LAYERS | {"vocab_size": 100352, "max_position_embeddings": 4096, "rope_theta": 5e5, "norm_epsilon": 1e-6}
_OLMO_3 = _OLMO_2 | {
    **{"vocab_size": 100278, "max_position_embeddings": 65536, "sliding_window": 4096, "window_rope_theta": 5e5},
    **{"rope_scaling": "yarn", "rope_scaling_factor": 8.0, "rope_original_length": 8192},
}


class Olmo2(Llama):
    """Norms after each part in place of before it, and QK norms over all heads at once."""

    name = "olmo2"
    title = "OLMo 2"
    presets: ClassVar = {
        "olmo2-7b": decoder_shape(32, 4096, 11008, 32, 32) | _OLMO_2,
        "olmo2-13b": decoder_shape(40, 5120, 13824, 40, 40) | _OLMO_2,
    }
    transformers_class = "Olmo2ForCausalLM"
    defaults: ClassVar = {"max_position_embeddings": 2048, "rms_norm_eps": 1e-5}
    own_keys: ClassVar[tuple[str, ...]] = ("attention_bias",)

    def read_own_keys(self, stored: Mapping[str, Any]) -> dict[str, Any]:
        return _LAYERS | attention_biases(stored)

    def write_own_keys(self, config: DecoderConfig) -> dict[str, Any]:
        return {"attention_bias": config.qkv_bias}

    def lacking_in_transformers_4(self, config: DecoderConfig) -> str | None:
        return "open an OLMo 2 with this rotary scaling" if config.rope_scaling != "none" else None


class Olmo3(Olmo2):
    """OLMo 2 with three layers with a window for each full one, which alone stretches its RoPE."""

    name = "olmo3"
    title = "OLMo 3"
    presets: ClassVar = {
        "olmo3-7b": decoder_shape(32, 4096, 11008, 32, 32) | _OLMO_3 | {"full_attention_layers": every_nth(4, 32)},
        "olmo3-32b": decoder_shape(64, 5120, 27648, 40, 8) | _OLMO_3 | {"full_attention_layers": every_nth(4, 64)},
    }
    transformers_class = "Olmo3ForCausalLM"
    defaults: ClassVar = Olmo2.defaults | {"sliding_window": 4096, "rope_theta": 5e5}
    own_keys = (*Olmo2.own_keys, "sliding_window", "layer_types")

    def read_own_keys(self, stored: Mapping[str, Any]) -> dict[str, Any]:
        return super().read_own_keys(stored) | read_periodic_windows(stored, 4)

    def write_own_keys(self, config: DecoderConfig) -> dict[str, Any]:
        window = config.sliding_window or config.max_position_embeddings  # transformers needs one
        return super().write_own_keys(config) | {"sliding_window": window, "layer_types": layer_types(config)}

    def read_positions(self, stored: Mapping[str, Any]) -> dict[str, Any]:
        # transformers 5 gives a lone rope_theta to the full layers only, and the others its default.
        return read_rope_by_layer_type(stored, self.defaults["rope_theta"])

    def write_positions(self, config: DecoderConfig) -> dict[str, Any]:
        return write_rope_by_layer_type(config)

    def lacking_in_transformers_4(self, config: DecoderConfig) -> str | None:
        has_two_bases = config.window_rope_theta not in (None, config.rope_theta)
        return "give an OLMo 3's layers with a window their own rotary base" if has_two_bases else None
