"""The matmul of the parallel layers, which call it outside autograd."""

import numpy as np
import torch
from torch import Tensor


def multiply(left: Tensor, right: Tensor, out: Tensor | None = None) -> Tensor:
    if out is None:
        out = left.new_empty(left.shape[0], right.shape[1])
    # On one AMD core, numpy's OpenBLAS beats torch's MKL by up to a tenth. With more, their thread pools would fight.
    if not (left.is_cpu and left.dtype == torch.float32 and torch.get_num_threads() == 1):
        return torch.mm(left, right, out=out)
    with np.errstate(all="ignore"):  # the trainer deals with what is not finite
        # Not .numpy(), after which ZeRO-3 could no longer free a weight's storage.
        np.matmul(np.from_dlpack(left.detach()), np.from_dlpack(right.detach()), out=out.numpy())
    return out
