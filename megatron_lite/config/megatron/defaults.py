"""Megatron-LM's defaults, where they differ from ours and change the result."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from megatron_lite.config.decoder import DecoderConfig
from megatron_lite.config.options import OptionGroup, option

_GPT = {
    "normalization": "layernorm",
    "gated_linear_unit": False,
    "position_embedding_type": "learned_absolute",
    "tie_embeddings": True,
    **dict.fromkeys(("attention_output_bias", "mlp_bias"), True),
    **dict.fromkeys(("hidden_dropout", "attention_dropout"), 0.1),
    "embedding_dropout": None,  # it follows hidden_dropout
}
_EXPERTS = {"moe_router_load_balancing_type": "aux_loss", "moe_aux_loss_coeff": 0.0}


@dataclass(frozen=True, kw_only=True)
class DefaultsConfig(OptionGroup):
    """Defaults."""

    megatron_defaults: bool = option(False, "Read the flags as pretrain-gpt does, with Megatron-LM's defaults.")


def default_architecture(values: Mapping[str, Any], flags: Collection[str], is_gpt: bool) -> dict[str, Any]:
    """Returns what a model that flags alone describe has, unless they say otherwise. `flags` are Megatron's."""
    defaults: dict[str, Any] = {}
    if "--swiglu" in flags and "hidden_size" in values:  # about the parameters of an MLP of 4 x hidden without a gate
        defaults["ffn_hidden_size"] = max(values["hidden_size"] // 24, 1) * 64
    if "--group-query-attention" in flags:
        defaults["num_key_value_heads"] = 1
    if not is_gpt:
        return defaults
    # Megatron's kernel that adds the bias computes the tanh form, and its other paths the exact one.
    is_fused = values.get("mlp_bias", True) and "--no-bias-gelu-fusion" not in flags
    defaults |= _GPT | {"activation_func": "gelu_new" if is_fused or "--use-te-activation-func" in flags else "gelu"}
    defaults["qkv_bias"] = "--disable-bias-linear" not in flags
    if values.get("multi_latent_attention"):
        defaults["rotary_interleaved"] = True
        defaults["latent_norm_epsilon"] = values.get("norm_epsilon", DecoderConfig.norm_epsilon)
    return defaults | (_EXPERTS if values.get("num_experts") else {})


def with_gpt_defaults(values: Mapping[str, Any]) -> dict[str, Any]:
    """Adds the defaults that also hold for a preset or a stored model."""
    defaults: dict[str, Any] = {"precision": "fp32"}
    if values.get("lr_decay_style") == "WSD":
        defaults["lr_wsd_decay_style"] = "exponential"
    if values.get("optimizer") == "muon":
        defaults |= {"muon_use_nesterov": False, "muon_extra_scale_factor": 1.0}
    if "hidden_dropout" in values:
        defaults["embedding_dropout"] = values["hidden_dropout"]
    return defaults | dict(values)


def gpt_notices(values: Mapping[str, Any]) -> list[str]:
    """Says where a default of Megatron's that changes the result is not taken."""
    if values.get("optimizer") != "muon":
        return []
    return ["Muon iterates as under Megatron's --muon-coefficient-type simple, in place of its default, quintic."]
