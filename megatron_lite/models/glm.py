"""GLM-4-MoE: ordinary attention with DeepSeek-V3's experts."""

from collections.abc import Mapping
from typing import Any, ClassVar

from megatron_lite.config.decoder import DecoderConfig
from megatron_lite.models.config_json.deepseek_experts import (
    DEEPSEEK_EXPERT_KEYS,
    SIGMOID_ROUTER,
    after_dense_layers,
    deepseek_tensor_map,
    read_sigmoid_experts,
    write_deepseek_experts,
)
from megatron_lite.models.llama import Llama, decoder_shape
from megatron_lite.models.tensor_map import TensorMap
from megatron_lite.utils.errors import require

_GLM_4_5 = SIGMOID_ROUTER | {
    **{"vocab_size": 151552, "head_size": 128, "qkv_bias": True},
    **{"max_position_embeddings": 131072, "rope_theta": 1e6, "rotary_percent": 0.5},
    **{"moe_router_topk": 8, "moe_router_load_balancing_type": "seq_aux_loss", "moe_aux_loss_coeff": 0.0001},
}


class Glm4Moe(Llama):
    """Rotates half of each head, may have biases and norms for its queries and keys, and has DeepSeek-V3's experts."""

    name = "glm4_moe"
    title = "GLM-4.5 and 4.6"
    presets: ClassVar = {
        "glm-4.5-air": {
            **{**_GLM_4_5, **decoder_shape(46, 4096, 10944, 96, 8), **after_dense_layers(1, 46)},
            **{"num_experts": 128, "moe_ffn_hidden_size": 1408, "moe_shared_expert_intermediate_size": 1408},
        },
        "glm-4.5": {
            **{**_GLM_4_5, **decoder_shape(92, 5120, 12288, 96, 8), **after_dense_layers(3, 92), "qk_norm": True},
            **{"num_experts": 160, "moe_ffn_hidden_size": 1536, "moe_shared_expert_intermediate_size": 1536},
            "moe_router_topk_scaling_factor": 2.5,
        },
    }
    transformers_class = "Glm4MoeForCausalLM"
    has_partial_rope = True
    defaults: ClassVar = {
        **{"max_position_embeddings": 131072, "num_key_value_heads": 8, "rms_norm_eps": 1e-5, "use_qk_norm": False},
        **{"partial_rotary_factor": 0.5, "moe_intermediate_size": 1408, "n_shared_experts": 1},
        **{"first_k_dense_replace": 1, "num_experts_per_tok": 8, "n_group": 1, "topk_group": 1},
        **{"routed_scaling_factor": 1.0, "norm_topk_prob": True, "seq_aux": True},
    }
    own_keys = (*DEEPSEEK_EXPERT_KEYS, "attention_bias", "use_qk_norm")

    def read_own_keys(self, stored: Mapping[str, Any]) -> dict[str, Any]:
        attention = {"qkv_bias": bool(stored.get("attention_bias")), "qk_norm": bool(stored["use_qk_norm"])}
        experts = read_sigmoid_experts(stored, default_count=128)
        require(experts, "first_k_dense_replace leaves no layer with experts, but a GLM-4-MoE needs them.")
        return experts | attention

    def write_own_keys(self, config: DecoderConfig) -> dict[str, Any]:
        attention = {"attention_bias": config.qkv_bias, "use_qk_norm": config.qk_norm}
        return write_deepseek_experts(config, is_sigmoid=True) | attention

    def tensor_map(self, config: DecoderConfig) -> TensorMap:
        return deepseek_tensor_map(config)
