"""Gives attention and RMSNorm on the meta device the fused kernels that an H100 has, in place of unfused ones."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from megatron_lite.rehearsal.inductor import FUSED_KERNEL

aten = torch.ops.aten


def attention_backend(query: Tensor, mask: Tensor | None) -> SDPBackend:
    """Returns the kernel that PyTorch would choose on an H100."""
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
def fused_kernels_on_meta() -> Iterator[None]:
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("scaled_dot_product_attention", _attention, "AutogradMeta")
        library.impl("rms_norm", _rms_norm, "AutogradMeta")
        yield


def _rms_norm(rows: Tensor, shape: list[int], weight: Tensor | None = None, eps: float | None = None) -> Tensor:
    if type(rows) is Tensor and weight is not None:  # not while the compiler traces, which fuses the parts itself
        return _FusedRMSNorm.apply(rows, shape, weight)
    return aten._fused_rms_norm(rows, shape, weight, eps)[0]


class _FusedRMSNorm(torch.autograd.Function):
    """A stand-in that counts the fused RMSNorm's forward, as PyTorch refuses a meta kernel for that operator."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, shape: list[int], weight: Tensor) -> Tensor:
        FUSED_KERNEL("_fused_rms_norm", 2 * rows.nbytes)
        inverse_rms = rows.new_empty(*rows.shape[: -len(shape)], *[1] * len(shape), dtype=torch.float32)
        ctx.save_for_backward(rows, inverse_rms, weight)
        ctx.shape = shape
        return rows.new_empty(rows.shape)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        rows, inverse_rms, weight = ctx.saved_tensors
        rows_grad, weight_grad = aten._fused_rms_norm_backward(grad, rows, ctx.shape, inverse_rms, weight, [True, True])
        return rows_grad, None, weight_grad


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
