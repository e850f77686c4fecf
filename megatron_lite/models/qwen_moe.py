"""Qwen2-MoE, which has a gated shared expert, and Qwen3-MoE, which has none. Both may have dense layers."""

from collections.abc import Mapping
from typing import Any, ClassVar

from megatron_lite.config.decoder import DecoderConfig
from megatron_lite.models.config_json.experts import EXPERT_KEYS, read_experts, write_experts
from megatron_lite.models.config_json.windows import layer_types, read_windows
from megatron_lite.models.llama import Llama, attention_biases, decoder_shape
from megatron_lite.utils.errors import require

_KEYS = (
    *EXPERT_KEYS,
    *("moe_intermediate_size", "norm_topk_prob", "decoder_sparse_step", "mlp_only_layers"),
    *("use_sliding_window", "sliding_window", "max_window_layers"),
)
_DEFAULTS = {
    **{"max_position_embeddings": 32768, "sliding_window": 4096},
    **{"decoder_sparse_step": 1, "router_aux_loss_coef": 0.001},
}
_QWEN = {"vocab_size": 151936, "rope_theta": 1e6, "norm_epsilon": 1e-6}
_QWEN_1_5 = _QWEN | {
    **{"max_position_embeddings": 8192, "qkv_bias": True, "moe_router_pre_softmax": True},
    **{"num_experts": 60, "moe_router_topk": 4, "moe_ffn_hidden_size": 1408},
    **{"moe_shared_expert_intermediate_size": 5632, "moe_shared_expert_gate": True},
}
_QWEN_3 = _QWEN | {
    **{"max_position_embeddings": 40960, "head_size": 128, "qk_norm": True},
    **{"num_experts": 128, "moe_router_topk": 8},
}


class Qwen2Moe(Llama):
    """Qwen2 with routed experts and a gated shared expert."""

    name = "qwen2_moe"
    title = "Qwen1.5-MoE, Qwen2-MoE"
    presets: ClassVar = {"qwen1.5-moe-a2.7b": decoder_shape(24, 2048, 5632, 16, 16) | _QWEN_1_5}
    transformers_class = "Qwen2MoeForCausalLM"
    defaults: ClassVar = _DEFAULTS | {
        **{"num_key_value_heads": 16, "max_window_layers": 28, "qkv_bias": True, "num_experts_per_tok": 4},
        **{"moe_intermediate_size": 1408, "shared_expert_intermediate_size": 5632},
    }
    own_keys = (*_KEYS, "layer_types", "qkv_bias", "shared_expert_intermediate_size")

    def read_own_keys(self, stored: Mapping[str, Any]) -> dict[str, Any]:
        window, layers = _window(stored), range(stored["num_hidden_layers"])
        options = read_windows(stored, window)
        if window and not stored.get("layer_types"):  # unlike in Qwen2, the even layers below that number have it
            full = tuple(index for index in layers if index % 2 or index >= stored["max_window_layers"])
            options["full_attention_layers"] = full
        options |= read_shared_expert(stored)
        return options | read_qwen_experts(stored, default_count=60) | {"qkv_bias": bool(stored["qkv_bias"])}

    def write_own_keys(self, config: DecoderConfig) -> dict[str, Any]:
        return _write_common_keys(config) | {
            "layer_types": layer_types(config),
            "qkv_bias": config.qkv_bias,
            "shared_expert_intermediate_size": config.moe_shared_expert_intermediate_size,
        }

    def lacking_in_transformers_4(self, config: DecoderConfig) -> str | None:
        if config.attention_width != config.hidden_size:
            return "give a Qwen2-MoE a head_dim of its own"
        return "give a Qwen2-MoE a window in only some layers" if config.full_attention_layers else None


class Qwen3Moe(Llama):
    """Qwen3 with routed experts."""

    name = "qwen3_moe"
    title = "Qwen3-MoE"
    presets: ClassVar = {
        "qwen3-30b-a3b": decoder_shape(48, 2048, 6144, 32, 4) | _QWEN_3 | {"moe_ffn_hidden_size": 768},
        "qwen3-235b-a22b": decoder_shape(94, 4096, 12288, 64, 4) | _QWEN_3 | {"moe_ffn_hidden_size": 1536},
    }
    transformers_class = "Qwen3MoeForCausalLM"
    defaults: ClassVar = _DEFAULTS | {"num_key_value_heads": 4, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
    own_keys = (*_KEYS, "attention_bias")

    def read_own_keys(self, stored: Mapping[str, Any]) -> dict[str, Any]:
        attention = attention_biases(stored) | {"sliding_window": _window(stored), "qk_norm": True}
        return read_qwen_experts(stored, default_count=128) | attention

    def write_own_keys(self, config: DecoderConfig) -> dict[str, Any]:
        return _write_common_keys(config) | {"attention_bias": config.qkv_bias}


def _window(stored: Mapping[str, Any]) -> int | None:
    return stored["sliding_window"] if stored.get("use_sliding_window") else None


def read_qwen_experts(stored: Mapping[str, Any], default_count: int) -> dict[str, Any]:
    dense, step = stored.get("mlp_only_layers") or [], stored["decoder_sparse_step"]
    require(type(step) is int and step > 0, f"decoder_sparse_step is {step!r}, but must be a whole number above 0.")
    require(isinstance(dense, list), f"mlp_only_layers is {dense!r}, but must be a list.")
    has_experts = [index not in dense and (index + 1) % step == 0 for index in range(stored["num_hidden_layers"])]
    return read_experts(stored, default_count, has_experts) | {
        "moe_ffn_hidden_size": stored["moe_intermediate_size"],
        "moe_router_pre_softmax": not stored.get("norm_topk_prob"),
    }


def read_shared_expert(stored: Mapping[str, Any]) -> dict[str, Any]:
    shared = stored["shared_expert_intermediate_size"]
    require(shared, f"shared_expert_intermediate_size is {shared}, but this family needs a shared expert.")
    return {"moe_shared_expert_intermediate_size": shared, "moe_shared_expert_gate": True}


def write_qwen_experts(config: DecoderConfig) -> dict[str, Any]:
    return write_experts(config, "num_experts") | {
        "moe_intermediate_size": config.expert_width,
        "norm_topk_prob": config.renormalizes,
        "decoder_sparse_step": 1,
        "mlp_only_layers": [index for index in range(config.num_layers) if index not in config.expert_layers],
    }


def _write_common_keys(config: DecoderConfig) -> dict[str, Any]:
    return write_qwen_experts(config) | {
        "use_sliding_window": config.sliding_window is not None,
        "sliding_window": config.sliding_window,
    }
