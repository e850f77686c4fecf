"""The matmul of the parallel layers, which call it outside autograd."""

import numpy as np
import torch
from torch import Tensor


def multiply(left: Tensor, right: Tensor, out: Tensor | None = None) -> Tensor:
    """`out` may be fp32 for half-precision operands. It then gets the sums without rounding or overflow."""
    if out is None:
        out = left.new_empty(left.shape[0], right.shape[1])
    if out.dtype != left.dtype:
        if left.is_cuda:
            return torch.mm(left, right, out_dtype=out.dtype, out=out)
        left, right = left.float(), right.float()
    # On one AMD core, numpy's OpenBLAS beats torch's MKL by up to a tenth. With more, their thread pools would fight.
    if not (left.is_cpu and left.dtype == torch.float32 and torch.get_num_threads() == 1):
        return torch.mm(left, right, out=out)
    with np.errstate(all="ignore"):  # the trainer deals with what is not finite
        # Not .numpy(), after which ZeRO-3 could no longer free a weight's storage.
        np.matmul(np.from_dlpack(left.detach()), np.from_dlpack(right.detach()), out=out.numpy())
    return out
