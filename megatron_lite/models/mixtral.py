"""Mixtral."""

from collections.abc import Mapping
from typing import Any, ClassVar

from megatron_lite.config.decoder import DecoderConfig
from megatron_lite.models.config_json.experts import EXPERT_KEYS, read_experts, write_experts
from megatron_lite.models.llama import Llama, decoder_shape
from megatron_lite.utils.errors import require

_MIXTRAL = {"num_experts": 8, "moe_router_topk": 2, "rope_theta": 1e6}
_TINY = {"vocab_size": 1024, "max_position_embeddings": 128, "num_experts": 8, "moe_router_topk": 2}


class Mixtral(Llama):
    """Mistral with experts in every layer."""

    name = "mixtral"
    title = "Mixtral"
    presets: ClassVar = {
        "moe-tiny": decoder_shape(4, 64, 88, 4, 2) | _TINY,
        "mixtral-8x7b": decoder_shape(32, 4096, 14336, 32, 8)
        | _MIXTRAL
        | {"vocab_size": 32000, "max_position_embeddings": 32768},
        "mixtral-8x22b": decoder_shape(56, 6144, 16384, 48, 8)
        | _MIXTRAL
        | {"vocab_size": 32000, "max_position_embeddings": 65536},
    }
    transformers_class = "MixtralForCausalLM"
    defaults: ClassVar = {
        **{"max_position_embeddings": 131072, "num_key_value_heads": 8, "rms_norm_eps": 1e-5, "rope_theta": 1e6},
        **{"num_experts_per_tok": 2, "router_aux_loss_coef": 0.001},
    }
    own_keys = (*EXPERT_KEYS, "sliding_window", "router_jitter_noise")
    renamed: ClassVar = {
        r"\.mlp\.": ".block_sparse_moe.",
        r"\.gate_proj\.": ".w1.",
        r"\.down_proj\.": ".w2.",
        r"\.up_proj\.": ".w3.",
    }

    def read_own_keys(self, stored: Mapping[str, Any]) -> dict[str, Any]:
        noise = stored.get("router_jitter_noise")
        require(not noise, f"router_jitter_noise is {noise}, which is not supported. Set it to 0.")
        experts = read_experts(stored, default_count=8)
        require(experts, "num_local_experts is 0, but a Mixtral needs experts.")
        return experts | {"sliding_window": stored.get("sliding_window")}

    def write_own_keys(self, config: DecoderConfig) -> dict[str, Any]:
        own = {"intermediate_size": config.expert_width, "sliding_window": config.sliding_window}
        return write_experts(config, "num_local_experts") | own
