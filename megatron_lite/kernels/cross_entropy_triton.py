"""The Triton kernels of cross_entropy.py."""

import triton
import triton.language as tl
from torch import Tensor

from megatron_lite.kernels.operators import launch_options

BLOCK, OPTIONS = 4096, launch_options(warps=8)  # two 16-byte loads of bf16 for each thread


@triton.jit
def log_sum_exp_kernel(
    logits: tl.tensor,
    label_columns: tl.tensor,
    is_here: tl.tensor,
    log_sums: tl.tensor,
    largest_rivals: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Reduces one row in each program. The running sum is rescaled as the maximum grows, so one read is enough."""
    row = tl.program_id(0).to(tl.int64)
    largest = tl.full((), -3e38, tl.float32)  # finite, so that a block of -inf gives 0 and not NaN
    sums = tl.zeros((BLOCK,), tl.float32)
    rivals = tl.full((BLOCK,), float("-inf"), tl.float32)
    label = tl.where(tl.load(is_here + row), tl.load(label_columns + row), -1)
    for start in range(0, WIDTH, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        values = tl.load(logits + row * WIDTH + columns, columns < WIDTH, other=float("-inf")).to(tl.float32)
        grown = tl.maximum(largest, tl.max(values, 0))
        sums = sums * tl.exp(largest - grown) + tl.exp(values - grown)
        largest = grown
        rivals = tl.where(columns == label, rivals, tl.maximum(rivals, values))
    tl.store(log_sums + row, largest + tl.log(tl.sum(sums, 0)))
    tl.store(largest_rivals + row, tl.max(rivals, 0))


@triton.jit
def softmax_gradient_kernel(
    logits: tl.tensor,
    log_totals: tl.tensor,
    weights: tl.tensor,
    label_weights: tl.tensor,
    label_columns: tl.tensor,
    is_here: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Overwrites logits with their gradient, one block of one row in each program."""
    blocks = tl.cdiv(WIDTH, BLOCK)
    row = (tl.program_id(0) // blocks).to(tl.int64)
    columns = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    cells = logits + row * WIDTH + columns
    probabilities = tl.exp(tl.load(cells, columns < WIDTH).to(tl.float32) - tl.load(log_totals + row))
    is_label = (columns == tl.load(label_columns + row)) & tl.load(is_here + row)
    gradients = probabilities * tl.load(weights + row) - tl.where(is_label, tl.load(label_weights + row), 0.0)
    tl.store(cells, gradients, columns < WIDTH)


def log_sum_exp(logits: Tensor, columns: Tensor, is_here: Tensor, log_sums: Tensor, rivals: Tensor) -> None:
    rows, width = logits.shape
    log_sum_exp_kernel[(rows,)](logits, columns, is_here, log_sums, rivals, WIDTH=width, BLOCK=BLOCK, **OPTIONS)


def softmax_gradient(
    logits: Tensor, log_totals: Tensor, weights: Tensor, label_weights: Tensor, columns: Tensor, is_here: Tensor
) -> None:
    rows, width = logits.shape
    launch = softmax_gradient_kernel[(rows * triton.cdiv(width, BLOCK),)]
    launch(logits, log_totals, weights, label_weights, columns, is_here, WIDTH=width, BLOCK=BLOCK, **OPTIONS)
