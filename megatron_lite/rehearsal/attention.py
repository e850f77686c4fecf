"""Gives attention on the meta device the fused kernels that an H100 would choose, in place of the unfused one."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

aten = torch.ops.aten


def attention_backend(query: Tensor, mask: Tensor | None) -> SDPBackend:
    if query.dtype == torch.float32:
        return SDPBackend.EFFICIENT_ATTENTION
    if (
        torch.backends.cuda.cudnn_sdp_enabled()
        and query.shape[-1] <= 128
        and not (mask is not None and mask.requires_grad)
    ):
        return SDPBackend.CUDNN_ATTENTION
    if torch.backends.cuda.flash_sdp_enabled() and mask is None:
        return SDPBackend.FLASH_ATTENTION
    return SDPBackend.EFFICIENT_ATTENTION


@contextmanager
def fused_attention_on_meta() -> Iterator[None]:
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("scaled_dot_product_attention", _attention, "AutogradMeta")
        yield


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    backend, heads = attention_backend(query, attn_mask), (query, key, value)
    if backend == SDPBackend.FLASH_ATTENTION:
        return aten._scaled_dot_product_flash_attention(*heads, dropout_p, is_causal, scale=scale)[0]
    bias = attn_mask
    if bias is not None:
        if bias.dtype == torch.bool:
            bias = torch.where(bias, 0.0, -torch.inf).to(query.dtype)
        bias = bias.expand(*query.shape[:3], key.shape[2])
    is_cudnn = backend == SDPBackend.CUDNN_ATTENTION
    kernel = aten._scaled_dot_product_cudnn_attention if is_cudnn else aten._scaled_dot_product_efficient_attention
    return kernel(*heads, bias, True, dropout_p, is_causal, scale=scale)[0]
