"""Matmuls in which each expert has a run of the rows and a matrix of its own.

PyTorch's kernel serves aligned bf16 on Hopper and Blackwell, and gives no fp32 wgrad. Ours take the rest. The plain
twin loops over the experts, for which the host must wait for a GPU.
"""

import torch
from torch import Tensor

from megatron_lite.distributed.device import compute_capability
from megatron_lite.kernels.gemm import matmul
from megatron_lite.kernels.operators import define_kernel
from megatron_lite.kernels.permutation import Permutation

_MOST_TORCH_GROUPS = 1023

_matmul = define_kernel(
    "grouped_matmul(Tensor rows, Tensor matrices, Tensor ends, Tensor(a!) out) -> ()", "grouped_gemm_triton"
)
_wgrad = define_kernel(
    "grouped_wgrad(Tensor grad, Tensor rows, Tensor ends, Tensor(a!) out, bool accumulate) -> ()", "grouped_gemm_triton"
)


def grouped_matmul(rows: Tensor, matrices: Tensor, by_expert: Permutation, uses_triton: bool) -> Tensor:
    """Multiplies [rows, in] by [experts, in, out]. Spare rows of the result are left unwritten."""
    if len(rows) and _has_torch_kernel(matrices):
        return torch._grouped_mm(rows, matrices, by_expert.ends)
    out = rows.new_empty(len(rows), matrices.shape[2])
    if uses_triton:
        _matmul(rows, matrices, by_expert.ends, out)
        return out
    for matrix, run in zip(matrices, by_expert.runs, strict=True):
        if run.stop > run.start:
            matmul(rows[run], matrix, out[run])
    return out


def grouped_wgrad(
    grad: Tensor, rows: Tensor, by_expert: Permutation, out: Tensor, accumulate: bool, uses_triton: bool
) -> None:
    """Writes or adds the wgrads of [rows, out] and [rows, in] to fp32 [experts, out, in]. An idle expert's is zero."""
    if uses_triton:
        _wgrad(grad, rows, by_expert.ends, out, accumulate)
        return
    for target, run in zip(out, by_expert.runs, strict=True):
        if run.stop > run.start:
            matmul(grad[run].t(), rows[run], target, accumulate=accumulate)
        elif not accumulate:
            target.zero_()


def _has_torch_kernel(matrices: Tensor) -> bool:
    if matrices.is_cpu or matrices.dtype != torch.bfloat16 or any(size % 8 for size in matrices.shape[1:]):
        return False
    return len(matrices) <= _MOST_TORCH_GROUPS and compute_capability(matrices.device) in (9, 10)
