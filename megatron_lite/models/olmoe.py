"""OLMoE."""

from collections.abc import Mapping
from typing import Any, ClassVar

from megatron_lite.config.decoder import DecoderConfig
from megatron_lite.models.config_json.experts import EXPERT_KEYS, read_experts, write_experts
from megatron_lite.models.llama import Llama, attention_biases, decoder_shape
from megatron_lite.utils.errors import require

_OLMOE = {
    **{"vocab_size": 50304, "max_position_embeddings": 4096, "qk_norm_across_heads": True},
    **{"num_experts": 64, "moe_router_topk": 8, "moe_router_pre_softmax": True},
}


class Olmoe(Llama):
    """Experts in every layer, and QK norms over all heads at once."""

    name = "olmoe"
    title = "OLMoE"
    presets: ClassVar = {"olmoe-1b-7b": decoder_shape(16, 2048, 1024, 16, 16) | _OLMOE}
    transformers_class = "OlmoeForCausalLM"
    defaults: ClassVar = {
        **{"max_position_embeddings": 4096, "rms_norm_eps": 1e-5},
        **{"num_experts_per_tok": 8, "router_aux_loss_coef": 0.01},
    }
    own_keys = (*EXPERT_KEYS, "norm_topk_prob", "attention_bias", "clip_qkv")

    def read_own_keys(self, stored: Mapping[str, Any]) -> dict[str, Any]:
        hidden, heads, head_size = stored["hidden_size"], stored["num_attention_heads"], stored.get("head_dim")
        require(head_size in (None, hidden / heads), f"head_dim is {head_size}, but OLMoE's heads divide {hidden}.")
        experts = read_experts(stored, default_count=64)
        require(experts, "num_experts is 0, but an OLMoE needs experts.")
        return experts | {
            "moe_router_pre_softmax": not stored.get("norm_topk_prob"),
            "qk_norm_across_heads": True,
            "qkv_clip": stored.get("clip_qkv"),
            **attention_biases(stored),
        }

    def write_own_keys(self, config: DecoderConfig) -> dict[str, Any]:
        return write_experts(config, "num_experts") | {
            "intermediate_size": config.expert_width,
            "norm_topk_prob": config.renormalizes,
            "attention_bias": config.qkv_bias,
            "clip_qkv": config.qkv_clip,
        }
