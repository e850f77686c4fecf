"""gpt-oss: attention with sinks, and experts with biases in every layer."""

from collections.abc import Mapping
from typing import Any, ClassVar

from megatron_lite.config.decoder import DecoderConfig
from megatron_lite.config.experts import SWIGLU_ALPHA
from megatron_lite.models.config_json.experts import EXPERT_KEYS, read_experts, write_experts
from megatron_lite.models.config_json.keys import whole_number
from megatron_lite.models.config_json.rope import rotary_settings
from megatron_lite.models.config_json.windows import every_nth, layer_types, read_periodic_windows
from megatron_lite.models.llama import Llama, attention_biases, decoder_shape
from megatron_lite.models.tensor_map import Fused, TensorMap
from megatron_lite.utils.errors import require

_LAYERS = {
    "attention_sinks": True,
    "mlp_bias": True,
    "moe_router_linear_bias": True,
    "activation_func": "clamped_swiglu",
}
_DEFAULT_ROPE = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096, "truncate": False}


def _preset(layers: int, experts: int) -> dict[str, Any]:
    return {
        **{**decoder_shape(layers, 2880, 2880, 64, 8), **_LAYERS, "num_experts": experts, "moe_router_topk": 4},
        **{"vocab_size": 201088, "head_size": 64, "qkv_bias": True, "attention_output_bias": True},
        **{"sliding_window": 128, "full_attention_layers": every_nth(2, layers)},
        **{"max_position_embeddings": 131072, "rope_theta": 150000.0, "rope_scaling": "yarn"},
        **{"rope_scaling_factor": 32.0, "rope_original_length": 4096, "rope_truncate": False},
    }


class GptOss(Llama):
    """Attention with sinks and a window in every other layer, and experts with biases and a clamped SwiGLU."""

    name = "gpt_oss"
    title = "gpt-oss"
    presets: ClassVar = {"gpt-oss-20b": _preset(24, 32), "gpt-oss-120b": _preset(36, 128)}
    transformers_class = "GptOssForCausalLM"
    defaults: ClassVar = {
        **{"max_position_embeddings": 131072, "rope_theta": 150000.0, "rms_norm_eps": 1e-5},
        **{"head_dim": 64, "num_key_value_heads": 8, "sliding_window": 128, "attention_bias": True},
        **{"num_experts_per_tok": 4, "router_aux_loss_coef": 0.001, "swiglu_limit": 7.0, "swiglu_alpha": SWIGLU_ALPHA},
    }
    own_keys = (
        *(*EXPERT_KEYS, "attention_bias", "sliding_window", "layer_types", "swiglu_limit", "swiglu_alpha"),
        *("experts_per_token", "initial_context_length"),  # OpenAI's names for values that other keys have too
    )

    def read_own_keys(self, stored: Mapping[str, Any]) -> dict[str, Any]:
        alpha = stored["swiglu_alpha"]
        require(alpha == SWIGLU_ALPHA, f"swiglu_alpha is {alpha!r}, but only {SWIGLU_ALPHA} is supported.")
        experts, top_k = read_experts(stored, default_count=128), stored["num_experts_per_tok"]
        require(experts, "num_local_experts is 0, but a gpt-oss needs experts.")
        require(stored.get("experts_per_token") in (None, top_k), "experts_per_token and num_experts_per_tok differ.")
        whole_number(stored, "sliding_window")  # refuses null
        windows, biases = read_periodic_windows(stored, 2), attention_biases(stored)
        return _LAYERS | experts | windows | biases | {"swiglu_limit": stored["swiglu_limit"] or 0}

    def write_own_keys(self, config: DecoderConfig) -> dict[str, Any]:
        return write_experts(config, "num_local_experts") | {
            "intermediate_size": config.expert_width,
            "swiglu_limit": float(config.swiglu_limit),
            "attention_bias": config.qkv_bias,
            "sliding_window": config.sliding_window or self.defaults["sliding_window"],
            "layer_types": layer_types(config),
        }

    def read_positions(self, stored: Mapping[str, Any]) -> dict[str, Any]:
        return super().read_positions(stored if rotary_settings(stored) else {**stored, "rope_scaling": _DEFAULT_ROPE})

    def write_positions(self, config: DecoderConfig) -> dict[str, Any]:
        stored = super().write_positions(config)
        return stored | {"rope_scaling": stored["rope_scaling"] or {"rope_type": "default"}}

    def lacking_in_transformers_4(self, config: DecoderConfig) -> str | None:
        return "apply another swiglu_limit than 7" if config.swiglu_limit != 7 else None

    def tensor_map(self, config: DecoderConfig) -> TensorMap:
        return TensorMap(
            fused=[Fused("gate_up_proj", ("gate_proj", "up_proj"), groups=config.expert_width)],
            transposed=[r"\.experts\."],
            stacks_experts=True,
            renamed={r"\.mlp\.gate\.": ".mlp.router."},
        )
