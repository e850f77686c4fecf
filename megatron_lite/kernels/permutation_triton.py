"""The Triton kernel of permutation.py."""

import triton
import triton.language as tl
from torch import Tensor

from megatron_lite.kernels.operators import launch_options

BLOCK, OPTIONS = 1024, launch_options(warps=4)


@triton.jit
def sum_rows_kernel(
    rows: tl.tensor, slots: tl.tensor, out: tl.tensor, CHOICES: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for choice in range(CHOICES):
        row = tl.load(slots + token * CHOICES + choice)
        total += tl.load(rows + row * WIDTH + columns, columns < tl.where(row < 0, 0, WIDTH), 0).to(tl.float32)
    tl.store(out + token * WIDTH + columns, total, columns < WIDTH)


def sum_rows(rows: Tensor, slots: Tensor, out: Tensor) -> None:
    tokens, width = out.shape
    grid = (tokens, triton.cdiv(width, BLOCK))
    sum_rows_kernel[grid](rows, slots, out, CHOICES=slots.shape[1], WIDTH=width, BLOCK=BLOCK, **OPTIONS)
