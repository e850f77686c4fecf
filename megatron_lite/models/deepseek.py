"""DeepSeek-V2, and DeepSeek-V3 with Kimi K2: latent attention, and experts after the first dense layers."""

from collections.abc import Mapping
from typing import Any, ClassVar

from megatron_lite.config.decoder import DecoderConfig
from megatron_lite.models.config_json.deepseek_experts import (
    DEEPSEEK_EXPERT_KEYS,
    SIGMOID_ROUTER,
    after_dense_layers,
    deepseek_tensor_map,
    read_sigmoid_experts,
    read_softmax_experts,
    router_groups,
    write_deepseek_experts,
)
from megatron_lite.models.config_json.latent_attention import (
    LATENT_DEFAULTS,
    LATENT_KEYS,
    read_latent_attention,
    write_latent_attention,
    yarn_softmax_scale,
)
from megatron_lite.models.llama import Llama, decoder_shape
from megatron_lite.models.tensor_map import TensorMap
from megatron_lite.utils.errors import require

_KEYS = {name: key for name, key in Llama.keys.items() if key not in LATENT_KEYS}
_DEEPSEEK = {
    **{"multi_latent_attention": True, "q_lora_rank": 1536, "kv_lora_rank": 512, "head_size": 192},
    **{"max_position_embeddings": 163840, "rotary_interleaved": True, "norm_epsilon": 1e-6},
    **{"rope_scaling": "yarn", "rope_scaling_factor": 40.0, "rope_original_length": 4096, "rope_attention_factor": 1.0},
    **{"moe_router_load_balancing_type": "seq_aux_loss", "moe_aux_loss_coeff": 0.001},
}
_V2 = _DEEPSEEK | {
    **{"vocab_size": 102400, "softmax_scale": yarn_softmax_scale(192, 40, 0.707)},
    **{"moe_router_topk": 6, "moe_router_pre_softmax": True},
}
_V3 = {
    **{**_DEEPSEEK, **SIGMOID_ROUTER, "moe_router_topk": 8},
    **{"moe_ffn_hidden_size": 2048, "moe_shared_expert_intermediate_size": 2048},
}


class DeepseekV2(Llama):
    """Latent attention, and after the first dense layers a shared expert and routed ones from the best groups."""

    name = "deepseek_v2"
    title = "DeepSeek-V2"
    presets: ClassVar = {
        "deepseek-v2-lite": {
            **{**_V2, **decoder_shape(27, 2048, 10944, 16, 16), **after_dense_layers(1, 27), "q_lora_rank": None},
            **{"num_experts": 64, "moe_ffn_hidden_size": 1408, "moe_shared_expert_intermediate_size": 2816},
        },
        "deepseek-v2": {
            **{**_V2, **decoder_shape(60, 5120, 12288, 128, 128), **after_dense_layers(1, 60)},
            **{"num_experts": 160, "moe_ffn_hidden_size": 1536, "moe_shared_expert_intermediate_size": 3072},
            **{**router_groups(8, 3, scores=1), "moe_router_topk_scaling_factor": 16.0},
        },
    }
    transformers_class = "DeepseekV2ForCausalLM"
    keys = _KEYS
    defaults: ClassVar = LATENT_DEFAULTS | {
        **{"max_position_embeddings": 2048, "moe_intermediate_size": 1407, "n_shared_experts": 2},
        **{"first_k_dense_replace": 0, "routed_scaling_factor": 1.0, "aux_loss_alpha": 0.001, "seq_aux": True},
    }
    own_keys = (*LATENT_KEYS, *DEEPSEEK_EXPERT_KEYS, "mlp_bias")

    def read_own_keys(self, stored: Mapping[str, Any]) -> dict[str, Any]:
        hidden, heads = stored["hidden_size"], stored["num_attention_heads"]
        require(heads and hidden % heads == 0, f"hidden_size {hidden} is not a multiple of the {heads} heads.")
        require(not stored.get("mlp_bias"), "mlp_bias is true, which is not supported for a DeepSeek-V2.")
        return read_latent_attention(stored) | read_softmax_experts(stored, 64) | {"rotary_interleaved": True}

    def write_own_keys(self, config: DecoderConfig) -> dict[str, Any]:
        return write_latent_attention(config) | write_deepseek_experts(config, is_sigmoid=False)

    def lacking_in_transformers_4(self, config: DecoderConfig) -> str | None:
        return "apply YaRN's mscale_all_dim to a DeepSeek-V2's attention" if config.softmax_scale else None

    def tensor_map(self, config: DecoderConfig) -> TensorMap:
        return deepseek_tensor_map(config)


class DeepseekV3(Llama):
    """DeepSeek-V2's layers with a router that takes sigmoid scores, and balances them by a bias."""

    name = "deepseek_v3"
    other_types = ("kimi_k2",)
    title = "DeepSeek-V3 and R1, Kimi K2"
    presets: ClassVar = {
        "deepseek-v3": {
            **{**_V3, **decoder_shape(61, 7168, 18432, 128, 128), **after_dense_layers(3, 61), "vocab_size": 129280},
            **{"num_experts": 256, **router_groups(8, 4, scores=2), "moe_router_topk_scaling_factor": 2.5},
            **{"softmax_scale": yarn_softmax_scale(192, 40, 1), "moe_aux_loss_coeff": 0.0001},
        },
        "kimi-k2": {
            **{**_V3, **decoder_shape(61, 7168, 18432, 64, 64), **after_dense_layers(1, 61), "vocab_size": 163840},
            **{"num_experts": 384, "moe_router_topk_scaling_factor": 2.827, "max_position_embeddings": 131072},
            **{"rope_theta": 50000.0, "rope_scaling_factor": 32.0, "rope_fast_turns": 1.0},
            "softmax_scale": yarn_softmax_scale(192, 32, 1),
        },
    }
    transformers_class = "DeepseekV3ForCausalLM"
    keys = _KEYS
    defaults: ClassVar = LATENT_DEFAULTS | {
        **{"max_position_embeddings": 4096, "rope_interleave": True, "moe_intermediate_size": 2048},
        **{"n_shared_experts": 1, "first_k_dense_replace": 3, "num_experts_per_tok": 8, "n_group": 8, "topk_group": 4},
        **{"routed_scaling_factor": 2.5, "norm_topk_prob": True, "seq_aux": True},
    }
    own_keys = (*LATENT_KEYS, *DEEPSEEK_EXPERT_KEYS, "rope_interleave")

    def read_own_keys(self, stored: Mapping[str, Any]) -> dict[str, Any]:
        pairs = {"rotary_interleaved": bool(stored["rope_interleave"])}
        return read_latent_attention(stored) | read_sigmoid_experts(stored, 256) | pairs

    def write_own_keys(self, config: DecoderConfig) -> dict[str, Any]:
        pairs = {"rope_interleave": config.rotary_interleaved}
        return write_latent_attention(config) | write_deepseek_experts(config, is_sigmoid=True) | pairs

    def tensor_map(self, config: DecoderConfig) -> TensorMap:
        return deepseek_tensor_map(config)
