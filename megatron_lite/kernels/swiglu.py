"""The experts' SwiGLU, times each row's routing weight.

Weighting before the down projection means that its output need not be kept for the weight's gradient.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_lite.kernels.operators import define_kernel

_forward = define_kernel("swiglu(Tensor gate_up, Tensor scales, Tensor(a!) out) -> ()", "swiglu_triton")
_backward = define_kernel(
    "swiglu_backward(Tensor(a!) gate_up, Tensor scales, Tensor(b!) grad, Tensor(c!) out) -> ()", "swiglu_triton"
)


def weighted_swiglu(gate_up: Tensor, scales: Tensor, uses_triton: bool) -> Tensor:
    """Maps [rows, 2 x width], with the gate first, and [rows] to [rows, width]."""
    gate, up = gate_up.chunk(2, dim=1)
    if not uses_triton:
        return F.silu(gate).mul_(up).mul_(scales[:, None])
    _forward(gate_up, scales, out := gate.new_empty(gate.shape))
    return out


def weighted_swiglu_backward(
    gate_up: Tensor, scales: Tensor, grad: Tensor, uses_triton: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the gradients of `gate_up` and `scales`, and the forward result. It overwrites `gate_up` and `grad`."""
    if uses_triton:
        _backward(gate_up, scales, grad, scales_grad := torch.empty_like(scales))
        return gate_up, scales_grad, grad
    gate, up = gate_up.chunk(2, dim=1)
    activated = F.silu(gate)
    result = activated * up
    scales_grad = torch.linalg.vecdot(grad.float(), result.float())
    grad.mul_(scales[:, None])
    torch.ops.aten.silu_backward.grad_input(up.mul_(grad), gate, grad_input=gate)
    torch.mul(grad, activated, out=up)
    return gate_up, scales_grad, result.mul_(scales[:, None])
