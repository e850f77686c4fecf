"""Qwen3-Next and the text models of Qwen3.5, in which most layers have Gated DeltaNet in place of attention."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

from megatron_lite.config.decoder import DecoderConfig
from megatron_lite.config.linear_attention import LINEAR_SHAPE_OPTIONS
from megatron_lite.models.config_json.experts import EXPERT_KEYS, read_experts, write_experts
from megatron_lite.models.llama import Llama, attention_biases, decoder_shape
from megatron_lite.models.qwen_moe import read_qwen_experts, read_shared_expert, write_qwen_experts
from megatron_lite.models.tensor_map import Fused, TensorMap
from megatron_lite.utils.errors import require

_LINEAR, _FULL = "linear_attention", "full_attention"
_GATED = {"qk_norm": True, "attention_output_gate": True, "norm_zero_centered": True}
_DEFAULTS = {
    **{"max_position_embeddings": 32768, "head_dim": 256, "num_key_value_heads": 2},
    **{"partial_rotary_factor": 0.25, "full_attention_interval": 4, "attn_output_gate": True},
}
_EXPERT_DEFAULTS = {"moe_intermediate_size": 512, "shared_expert_intermediate_size": 512, "router_aux_loss_coef": 0.001}
_EXPERT_KEYS = (*EXPERT_KEYS, *_EXPERT_DEFAULTS, "mlp_only_layers")
# Text has the same position on all three axes of multimodal RoPE, which is then plain RoPE.
_MULTIMODAL_ROPE = ("the rotary mrope_section", "the rotary mrope_interleaved")


def _preset(layers: int, hidden: int, ffn: int, kv_heads: int, vocabulary: int = 248320) -> dict[str, Any]:
    return {
        **decoder_shape(layers, hidden, ffn, 16, kv_heads),
        **_GATED,
        **{"vocab_size": vocabulary, "max_position_embeddings": 262144, "norm_epsilon": 1e-6},
        **{"head_size": 256, "rope_theta": 1e7, "rotary_percent": 0.25},
        "linear_attention_layers": tuple(index for index in range(layers) if (index + 1) % 4),
    }


def _experts(count: int, top_k: int) -> dict[str, Any]:
    return {
        **{"num_experts": count, "moe_router_topk": top_k, "moe_ffn_hidden_size": 512},
        **{"moe_shared_expert_intermediate_size": 512, "moe_shared_expert_gate": True},
    }


def _fused(prefix: str, name: str, parts: str, groups: int = 1) -> Fused:
    return Fused(f"linear_attn.{name}", tuple(f"linear_attn.{prefix}_{part}" for part in parts), groups)


class Qwen35(Llama):
    """Gated DeltaNet in three layers of four, gated attention with partial RoPE in the rest, and zero-centred norms."""

    name = "qwen3_5_text"
    other_types: ClassVar[tuple[str, ...]] = ("qwen3_5",)
    title = "Qwen3.5"
    presets: ClassVar = {"qwen3.5-9b": _preset(32, 4096, 12288, 4)}
    transformers_class = "Qwen3_5ForCausalLM"
    keys: ClassVar[Mapping[str, str]] = {**Llama.keys, **{name: name for name in LINEAR_SHAPE_OPTIONS}}
    has_partial_rope = True
    defaults: ClassVar = _DEFAULTS | {"num_key_value_heads": 4}
    own_keys: ClassVar[tuple[str, ...]] = (
        *("attention_bias", "attn_output_gate", "layer_types", "full_attention_interval"),
        "mamba_ssm_dtype",  # of the state in inference servers. Ours is always fp32, as transformers' is.
    )

    def read_own_keys(self, stored: Mapping[str, Any]) -> dict[str, Any]:
        require(stored["attn_output_gate"] is not False, "attn_output_gate is false, but transformers always gates.")
        return _GATED | attention_biases(stored) | {"linear_attention_layers": _linear_layers(stored)}

    def write_own_keys(self, config: DecoderConfig) -> dict[str, Any]:
        kinds = [_LINEAR if index in config.linear_attention_layers else _FULL for index in range(config.num_layers)]
        return {"attention_bias": config.qkv_bias, "layer_types": kinds}

    def unread_keys(self, stored: Mapping[str, Any]) -> list[str]:
        return [key for key in super().unread_keys(stored) if key not in _MULTIMODAL_ROPE]

    def tensor_map(self, config: DecoderConfig) -> TensorMap:
        fused = _fused("conv1d", "conv1d", "qkv"), _fused("in_proj", "in_proj_qkv", "qkv")
        return TensorMap(fused, carried=(r"^mtp\.",), in_fp32=(r"\.linear_attn\.(A_log|dt_bias)$",))


class Qwen35Moe(Qwen35):
    """Qwen3.5 with routed experts and a gated shared expert in every layer."""

    name = "qwen3_5_moe_text"
    other_types = ("qwen3_5_moe",)
    title = "Qwen3.5-MoE"
    presets: ClassVar = {"qwen3.5-35b-a3b": _preset(40, 2048, 512, 2) | _experts(256, 8)}
    transformers_class = "Qwen3_5MoeForCausalLM"
    keys: ClassVar = {name: key for name, key in Qwen35.keys.items() if name != "ffn_hidden_size"}
    defaults: ClassVar = _DEFAULTS | _EXPERT_DEFAULTS | {"num_experts_per_tok": 8}
    own_keys = (*Qwen35.own_keys, *_EXPERT_KEYS)

    def read_own_keys(self, stored: Mapping[str, Any]) -> dict[str, Any]:
        experts = read_experts(stored, default_count=256)
        require(
            experts and not stored.get("mlp_only_layers"),
            f"A {self.name} has experts in every layer, so num_experts cannot be 0, and mlp_only_layers must be empty.",
        )
        widths = dict.fromkeys(("ffn_hidden_size", "moe_ffn_hidden_size"), stored["moe_intermediate_size"])
        return super().read_own_keys(stored) | experts | widths | read_shared_expert(stored)

    def write_own_keys(self, config: DecoderConfig) -> dict[str, Any]:
        return {
            **super().write_own_keys(config),
            **write_experts(config, "num_experts"),
            "moe_intermediate_size": config.expert_width,
            "shared_expert_intermediate_size": config.moe_shared_expert_intermediate_size,
        }


class Qwen3Next(Qwen35):
    """The layers of Qwen3.5, with the experts and the optional dense layers of Qwen2-MoE."""

    name = "qwen3_next"
    other_types = ()
    title = "Qwen3-Next"
    presets: ClassVar = {"qwen3-next-80b-a3b": _preset(48, 2048, 5120, 2, 151936) | _experts(512, 10)}
    transformers_class = "Qwen3NextForCausalLM"
    defaults: ClassVar = (
        _DEFAULTS | _EXPERT_DEFAULTS | {"num_experts_per_tok": 10, "norm_topk_prob": True, "decoder_sparse_step": 1}
    )
    own_keys = (*Qwen35.own_keys, *_EXPERT_KEYS, "norm_topk_prob", "decoder_sparse_step")

    def read_own_keys(self, stored: Mapping[str, Any]) -> dict[str, Any]:
        experts = read_qwen_experts(stored, default_count=512)
        shared = read_shared_expert(stored) if "num_experts" in experts else {}
        return super().read_own_keys(stored) | experts | shared

    def write_own_keys(self, config: DecoderConfig) -> dict[str, Any]:
        shared = {"shared_expert_intermediate_size": config.moe_shared_expert_intermediate_size}
        return super().write_own_keys(config) | write_qwen_experts(config) | shared

    def tensor_map(self, config: DecoderConfig) -> TensorMap:
        groups = config.linear_num_key_heads  # each key head's rows lie together with those of its value heads
        projections = (_fused("in_proj", f"in_proj_{parts}", parts, groups) for parts in ("qkvz", "ba"))
        return replace(super().tensor_map(config), fused=(_fused("conv1d", "conv1d", "qkv"), *projections))


def _linear_layers(stored: Mapping[str, Any]) -> tuple[int, ...]:
    count, kinds, interval = stored["num_hidden_layers"], stored.get("layer_types"), stored["full_attention_interval"]
    if kinds is None:
        require(
            type(interval) is int and interval > 0,
            f"full_attention_interval is {interval!r}, but must be a whole number above 0.",
        )
        return tuple(index for index in range(count) if (index + 1) % interval)
    require(
        isinstance(kinds, list) and len(kinds) == count and all(kind in (_LINEAR, _FULL) for kind in kinds),
        f"layer_types must have {_LINEAR} or {_FULL} for each of the {count} layers.",
    )
    return tuple(index for index, kind in enumerate(kinds) if kind == _LINEAR)
