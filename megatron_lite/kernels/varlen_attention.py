"""Causal attention within many segments of different lengths, as one call of FlashAttention.

Heads are [batch, rows, heads, head size], and a log-sum-exp is [batch, rows, heads] in fp32.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from megatron_lite.kernels.attention_tiles import aligned_heads


class Segments(NamedTuple):
    """Runs of the flattened batch that cannot see each other."""

    cu_seqlens: Tensor  # int32, on the device: where each starts, and where the last ends
    longest: int
    window: int | None  # a query sees this many keys, its own included

    def arguments(self) -> tuple[Tensor, Tensor, int, int, float, bool]:
        """Returns FlashAttention's arguments: the same segments for queries and keys, no dropout, and a causal mask."""
        return self.cu_seqlens, self.cu_seqlens, self.longest, self.longest, 0.0, True

    def window_options(self) -> dict[str, int]:
        return {} if self.window is None else {"window_size_left": self.window - 1, "window_size_right": 0}


def varlen_forward(segments: Segments, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the output and the log-sum-exp, both contiguous."""
    size = query.shape[-1]
    heads = [each.flatten(0, 1) for each in aligned_heads(query, key, value)]
    out, lse, *_ = torch.ops.aten._flash_attention_forward(
        *heads, *segments.arguments(), False, scale=size**-0.5, **segments.window_options()
    )
    return out[..., :size].contiguous().view(query.shape), lse.t().contiguous().view(query.shape[:3])


def varlen_backward(
    segments: Segments, grad: Tensor, query: Tensor, key: Tensor, value: Tensor, out: Tensor, lse: Tensor
) -> list[Tensor]:
    """Returns the segments' part of the gradients of query, key and value, given `out` and `lse` of the whole rows."""
    size = query.shape[-1]
    no_seed = query.new_empty(2, dtype=torch.uint64)
    heads = [each.flatten(0, 1) for each in aligned_heads(grad, query, key, value, out)]
    lse = lse.flatten(0, 1).t().contiguous()  # [heads, tokens]
    grads = torch.ops.aten._flash_attention_backward(
        *heads, lse, *segments.arguments(), no_seed, no_seed, scale=size**-0.5, **segments.window_options()
    )
    return [each[..., :size].contiguous().unflatten(0, query.shape[:2]) for each in grads]
