"""Causal attention over this rank's heads."""

import torch
import torch.nn.functional as F
from torch import Tensor


def causal_attention(query: Tensor, key: Tensor, value: Tensor, window: int | None, dropout: float) -> Tensor:
    """[batch, sequence, heads, head size] in and out. Keys and values may have fewer heads."""
    query, key, value = (heads.transpose(1, 2) for heads in (query, key, value))
    length, group_size = query.shape[2], query.shape[1] // key.shape[1]
    mask = None
    if window is not None and window < length:
        mask = torch.ones(length, length, dtype=torch.bool, device=query.device).tril().triu(1 - window)
    if query.is_cuda and (mask is not None or query.dtype == torch.float32):
        # The one fused GPU kernel that takes a mask or fp32 does not take grouped heads.
        key, value = (heads.repeat_interleave(group_size, dim=1) for heads in (key, value))
    grouped = key.shape[1] != query.shape[1]
    mixed = F.scaled_dot_product_attention(query, key, value, mask, dropout, is_causal=mask is None, enable_gqa=grouped)
    return mixed.transpose(1, 2)
