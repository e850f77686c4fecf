"""The matmul of the parallel layers, which call it outside autograd."""

import numpy as np
import torch
from torch import Tensor

from megatron_lite.utils.machine import has_amd_processor

# A GPU's fast matmuls need rows that start at aligned addresses and have an aligned length.
ALIGNMENT = 64


def matmul(left: Tensor, right: Tensor, out: Tensor | None = None, *, accumulate: bool = False) -> Tensor:
    """Writes the product to `out`, or adds it. An fp32 `out` gets half-precision operands' sums without rounding."""
    if out is None:
        out = left.new_empty(left.shape[0], right.shape[1])
    if accumulate:
        return _multiply_add(left, right, out)
    if left.is_cpu and out.dtype == torch.bfloat16 and not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        return out.copy_(matmul(left.float(), right.float()))  # the same sums, some ten times as fast as torch's
    if out.dtype != left.dtype:
        if not left.is_cpu:
            return torch.mm(left, right, out_dtype=out.dtype, out=out)
        left, right = left.float(), right.float()
    # On one AMD core, numpy's OpenBLAS beats torch's MKL by up to a tenth. With more, their thread pools would fight.
    if not (left.is_cpu and left.dtype == torch.float32 and torch.get_num_threads() == 1 and has_amd_processor()):
        return torch.mm(left, right, out=out)
    with np.errstate(all="ignore"):  # the trainer deals with what is not finite
        # Not .numpy(), after which ZeRO-3 could no longer free a weight's storage.
        np.matmul(np.from_dlpack(left.detach()), np.from_dlpack(right.detach()), out=out.numpy())
    return out


def _multiply_add(left: Tensor, right: Tensor, out: Tensor) -> Tensor:
    if out.dtype != left.dtype and not left.is_cpu:
        return torch.addmm(out, left, right, out_dtype=out.dtype, out=out)
    return out.addmm_(left.to(out.dtype), right.to(out.dtype))


def aligned_runs(length: int) -> list[slice]:
    """Cuts the short tail off a long side that is no multiple of 8, so that only a sliver of its matmul is slow."""
    tail = length % ALIGNMENT
    if length % 8 == 0 or length < 4 * ALIGNMENT:
        return [slice(0, length)]
    return [slice(0, length - tail), slice(length - tail, length)]
