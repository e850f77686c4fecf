"""The sizes of a layer's linear attention."""

from megatron_lite.config.decoder import DecoderConfig
from megatron_lite.kernels.gated_delta_rule import CHUNK
from megatron_lite.models.attention_costs import AttentionSizes


def linear_attention_sizes(config: DecoderConfig, tokens: int, fused: bool) -> AttentionSizes:
    heads, key_size, value_size = (
        config.linear_num_value_heads,
        config.linear_key_head_dim,
        config.linear_value_head_dim,
    )
    output = config.linear_value_width
    convolved = 2 * config.linear_key_width + output
    projected = convolved + output + 2 * heads
    # The convolution's input, its output and the rule's input; then the rule's output before and after the gate.
    kept = projected + 3 * convolved + 2 * output
    if not fused:  # and the steps of the norms and the gate
        kept += 6 * config.linear_key_width + 3 * output
    # Within a chunk, and with the state: what a fused kernel needs. Ours spends more to launch less.
    flops = 2 * heads * (CHUNK * (3 * key_size + 2 * value_size) + 3 * key_size * value_size)
    # Whatever the length, a rank sends the fp32 maps of its two chunks. This is their size on a ring of two.
    cp_comm = 8 * heads * key_size * (key_size + value_size) // tokens
    return AttentionSizes(config.hidden_size * (projected + output), 0, projected, output, kept, cp_comm, flops)
