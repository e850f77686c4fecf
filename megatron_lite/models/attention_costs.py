"""The sizes that decide the arithmetic, memory and traffic of a layer's attention."""

from dataclasses import dataclass

from megatron_lite.config.decoder import DecoderConfig
from megatron_lite.kernels import short_attention


@dataclass(frozen=True)
class AttentionSizes:
    """All are for one token, and over all heads."""

    weights: int  # that it is multiplied by
    score_width: int  # the mean width of the two matmuls with each earlier token
    projected: int  # elements that the input projections give
    output: int  # elements that the output projection takes
    kept: int  # elements saved for backward
    cp_comm: int  # elements that pass between context-parallel ranks
    other_flops: int = 0  # of the forward pass, in matmuls that neither weights nor scores count


def attention_sizes(config: DecoderConfig, tokens: int, fused: bool) -> AttentionSizes:
    width, kv_width = config.attention_width, config.kv_width
    gate = width if config.attention_output_gate else 0
    projected = width + gate + 2 * kv_width
    kept = projected + 2 * width + kv_width + gate
    is_plain = not (config.attention_softcap or config.attention_sinks)
    if is_plain and not fused and tokens <= short_attention.LONGEST:
        # As on CPU: probabilities in place of the fused operands.
        kept += config.num_attention_heads * (tokens + 64) // 2 - width - kv_width
    return AttentionSizes(config.hidden_size * (projected + width), width, projected, width, kept, 2 * kv_width)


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
