"""The arithmetic, memory and traffic of a decoder's blocks, for one sample of `tokens` tokens."""

from megatron_lite.config.decoder import DecoderConfig
from megatron_lite.kernels import short_attention
from megatron_lite.models.costs import BlockUsage, Cost, Footprint, Routing


def layer_cost(config: DecoderConfig, index: int, tokens: int) -> Cost:
    scores = 2 * tokens * tokens * config.attention_width  # two matmuls over the causal half
    copies = 2 * config.moe_router_topk if index in config.expert_layers else 0  # to the experts, and back
    elements = tokens * ((8 + copies) * config.hidden_size + 3 * _active_width(config, index))
    return Cost.of_layer(2 * tokens * _active_weights(config, index), scores, elements)


def flops_per_token(config: DecoderConfig, tokens: int) -> float:
    layers = sum(_active_weights(config, index) for index in range(config.num_layers))
    head = config.hidden_size * config.vocab_size
    return 6 * (layers + head) + 12 * config.num_layers * config.attention_width * tokens


def block_usage(config: DecoderConfig, index: int, tokens: int, recompute: str | None, fused: bool) -> BlockUsage:
    hidden, ffn = tokens * config.hidden_size, tokens * _active_width(config, index - 1)
    width, kv_width = tokens * config.attention_width, tokens * config.kv_width
    norm = (2 if fused else 3) * hidden  # its input, its output, and the output before the weight
    if index == 0:
        return BlockUsage(tp_comm=hidden, output=hidden)
    if index > config.num_layers:
        return BlockUsage(Footprint(sp_sharded=norm), tp_comm=hidden, logits=(tokens, config.vocab_size))
    projected = width + 2 * kv_width
    attention, mlp = projected + 2 * width + kv_width, (3 if fused else 4) * ffn
    if not fused and tokens <= short_attention.LONGEST:  # as on CPU: probabilities in place of the fused operands
        attention += config.num_attention_heads * tokens * (tokens + 64) // 2 - projected + kv_width
    routed = tokens * config.moe_router_topk * config.expert_width if index - 1 in config.expert_layers else 0
    mlp += 2 * routed - (3 if fused else 4) * routed  # experts keep only the inputs of their activation
    mlp_share = 3 * ffn / (3 * ffn + width + projected + tokens * width / config.hidden_size)
    kept, recomputed = {
        None: (Footprint(attention + mlp, 2 * norm), 0.0),
        "selective": (Footprint(projected + width + 2 * ffn, (2 if fused else 3) * hidden), 0.0),
        "attention": (Footprint(mlp, 2 * norm), 1 - mlp_share),
        "mlp": (Footprint(attention, 2 * norm), mlp_share),
        "full": (Footprint(sp_sharded=hidden), 1.0),
    }[recompute]
    copies = 2 * config.moe_router_topk * hidden if routed else 0
    sums = 2 if ffn > routed else 1  # attention's, and a dense MLP's or a shared expert's
    for_weights = Footprint(tp_sharded=projected + width + 3 * ffn + copies, replicated=2 * sums * hidden)
    return BlockUsage(
        kept,
        for_weights,
        recomputed,
        tp_comm=sums * hidden,
        cp_comm=2 * kv_width,
        output=hidden,
        routing=Routing(config.num_experts, config.moe_router_topk, recompute not in ("mlp", "full"))
        if routed
        else None,
    )


def _active_width(config: DecoderConfig, index: int) -> int:
    """Adds up the widths of the MLP or the experts that a token goes through in one layer."""
    if index not in config.expert_layers:
        return config.ffn_hidden_size
    return config.moe_router_topk * config.expert_width + config.moe_shared_expert_intermediate_size


def _active_weights(config: DecoderConfig, index: int) -> int:
    """Counts the weights that a token is multiplied by in one layer."""
    router = config.num_experts + config.moe_shared_expert_gate if index in config.expert_layers else 0
    attention = 2 * config.attention_width + 2 * config.kv_width
    return config.hidden_size * (attention + 3 * _active_width(config, index) + router)
