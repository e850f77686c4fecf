"""PyTorch's fused attention kernels on one tile, with the log-sum-exp that lets tiles be merged.

Heads are [batch, rows, heads, head size], and a log-sum-exp is [batch, rows, heads] in fp32.
"""

from collections.abc import Sequence
from enum import Enum

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend

from megatron_lite.distributed.device import compute_capability
from megatron_lite.kernels.capped_attention import capped_backward, capped_forward

aten = torch.ops.aten


class Shape(Enum):
    FULL = "full"
    CAUSAL = "causal"  # a square in which row i sees the columns up to i
    REVERSED = "reversed"  # a square in which row i sees the columns from i on: the far edge of a window


def choose_kernel(query: Tensor, key: Tensor, has_few_shapes: bool) -> str:
    """Returns the name of the kernel to run tiles with.

    cuDNN plans anew for each shape, which takes far longer than the call, so it gets only tiles that recur.
    """
    if query.is_cpu:
        return "cpu"
    if query.dtype == torch.float32 or query.shape[-1] > 256 or compute_capability(query.device) < 8:
        return "efficient"
    if has_few_shapes and query.shape[-1] in (64, 128) and query.shape[1] % 128 == 0:
        heads = (each.transpose(1, 2) for each in (query, key, key))
        if aten._fused_sdp_choice(*heads, enable_gqa=True) == SDPBackend.CUDNN_ATTENTION.value:
            return "cudnn"
    return "flash"


def tile_forward(
    kernel: str, shape: Shape, query: Tensor, key: Tensor, value: Tensor, softcap: float | None = None
) -> list[Tensor]:
    """Returns a tile's output and its log-sum-exp. No fused kernel takes a `softcap`."""
    size, is_causal = query.shape[-1], shape is not Shape.FULL
    if softcap:
        query, key, value = _for_kernel(shape, query, key, value)
        return _from_kernel(shape, *capped_forward(query, key, value, is_causal, softcap))
    query, key, value = _for_kernel(shape, *aligned_heads(query, key, value))
    if kernel == "cpu":
        out, lse = aten._scaled_dot_product_flash_attention_for_cpu(query, key, value, 0.0, is_causal, scale=size**-0.5)
    elif kernel == "cudnn":
        out, lse, *_ = aten._scaled_dot_product_cudnn_attention(
            query, key, value, None, True, 0.0, is_causal, scale=size**-0.5
        )
        lse = lse.flatten(2)
    elif kernel == "flash":
        out, lse, *_ = aten._scaled_dot_product_flash_attention(query, key, value, 0.0, is_causal, scale=size**-0.5)
    else:
        key, value = _ungrouped(query, key, value)
        out, lse, *_ = aten._scaled_dot_product_efficient_attention(
            query, key, value, None, True, 0.0, is_causal, scale=size**-0.5
        )
        lse = lse[:, :, : query.shape[2]]
    return _from_kernel(shape, out[..., :size], lse)


def tile_backward(
    kernel: str,
    shape: Shape,
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    lse: Tensor,
    softcap: float | None = None,
) -> list[Tensor]:
    """Returns this tile's part of the gradients of query, key and value, given `out` and `lse` of the whole rows."""
    size, is_causal = query.shape[-1], shape is not Shape.FULL
    if softcap:
        grad, query, key, value, out, lse = _for_kernel(shape, grad, query, key, value, out, lse)
        return _from_kernel(shape, *capped_backward(grad, query, key, value, out, lse, is_causal, softcap))
    *inputs, lse = _for_kernel(shape, *aligned_heads(grad, query, key, value, out), lse)
    grad, query, key, value, out = inputs
    if kernel == "cpu":
        grads = aten._scaled_dot_product_flash_attention_for_cpu_backward(
            *inputs, lse, 0.0, is_causal, scale=size**-0.5
        )
    elif kernel == "cudnn":
        sizes, no_seed = (query.shape[2], key.shape[2]), query.new_empty((), dtype=torch.int64)
        lse = lse.contiguous()[..., None]
        grads = aten._scaled_dot_product_cudnn_attention_backward(
            *inputs, lse, no_seed, no_seed, None, None, None, *sizes, 0.0, is_causal, scale=size**-0.5
        )
    elif kernel == "flash":
        sizes, no_seed = (query.shape[2], key.shape[2]), query.new_empty(2, dtype=torch.uint64)
        grads = aten._scaled_dot_product_flash_attention_backward(
            *inputs, lse.contiguous(), None, None, *sizes, 0.0, is_causal, no_seed, no_seed, scale=size**-0.5
        )
    else:
        no_seed = torch.zeros((), dtype=torch.int64)
        lse = F.pad(lse, (0, -lse.shape[2] % 32), value=torch.inf)
        grad, out = (each.transpose(1, 2).contiguous().transpose(1, 2) for each in (grad, out))
        wanted = [True, True, True, False]
        query_grad, *spread, _ = aten._scaled_dot_product_efficient_attention_backward(
            grad,
            query,
            *_ungrouped(query, key, value),
            None,
            out,
            lse.contiguous(),
            no_seed,
            no_seed,
            0.0,
            wanted,
            is_causal,
            scale=size**-0.5,
        )
        grads = [query_grad, *(each.unflatten(1, (key.shape[1], -1)).sum(2, dtype=torch.float32) for each in spread)]
    return _from_kernel(shape, *(grad[..., :size] for grad in grads))


def aligned_heads(*tensors: Tensor) -> Sequence[Tensor]:
    """Pads the head size to the multiple of 8 that GPU kernels need. The zeros change no score."""
    missing = -tensors[0].shape[-1] % 8
    return [F.pad(tensor, (0, missing)) for tensor in tensors] if missing else tensors


def _for_kernel(shape: Shape, *tensors: Tensor) -> list[Tensor]:
    """Puts heads before rows, and flips the rows of a reversed square, which makes it a causal one."""
    return [(tensor.flip(1) if shape is Shape.REVERSED else tensor).transpose(1, 2) for tensor in tensors]


def _from_kernel(shape: Shape, *tensors: Tensor) -> list[Tensor]:
    return [(tensor.flip(2) if shape is Shape.REVERSED else tensor).transpose(1, 2) for tensor in tensors]


def _ungrouped(query: Tensor, *grouped: Tensor) -> Sequence[Tensor]:
    return [heads.repeat_interleave(query.shape[1] // heads.shape[1], dim=1) for heads in grouped]
