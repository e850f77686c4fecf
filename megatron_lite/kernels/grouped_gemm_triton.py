"""The Triton kernels of grouped_gemm.py. Each program finds its expert's rows on the device."""

import triton
import triton.language as tl
from torch import Tensor

from megatron_lite.kernels.operators import launch_options

# A program computes a square of BLOCK x BLOCK results, and sums DEPTH products at a time.
BLOCK, DEPTH, OPTIONS = 128, 32, launch_options(warps=8)


@triton.jit
def grouped_matmul_kernel(
    inputs: tl.tensor,
    matrices: tl.tensor,
    ends: tl.tensor,
    out: tl.tensor,
    EXPERTS: tl.constexpr,
    EXPERTS_PADDED: tl.constexpr,
    IN: tl.constexpr,
    OUT: tl.constexpr,
    IN_STRIDE: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
    BLOCK: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    column_tiles = (OUT + BLOCK - 1) // BLOCK
    row_tile, column_tile = tl.program_id(0) // column_tiles, tl.program_id(0) % column_tiles
    experts = tl.arange(0, EXPERTS_PADDED)
    stops = tl.load(ends + experts, experts < EXPERTS, 0)
    starts = tl.load(ends + experts - 1, (experts > 0) & (experts < EXPERTS), 0)
    tiles = (stops - starts + BLOCK - 1) // BLOCK
    tile_stops = tl.cumsum(tiles, 0)
    expert = tl.sum((tile_stops <= row_tile).to(tl.int32))
    if expert < EXPERTS:  # the grid is made for the most tiles that there can be
        first = tl.sum(tl.where(experts == expert, starts + (row_tile - tile_stops + tiles) * BLOCK, 0))
        rows = (first + tl.arange(0, BLOCK)).to(tl.int64)[:, None]
        columns = (column_tile * BLOCK + tl.arange(0, BLOCK))[None, :]
        is_own = rows < tl.load(ends + expert)
        matrix = matrices + expert.to(tl.int64) * IN * OUT + columns * OUT_STRIDE
        total = tl.zeros((BLOCK, BLOCK), tl.float32)
        for start in range(0, IN, DEPTH):
            inner = start + tl.arange(0, DEPTH)
            left = tl.load(inputs + rows * IN + inner[None, :], is_own & (inner[None, :] < IN), 0)
            right = tl.load(matrix + inner[:, None] * IN_STRIDE, (inner[:, None] < IN) & (columns < OUT), 0)
            total = tl.dot(left, right, total, input_precision="ieee")
        tl.store(out + rows * OUT + columns, total, is_own & (columns < OUT))


@triton.jit
def grouped_wgrad_kernel(
    grads: tl.tensor,
    inputs: tl.tensor,
    ends: tl.tensor,
    out: tl.tensor,
    ACCUMULATE: tl.constexpr,
    IN: tl.constexpr,
    OUT: tl.constexpr,
    BLOCK: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    column_tiles, expert = (IN + BLOCK - 1) // BLOCK, tl.program_id(1)
    outputs = tl.program_id(0) // column_tiles * BLOCK + tl.arange(0, BLOCK)
    columns = (tl.program_id(0) % column_tiles * BLOCK + tl.arange(0, BLOCK))[None, :]
    first, stop = tl.load(ends + expert - 1, expert > 0, 0), tl.load(ends + expert)
    total = tl.zeros((BLOCK, BLOCK), tl.float32)
    for start in range(first, stop, DEPTH):
        rows = (start + tl.arange(0, DEPTH)).to(tl.int64)[:, None]
        grad = tl.load(grads + rows * OUT + outputs[None, :], (rows < stop) & (outputs[None, :] < OUT), 0)
        values = tl.load(inputs + rows * IN + columns, (rows < stop) & (columns < IN), 0)
        total = tl.dot(tl.trans(grad), values, total, input_precision="ieee")
    targets = out + (expert.to(tl.int64) * OUT + outputs[:, None]) * IN + columns
    inside = (outputs[:, None] < OUT) & (columns < IN)
    if ACCUMULATE:
        total += tl.load(targets, inside, 0)
    tl.store(targets, total, inside)


def grouped_matmul(rows: Tensor, matrices: Tensor, ends: Tensor, out: Tensor) -> None:
    experts, in_features, out_features = matrices.shape
    row_tiles = triton.cdiv(len(rows), BLOCK) + experts
    grouped_matmul_kernel[(row_tiles * triton.cdiv(out_features, BLOCK),)](
        rows,
        matrices,
        ends,
        out,
        EXPERTS=experts,
        EXPERTS_PADDED=triton.next_power_of_2(experts),
        IN=in_features,
        OUT=out_features,
        IN_STRIDE=matrices.stride(1),
        OUT_STRIDE=matrices.stride(2),
        BLOCK=BLOCK,
        DEPTH=DEPTH,
        **OPTIONS,
    )


def grouped_wgrad(grad: Tensor, rows: Tensor, ends: Tensor, out: Tensor, accumulate: bool) -> None:
    experts, out_features, in_features = out.shape
    tiles = triton.cdiv(out_features, BLOCK) * triton.cdiv(in_features, BLOCK)
    grouped_wgrad_kernel[tiles, experts](
        grad,
        rows,
        ends,
        out,
        ACCUMULATE=accumulate,
        IN=in_features,
        OUT=out_features,
        BLOCK=BLOCK,
        DEPTH=DEPTH,
        **OPTIONS,
    )
