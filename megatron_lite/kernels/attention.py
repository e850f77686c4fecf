"""Attention over this rank's heads."""

from contextlib import AbstractContextManager, nullcontext

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from megatron_lite.distributed.device import compute_capability
from megatron_lite.kernels import short_attention


def attention_kernel(name: str | None) -> AbstractContextManager[object]:
    """Returns a context in which the named kernel runs wherever it can.

    Left alone, PyTorch takes cuDNN where it is faster and sound.
    """
    if name is None:
        return nullcontext()
    kernels = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    return sdpa_kernel([SDPBackend.CUDNN_ATTENTION, *kernels] if name == "cudnn" else kernels, set_priority=True)


def causal_attention(query: Tensor, key: Tensor, value: Tensor, dropout: float) -> Tensor:
    """Computes causal attention on [batch, sequence, heads, head size]. Keys and values may have fewer heads."""
    if short_attention.suits(query) and not dropout:
        return short_attention.ShortAttention.apply(query, key, value)
    return attend(query, key, value, None, dropout, is_causal=True)


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout: float,
    is_causal: bool = False,
    scale: float | None = None,
) -> Tensor:
    query, key, value = (heads.transpose(1, 2) for heads in (query, key, value))
    is_plain = mask is None and query.dtype != torch.float32
    if query.is_cpu or (is_plain and compute_capability(query.device) >= 8):
        grouped = key.shape[1] != query.shape[1]
        # cuDNN rounds a dropout rate to sixteenths, and not every release of PyTorch avoids it for that.
        rules_out_cudnn = not query.is_cpu and dropout * 16 != int(dropout * 16)
        with attention_kernel("flash" if rules_out_cudnn else None):
            return F.scaled_dot_product_attention(
                query, key, value, mask, dropout, is_causal=is_causal, scale=scale, enable_gqa=grouped
            ).transpose(1, 2)
    # Masks, fp32 and old GPUs need this kernel, which takes neither grouped heads nor a mask that is a view.
    if key.shape[1] != query.shape[1]:
        key, value = (heads.repeat_interleave(query.shape[1] // heads.shape[1], dim=1) for heads in (key, value))
    mask = None if mask is None else mask.contiguous()
    with sdpa_kernel([SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        return F.scaled_dot_product_attention(
            query, key, value, mask, dropout, is_causal=is_causal, scale=scale
        ).transpose(1, 2)
