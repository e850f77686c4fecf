"""The arithmetic, memory and traffic of a decoder's blocks, for one sample of `tokens` tokens."""

from megatron_lite.config.decoder import DecoderConfig
from megatron_lite.models.attention_costs import AttentionSizes, attention_sizes, latent_attention_sizes
from megatron_lite.models.costs import BlockUsage, Cost, Footprint, Routing
from megatron_lite.models.linear_attention_costs import linear_attention_sizes


def layer_cost(config: DecoderConfig, index: int, tokens: int) -> Cost:
    attention = _attention(config, index, tokens)
    scores = tokens * (2 * tokens * attention.score_width + attention.other_flops)  # two matmuls over the causal half
    copies = 2 * config.moe_router_topk if index in config.expert_layers else 0  # to the experts, and back
    elements = tokens * ((8 + copies) * config.hidden_size + _matrices(config) * _active_width(config, index))
    return Cost.of_layer(2 * tokens * _active_weights(config, index), scores, elements)


def flops_per_token(config: DecoderConfig, tokens: int) -> float:
    flops = 6 * config.hidden_size * config.vocab_size
    for index in range(config.num_layers):
        attention = _attention(config, index, tokens)
        flops += 6 * _active_weights(config, index) + 12 * attention.score_width * tokens + 3 * attention.other_flops
    return flops


def block_usage(config: DecoderConfig, index: int, tokens: int, recompute: str | None, fused: bool) -> BlockUsage:
    hidden, ffn = tokens * config.hidden_size, tokens * _active_width(config, index - 1)
    norm = (2 if fused else 3) * hidden  # its input, its output, and the output before the weight
    if index == 0:
        return BlockUsage(tp_comm=(2 if config.has_learned_positions else 1) * hidden, output=hidden)
    if index > config.num_layers:
        return BlockUsage(Footprint(sp_sharded=norm), tp_comm=hidden, logits=(tokens, config.vocab_size))
    sizes, matrices = _attention(config, index - 1, tokens, fused), _matrices(config)
    projected, width, attention = tokens * sizes.projected, tokens * sizes.output, tokens * sizes.kept
    norms = 2 * norm + (2 * hidden if config.norm_placement == "sandwich" else 0)
    per_channel = (3 if fused else 4) if config.gated_linear_unit else 2
    routed = tokens * config.moe_router_topk * config.expert_width if index - 1 in config.expert_layers else 0
    mlp = per_channel * (ffn - routed) + 2 * routed  # experts keep only the inputs of their activation
    attention_work = tokens * (sizes.weights + tokens * sizes.score_width + sizes.other_flops / 2) / config.hidden_size
    mlp_share = matrices * ffn / (matrices * ffn + attention_work)
    kept, recomputed = {
        None: (Footprint(attention + mlp, norms), 0.0),
        "selective": (Footprint(projected + width + (matrices - 1) * ffn, (2 if fused else 3) * hidden), 0.0),
        "attention": (Footprint(mlp, norms), 1 - mlp_share),
        "mlp": (Footprint(attention, norms), mlp_share),
        "full": (Footprint(sp_sharded=hidden), 1.0),
    }[recompute]
    copies = 2 * config.moe_router_topk * hidden if routed else 0
    sums = 2 if ffn > routed else 1  # attention's, and a dense MLP's or a shared expert's
    for_weights = Footprint(tp_sharded=projected + width + matrices * ffn + copies, replicated=2 * sums * hidden)
    return BlockUsage(
        kept,
        for_weights,
        recomputed,
        tp_comm=sums * hidden,
        cp_comm=tokens * sizes.cp_comm,
        output=hidden,
        routing=Routing(config.num_experts, config.moe_router_topk, recompute not in ("mlp", "full"))
        if routed
        else None,
    )


def _attention(config: DecoderConfig, index: int, tokens: int, fused: bool = True) -> AttentionSizes:
    if index in config.linear_attention_layers:
        return linear_attention_sizes(config, tokens, fused)
    return (latent_attention_sizes if config.multi_latent_attention else attention_sizes)(config, tokens, fused)


def _matrices(config: DecoderConfig) -> int:
    """Counts those of an MLP."""
    return 3 if config.gated_linear_unit else 2


def _active_width(config: DecoderConfig, index: int) -> int:
    """Adds up the widths of the MLP or the experts that a token goes through in one layer."""
    if index not in config.expert_layers:
        return config.ffn_hidden_size
    return config.moe_router_topk * config.expert_width + config.moe_shared_expert_intermediate_size


def _active_weights(config: DecoderConfig, index: int) -> int:
    """Counts the weights that a token is multiplied by in one layer."""
    router = config.num_experts + int(config.moe_shared_expert_gate) if index in config.expert_layers else 0
    mlp = config.hidden_size * (_matrices(config) * _active_width(config, index) + router)
    return _attention(config, index, 1).weights + mlp
