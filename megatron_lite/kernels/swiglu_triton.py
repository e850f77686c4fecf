"""The Triton kernels of swiglu.py."""

import triton
import triton.language as tl
from torch import Tensor

BLOCK, WARPS = 1024, 4


@triton.jit
def swiglu_kernel(
    gate_up: tl.tensor, scales: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside, gates = columns < WIDTH, gate_up + row * 2 * WIDTH + columns
    gate, up = tl.load(gates, inside, 0).to(tl.float32), tl.load(gates + WIDTH, inside, 0).to(tl.float32)
    tl.store(out + row * WIDTH + columns, gate * tl.sigmoid(gate) * up * tl.load(scales + row), inside)


@triton.jit
def swiglu_backward_kernel(
    gate_up: tl.tensor,
    scales: tl.tensor,
    grads: tl.tensor,
    scales_grad: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    scale, products = tl.load(scales + row), tl.zeros((BLOCK,), tl.float32)
    for start in range(0, WIDTH, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        inside, gates = columns < WIDTH, gate_up + row * 2 * WIDTH + columns
        gate, up = tl.load(gates, inside, 0).to(tl.float32), tl.load(gates + WIDTH, inside, 0).to(tl.float32)
        grad = tl.load(grads + row * WIDTH + columns, inside, 0).to(tl.float32)
        sigmoid = tl.sigmoid(gate)
        activated = gate * sigmoid
        products += grad * activated * up
        tl.store(gates, grad * scale * up * (sigmoid + activated * (1 - sigmoid)), inside)
        tl.store(gates + WIDTH, grad * scale * activated, inside)
        tl.store(grads + row * WIDTH + columns, activated * up * scale, inside)
    tl.store(scales_grad + row, tl.sum(products))


def swiglu(gate_up: Tensor, scales: Tensor, out: Tensor) -> None:
    rows, width = out.shape
    swiglu_kernel[rows, triton.cdiv(width, BLOCK)](gate_up, scales, out, WIDTH=width, BLOCK=BLOCK, num_warps=WARPS)


def swiglu_backward(gate_up: Tensor, scales: Tensor, grad: Tensor, out: Tensor) -> None:
    rows, width = grad.shape
    swiglu_backward_kernel[(rows,)](gate_up, scales, grad, out, WIDTH=width, BLOCK=BLOCK, num_warps=WARPS)
