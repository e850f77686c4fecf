"""The Triton kernels of swiglu.py. An option that is None is left out when a kernel is compiled."""

import triton
import triton.language as tl
from torch import Tensor

from megatron_lite.config.experts import SWIGLU_ALPHA
from megatron_lite.kernels.operators import launch_options

BLOCK, OPTIONS = 1024, launch_options(warps=4)
ALPHA = tl.constexpr(SWIGLU_ALPHA)


@triton.jit
def load_inputs(
    gate_up: tl.tensor, biases: tl.tensor, experts: tl.tensor, row: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    inside, gates = columns < WIDTH, gate_up + row * 2 * WIDTH + columns
    gate, up = tl.load(gates, inside, 0).to(tl.float32), tl.load(gates + WIDTH, inside, 0).to(tl.float32)
    if biases is not None:
        gate_biases = biases + tl.load(experts + row) * 2 * WIDTH + columns
        gate += tl.load(gate_biases, inside, 0).to(tl.float32)
        up += tl.load(gate_biases + WIDTH, inside, 0).to(tl.float32)
    return gate, up


@triton.jit
def clamped(gate: tl.tensor, up: tl.tensor, LIMIT: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    # Unlike tl.minimum, these keep a NaN, by which the trainer knows to skip the step.
    up = tl.where(up > LIMIT, LIMIT, tl.where(up < -LIMIT, -LIMIT, up))
    return tl.where(gate > LIMIT, LIMIT, gate) * ALPHA, (up + 1) * (1 / ALPHA)


@triton.jit
def swiglu_kernel(
    gate_up: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    biases: tl.tensor,
    experts: tl.tensor,
    LIMIT: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    gate, up = load_inputs(gate_up, biases, experts, row, columns, WIDTH)
    if LIMIT is not None:
        gate, up = clamped(gate, up, LIMIT)
    tl.store(out + row * WIDTH + columns, gate * tl.sigmoid(gate) * up * tl.load(scales + row), columns < WIDTH)


@triton.jit
def swiglu_backward_kernel(
    gate_up: tl.tensor,
    scales: tl.tensor,
    grads: tl.tensor,
    scales_grad: tl.tensor,
    biases: tl.tensor,
    experts: tl.tensor,
    LIMIT: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    scale, products = tl.load(scales + row), tl.zeros((BLOCK,), tl.float32)
    for start in range(0, WIDTH, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        inside, gates = columns < WIDTH, gate_up + row * 2 * WIDTH + columns
        gate, up = load_inputs(gate_up, biases, experts, row, columns, WIDTH)
        gate_scale, up_scale = scale, scale
        if LIMIT is not None:
            gate_scale = tl.where(gate > LIMIT, 0, scale * ALPHA)
            up_scale = tl.where(tl.abs(up) > LIMIT, 0, scale * (1 / ALPHA))
            gate, up = clamped(gate, up, LIMIT)
        grad = tl.load(grads + row * WIDTH + columns, inside, 0).to(tl.float32)
        sigmoid = tl.sigmoid(gate)
        activated = gate * sigmoid
        products += grad * activated * up
        tl.store(gates, grad * gate_scale * up * (sigmoid + activated * (1 - sigmoid)), inside)
        tl.store(gates + WIDTH, grad * up_scale * activated, inside)
        tl.store(grads + row * WIDTH + columns, activated * up * scale, inside)
    tl.store(scales_grad + row, tl.sum(products))


def swiglu(gate_up: Tensor, scales: Tensor, out: Tensor, *options: Tensor | float | None) -> None:
    rows, width = out.shape
    grid = (rows, triton.cdiv(width, BLOCK))
    swiglu_kernel[grid](gate_up, scales, out, *options, WIDTH=width, BLOCK=BLOCK, **OPTIONS)


def swiglu_backward(
    gate_up: Tensor, scales: Tensor, grad: Tensor, out: Tensor, *options: Tensor | float | None
) -> None:
    rows, width = grad.shape
    swiglu_backward_kernel[(rows,)](gate_up, scales, grad, out, *options, WIDTH=width, BLOCK=BLOCK, **OPTIONS)
