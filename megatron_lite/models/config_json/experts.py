"""The keys of config.json that all mixtures of experts have."""

from collections.abc import Mapping, Sequence
from typing import Any

from megatron_lite.config.decoder import DecoderConfig
from megatron_lite.config.experts import layer_freq
from megatron_lite.models.config_json.keys import whole_number
from megatron_lite.utils.errors import require

# output_router_logits only makes transformers return them, and with them add its balancing loss.
EXPERT_KEYS = (
    "num_experts",
    "num_local_experts",
    "num_experts_per_tok",
    "router_aux_loss_coef",
    "output_router_logits",
)


def expert_count(stored: Mapping[str, Any], keys: Sequence[str], default: int) -> int:
    """Returns the number of experts, which transformers takes under any of `keys`."""
    counts = {key: whole_number(stored, key) for key in keys if stored.get(key) is not None}
    require(len(set(counts.values())) <= 1, f"{' and '.join(counts)} differ.")
    return next(iter(counts.values()), default)


def read_experts(
    stored: Mapping[str, Any], default_count: int, has_experts: list[bool] | None = None
) -> dict[str, Any]:
    """Returns the options for the experts. `has_experts` is given for each layer, if some may be dense."""
    count = expert_count(stored, ("num_experts", "num_local_experts"), default_count)
    top_k = whole_number(stored, "num_experts_per_tok")
    has_experts = has_experts or [True] * stored["num_hidden_layers"]
    if not (count and any(has_experts)):
        return {}
    theirs = stored["router_aux_loss_coef"] or 0
    require(isinstance(theirs, int | float), f"router_aux_loss_coef is {theirs!r}, but must be a number.")
    # transformers averages its balancing loss over the layers, and does not divide the counts by top k.
    coefficient = theirs * top_k / sum(has_experts)
    return {
        "num_experts": count,
        "moe_router_topk": top_k,
        "moe_layer_freq": layer_freq(has_experts),
        "moe_aux_loss_coeff": coefficient,
    }


def write_experts(config: DecoderConfig, count_key: str) -> dict[str, Any]:
    coefficient = config.moe_aux_loss_coeff if config.aux_loss_type else 0.0
    return {
        count_key: config.num_experts,
        "num_experts_per_tok": config.moe_router_topk,
        "router_aux_loss_coef": round(coefficient * len(config.expert_layers) / config.moe_router_topk, 12),
    }
