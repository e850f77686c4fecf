"""The keys of config.json for latent attention, and the part of YaRN that it puts into the softmax's scale."""

import math
from collections.abc import Mapping
from typing import Any

from megatron_lite.config.decoder import DecoderConfig
from megatron_lite.layers.rope import attention_factor
from megatron_lite.models.config_json.keys import whole_number
from megatron_lite.models.config_json.rope import read_rope, rotary_settings, write_rope
from megatron_lite.utils.errors import require

_SIZE_KEYS = {
    "kv_lora_rank": "kv_lora_rank",
    "qk_head_dim": "qk_nope_head_dim",
    "qk_pos_emb_head_dim": "qk_rope_head_dim",
    "v_head_dim": "v_head_dim",
}
LATENT_KEYS = (*_SIZE_KEYS.values(), "q_lora_rank", "attention_bias", "qk_head_dim", "head_dim", "num_key_value_heads")
LATENT_DEFAULTS = {
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
}


def yarn_softmax_scale(query_size: int, factor: float, mscale_all_dim: float) -> float:
    return query_size**-0.5 * (1 + 0.1 * mscale_all_dim * math.log(factor)) ** 2


def read_latent_attention(stored: Mapping[str, Any]) -> dict[str, Any]:
    sizes = {name: whole_number(stored, key) for name, key in _SIZE_KEYS.items()}
    rotary_size, has_bias = sizes["qk_pos_emb_head_dim"], bool(stored.get("attention_bias"))
    query_size = sizes["qk_head_dim"] + rotary_size
    derived = {"num_key_value_heads": stored["num_attention_heads"], "head_dim": rotary_size, "qk_head_dim": query_size}
    for key, value in derived.items():
        require(stored.get(key) in (None, value), f"{key} is {stored.get(key)!r}, but the other sizes make it {value}.")
    factor, mscale_all_dim = (
        read_rope(stored).get("rope_scaling_factor", 1),
        rotary_settings(stored).get("mscale_all_dim"),
    )
    is_scaled = factor > 1 and mscale_all_dim and query_size
    return sizes | {
        "multi_latent_attention": True,
        "q_lora_rank": None if stored["q_lora_rank"] is None else whole_number(stored, "q_lora_rank"),
        "head_size": query_size,  # unused, but the heads need not divide the hidden size
        "softmax_scale": yarn_softmax_scale(query_size, factor, float(mscale_all_dim or 0)) if is_scaled else None,
        "qkv_bias": has_bias,
        "attention_output_bias": has_bias,
    }


def write_latent_attention(config: DecoderConfig) -> dict[str, Any]:
    """Returns attention's keys and the rotary ones, as only their mscale_all_dim can hold a softmax scale."""
    stored = write_rope(config) | {key: getattr(config, name) for name, key in _SIZE_KEYS.items()}
    if config.rope_scaling == "yarn" and config.rope_scaling_factor > 1 and config.softmax_scale:
        slope = 0.1 * math.log(config.rope_scaling_factor)
        on_all_channels = math.sqrt(config.softmax_scale * config.query_size**0.5)
        on_rotated = on_all_channels * attention_factor(config)
        stored["rope_scaling"] |= {
            "mscale": round((on_rotated - 1) / slope, 10),
            "mscale_all_dim": round((on_all_channels - 1) / slope, 10),
        }
    return stored | {
        "q_lora_rank": config.q_lora_rank,
        "num_key_value_heads": config.num_attention_heads,
        "attention_bias": config.qkv_bias,
    }
