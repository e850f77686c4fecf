"""The sizes of a layer's latent attention."""

from megatron_lite.config.decoder import DecoderConfig
from megatron_lite.kernels import short_attention
from megatron_lite.models.attention_costs import AttentionSizes


def latent_attention_sizes(config: DecoderConfig, tokens: int, fused: bool) -> AttentionSizes:
    heads, hidden, query_rank = config.num_attention_heads, config.hidden_size, config.q_lora_rank or 0
    queries, values = heads * config.query_size, heads * config.v_head_dim
    keys_and_values = heads * config.qk_head_dim + values
    latents = query_rank + config.kv_lora_rank + config.qk_pos_emb_head_dim
    weights = hidden * (latents + values) + (query_rank or hidden) * queries + config.kv_lora_rank * keys_and_values
    padded = max(queries, values)  # attention's three operands and its result all have this width
    kept = 2 * latents + 4 * padded + values
    if not fused and tokens <= short_attention.LONGEST:  # as on CPU, which keeps the probabilities
        kept += heads * (tokens + 64) // 2
    return AttentionSizes(
        weights, (queries + values) // 2, latents + queries + keys_and_values, values, kept, cp_comm=2 * padded
    )
