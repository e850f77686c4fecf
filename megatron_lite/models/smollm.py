"""SmolLM3."""

from collections.abc import Mapping
from typing import Any, ClassVar

from megatron_lite.config.decoder import DecoderConfig
from megatron_lite.models.config_json.windows import every_nth, layer_types, read_windows
from megatron_lite.models.llama import Llama, decoder_shape
from megatron_lite.utils.errors import require

_SMOLLM_3 = {
    **{"vocab_size": 128256, "max_position_embeddings": 65536, "rope_theta": 5e6, "norm_epsilon": 1e-6},
    **{"tie_embeddings": True, "no_rope_layers": every_nth(4, 36)},
}


class SmolLM3(Llama):
    """Every fourth layer rotates nothing."""

    name = "smollm3"
    title = "SmolLM3"
    presets: ClassVar = {"smollm3-3b": decoder_shape(36, 2048, 11008, 16, 4) | _SMOLLM_3}
    transformers_class = "SmolLM3ForCausalLM"
    defaults: ClassVar = {
        **{"max_position_embeddings": 32768, "num_key_value_heads": 4, "rope_theta": 2e6},
        **{"tie_word_embeddings": True, "no_rope_layer_interval": 4},
    }
    own_keys = (
        *Llama.own_keys,
        *("no_rope_layers", "no_rope_layer_interval"),
        *("use_sliding_window", "sliding_window", "layer_types", "max_window_layers"),
    )

    def read_own_keys(self, stored: Mapping[str, Any]) -> dict[str, Any]:
        layers = range(stored["num_hidden_layers"])
        # Despite its name, the key has a 1 for each layer that does rotate.
        if (rotates := stored.get("no_rope_layers")) is None:
            unrotated = every_nth(stored["no_rope_layer_interval"], len(layers))
        else:
            require(len(rotates) >= len(layers), f"no_rope_layers must have a 0 or 1 for each of {len(layers)} layers.")
            unrotated = tuple(index for index in layers if not rotates[index])
        windows = read_windows(stored, stored.get("sliding_window") if stored.get("use_sliding_window") else None)
        if windows and not stored.get("layer_types"):
            windows["full_attention_layers"] = tuple(index for index in layers if index not in unrotated)
        return super().read_own_keys(stored) | windows | {"no_rope_layers": unrotated}

    def write_own_keys(self, config: DecoderConfig) -> dict[str, Any]:
        is_rotary = config.position_embedding_type == "rope"
        return super().write_own_keys(config) | {
            "no_rope_layers": [
                int(is_rotary and index not in config.no_rope_layers) for index in range(config.num_layers)
            ],
            "use_sliding_window": config.sliding_window is not None,
            "sliding_window": config.sliding_window,
            "layer_types": layer_types(config),
        }
