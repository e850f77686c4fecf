"""A small decoder that keeps the kinds of layer that a large one has."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from megatron_lite.config.decoder import DecoderConfig
from megatron_lite.config.experts import layer_freq

_WIDEST = {
    **{"kv_lora_rank": 24, "qk_head_dim": 16, "qk_pos_emb_head_dim": 8, "v_head_dim": 16},
    **{"linear_key_head_dim": 16, "linear_value_head_dim": 16},
}


def scaled_down_config(
    config: DecoderConfig, sizes: Mapping[str, Any], length: int, is_windowed: bool
) -> DecoderConfig:
    """Returns the small model, for samples of `length` tokens. `sizes` are those that every family shrinks."""
    layers = sizes["num_layers"]
    changes: dict[str, Any] = {name: min(getattr(config, name), widest) for name, widest in _WIDEST.items()}
    changes |= sizes
    changes["q_lora_rank"] = config.q_lora_rank and min(config.q_lora_rank, 32)
    window = min(config.sliding_window or 0, 9, max(1, length - 1)) if is_windowed else None
    changes["sliding_window"] = window
    changes["full_attention_layers"] = (0,) if window and config.full_attention_layers else ()
    changes["no_rope_layers"] = (0,) if config.no_rope_layers else ()
    changes["linear_attention_layers"] = tuple(range(0, layers, 2)) if config.linear_attention_layers else ()
    if not config.multi_latent_attention:
        pairs = max(1, int(sizes["head_size"] * config.rotary_percent) // 2)
        changes["rotary_percent"] = 1.0 if config.rotary_percent == 1 else (2 * pairs + 0.5) / sizes["head_size"]
    else:
        pairs = changes["qk_pos_emb_head_dim"] // 2
    changes["rope_short_factors"] = config.rope_short_factors[:pairs]
    changes["rope_long_factors"] = config.rope_long_factors[:pairs]
    if config.num_experts:
        is_mixed = len(config.expert_layers) < config.num_layers
        changes["moe_layer_freq"] = layer_freq([not is_mixed or index > 0 or layers == 1 for index in range(layers)])
        changes["moe_ffn_hidden_size"] = min(config.expert_width, 16)
        shared = config.moe_shared_expert_intermediate_size
        changes["moe_shared_expert_intermediate_size"] = min(shared, sizes["ffn_hidden_size"])
    return replace(config, init_method_std=0.1, **changes)
