"""DeepSeek's keys of config.json for experts, which GLM has too."""

from collections.abc import Mapping
from typing import Any

from megatron_lite.config.decoder import DecoderConfig
from megatron_lite.config.experts import layer_freq
from megatron_lite.models.config_json.experts import expert_count
from megatron_lite.models.config_json.keys import whole_number
from megatron_lite.models.tensor_map import TensorMap
from megatron_lite.utils.errors import require

_COUNT_KEYS = ("n_routed_experts", "num_experts", "num_local_experts")
# The last five are read only by the code that DeepSeek publishes. Of those, ep_size does not change its result.
DEEPSEEK_EXPERT_KEYS = (
    *(*_COUNT_KEYS, "num_experts_per_tok", "moe_intermediate_size", "n_shared_experts", "first_k_dense_replace"),
    *("routed_scaling_factor", "norm_topk_prob", "n_group", "topk_group", "topk_method", "output_router_logits"),
    *("scoring_func", "moe_layer_freq", "aux_loss_alpha", "seq_aux", "ep_size"),
)
SIGMOID_ROUTER = {"moe_router_score_function": "sigmoid", "moe_router_enable_expert_bias": True}


def after_dense_layers(dense: int, layers: int) -> dict[str, Any]:
    return {"moe_layer_freq": layer_freq([index >= dense for index in range(layers)])}


def router_groups(groups: int, open_groups: int, scores: int) -> dict[str, Any]:
    return {"moe_router_num_groups": groups, "moe_router_group_topk": open_groups, "moe_router_group_scores": scores}


def read_softmax_experts(stored: Mapping[str, Any], default_count: int) -> dict[str, Any]:
    """Returns the options for DeepSeek-V2's experts, whose router ranks a group by its best score."""
    _require_choice(stored, "scoring_func", "softmax")
    _require_choice(stored, "topk_method", "greedy", "group_limited_greedy")
    require(
        not stored.get("norm_topk_prob"),
        "norm_topk_prob is true, which DeepSeek-V2's own code applies and transformers does not. Set it to false.",
    )
    groups = _read_groups(stored, scores=1) if stored.get("topk_method") == "group_limited_greedy" else {}
    return _read_experts(stored, default_count, groups | {"moe_router_pre_softmax": True})


def read_sigmoid_experts(stored: Mapping[str, Any], default_count: int) -> dict[str, Any]:
    """Returns the options for DeepSeek-V3's experts, whose router has a bias and ranks a group by its best two."""
    _require_choice(stored, "scoring_func", "sigmoid")
    _require_choice(stored, "topk_method", "noaux_tc")
    router = SIGMOID_ROUTER | {"moe_router_norm_topk_prob": bool(stored["norm_topk_prob"])}
    return _read_experts(stored, default_count, router | _read_groups(stored, scores=2))


def write_deepseek_experts(config: DecoderConfig, is_sigmoid: bool) -> dict[str, Any]:
    """Returns the experts' keys, for a family whose router `is_sigmoid` or else takes a softmax."""
    softmax_method = "group_limited_greedy" if config.limits_groups else "greedy"
    return {
        "n_routed_experts": config.num_experts,
        "num_experts_per_tok": config.moe_router_topk,
        "moe_intermediate_size": config.expert_width,
        "n_shared_experts": config.moe_shared_expert_intermediate_size // config.expert_width,
        "first_k_dense_replace": min(config.expert_layers, default=config.num_layers),
        "routed_scaling_factor": float(config.moe_router_topk_scaling_factor),
        "norm_topk_prob": bool(config.num_experts) and config.renormalizes,
        "n_group": config.moe_router_num_groups if config.limits_groups else 1,
        "topk_group": config.moe_router_group_topk if config.limits_groups else 1,
        "scoring_func": "sigmoid" if is_sigmoid else "softmax",
        "topk_method": "noaux_tc" if is_sigmoid else softmax_method,
        "aux_loss_alpha": config.moe_aux_loss_coeff if config.aux_loss_type else 0.0,
        "seq_aux": config.aux_loss_type != "global_aux_loss",
    }


def deepseek_tensor_map(config: DecoderConfig) -> TensorMap:
    """Returns the map of DeepSeek's files, in which the layers after the last are for multi-token prediction."""
    own_layers = "|".join(map(str, range(config.num_layers)))
    return TensorMap(
        renamed={r"\.shared_expert\.": ".shared_experts."},
        carried=[rf"^model\.layers\.(?!({own_layers})\.)\d+\."],
        in_fp32=[r"\.mlp\.gate\.(weight|e_score_correction_bias)$"],  # as transformers keeps them
    )


def _read_experts(stored: Mapping[str, Any], default_count: int, router: Mapping[str, Any]) -> dict[str, Any]:
    dense, layers = whole_number(stored, "first_k_dense_replace"), stored["num_hidden_layers"]
    if dense >= layers:
        return {}
    _require_choice(stored, "moe_layer_freq", 1)
    count, shared = expert_count(stored, _COUNT_KEYS, default_count), whole_number(stored, "n_shared_experts")
    require(count and shared, "n_routed_experts and n_shared_experts must be at least 1, if a layer has experts.")
    width = whole_number(stored, "moe_intermediate_size")
    return {
        **router,
        **after_dense_layers(dense, layers),
        "num_experts": count,
        "moe_router_topk": whole_number(stored, "num_experts_per_tok"),
        "moe_ffn_hidden_size": width,
        "moe_shared_expert_intermediate_size": shared * width,
        "moe_router_topk_scaling_factor": stored["routed_scaling_factor"] or 0,
        "moe_aux_loss_coeff": stored.get("aux_loss_alpha") or 0.0,
        "moe_router_load_balancing_type": "seq_aux_loss" if stored["seq_aux"] else "global_aux_loss",
    }


def _read_groups(stored: Mapping[str, Any], scores: int) -> dict[str, Any]:
    groups, open_groups = whole_number(stored, "n_group"), whole_number(stored, "topk_group")
    return router_groups(groups, open_groups, scores) if groups != open_groups else {}


def _require_choice(stored: Mapping[str, Any], key: str, *choices: object) -> None:
    require(
        stored.get(key) in (None, *choices),
        f"{key} is {stored.get(key)!r}, but a {stored['model_type']} has {' or '.join(map(repr, choices))}.",
    )
