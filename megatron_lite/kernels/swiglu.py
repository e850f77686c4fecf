"""The experts' SwiGLU, times each row's routing weight.

Weighting before the down projection means that its output need not be kept for the weight's gradient.

gpt-oss clamps the gate from above and `up` on both sides, and computes gate x sigmoid(ALPHA x gate) x (up + 1). That is
the plain SwiGLU of ALPHA x gate and (up + 1) / ALPHA.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_lite.config.experts import SWIGLU_ALPHA as ALPHA
from megatron_lite.kernels.operators import define_kernel

_OPTIONS = "Tensor? biases, Tensor? experts, float? limit"
_forward = define_kernel(f"swiglu(Tensor gate_up, Tensor scales, Tensor(a!) out, {_OPTIONS}) -> ()", "swiglu_triton")
_backward = define_kernel(
    f"swiglu_backward(Tensor(a!) gate_up, Tensor scales, Tensor(b!) grad, Tensor(c!) out, {_OPTIONS}) -> ()",
    "swiglu_triton",
)


class SwigluOptions(NamedTuple):
    biases: Tensor | None  # [experts, 2 x width], which are added to `gate_up` first
    experts: Tensor | None  # [rows]: whose bias each row takes
    limit: float | None  # makes it gpt-oss's


def weighted_swiglu(gate_up: Tensor, scales: Tensor, options: SwigluOptions, uses_triton: bool) -> Tensor:
    """Maps [rows, 2 x width], with the gate first, and [rows] to [rows, width]."""
    if uses_triton:
        _forward(gate_up, scales, out := gate_up.new_empty(len(gate_up), gate_up.shape[1] // 2), *options)
        return out
    gate, up = _clamped(_with_biases(gate_up, options), options.limit).chunk(2, dim=1)
    return F.silu(gate).mul_(up).mul_(scales[:, None]).to(gate_up.dtype)


def weighted_swiglu_backward(
    gate_up: Tensor, scales: Tensor, grad: Tensor, options: SwigluOptions, uses_triton: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the gradients of `gate_up` and `scales`, and the forward result. It overwrites `gate_up` and `grad`."""
    if uses_triton:
        _backward(gate_up, scales, grad, scales_grad := torch.empty_like(scales), *options)
        return gate_up, scales_grad, grad
    biased = _with_biases(gate_up, options)
    inputs = _clamped(biased, options.limit)
    gate, up = inputs.chunk(2, dim=1)
    activated = F.silu(gate)
    result = activated * up
    scales_grad = torch.linalg.vecdot(grad.float(), result.float())
    grad.mul_(scales[:, None])
    # From here on, `inputs` holds their gradients.
    torch.ops.aten.silu_backward.grad_input(up.mul_(grad), gate, grad_input=gate)
    torch.mul(grad, activated, out=up)
    if options.limit:
        unclamped_gate, unclamped_up = biased.chunk(2, dim=1)
        gate.mul_(ALPHA).masked_fill_(unclamped_gate > options.limit, 0)
        up.div_(ALPHA).masked_fill_(unclamped_up.abs() > options.limit, 0)
    return inputs.to(gate_up.dtype), scales_grad, result.mul_(scales[:, None]).to(gate_up.dtype)


def _with_biases(gate_up: Tensor, options: SwigluOptions) -> Tensor:
    """Adds each row's bias in fp32, as the Triton kernel does, so that both clamp the same elements."""
    return gate_up if options.biases is None else options.biases.float()[options.experts].add_(gate_up)


def _clamped(gate_up: Tensor, limit: float | None) -> Tensor:
    if not limit:
        return gate_up
    gate, up = gate_up.float().chunk(2, dim=1)
    return torch.cat([gate.clamp(max=limit).mul_(ALPHA), up.clamp(-limit, limit).add_(1).div_(ALPHA)], dim=1)
