"""A parallel linear layer's forward and backward in FP8: casts that the compiler sees, then one custom operator."""

from typing import Any

import torch
from torch import Tensor

from megatron_lite.kernels.custom_op import define_op, lookup_module
from megatron_lite.kernels.fp8 import Fp8Matrix


class Fp8Linear(torch.autograd.Function):
    """Keeps for backward only what a layer without FP8 keeps, as the wgrad takes the input unrounded."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Any:
        handle, casts, rows, returned, inputs, *weights = arguments
        ctx.save_for_backward(handle, inputs, *weights)
        ctx.casts, ctx.returned = casts, returned
        left, right = casts.for_forward(inputs, weights)
        product = torch.ops.megatron_lite.fp8_linear(handle, [*left, *right], rows, inputs.dtype)
        widths = [weight.shape[0] for weight in weights]
        if len(weights) == 1:
            return (_without_padding(product, widths[0]),)
        return product[:, : sum(widths)].split(widths, dim=1)

    @staticmethod
    def backward(ctx: Any, *output_grads: Tensor) -> Any:
        handle, inputs, *weights = ctx.saved_tensors
        left, right = ctx.casts.for_dgrad(output_grads, weights)
        dgrad, *weight_grads = torch.ops.megatron_lite.fp8_linear_backward(
            handle, [*left, *right], list(output_grads), inputs, ctx.returned
        )
        wgrads = [weight_grads.pop(0) if returned else None for returned in ctx.returned]
        return None, None, None, None, _without_padding(dgrad, inputs.shape[1]), *wgrads


def _without_padding(product: Tensor, width: int) -> Tensor:
    return product if product.shape[1] == width else product[:, :width].contiguous()


def _matrices(operands: list[Tensor]) -> tuple[Fp8Matrix, Fp8Matrix]:
    """An operator takes only tensors: the values and the scales of its left operand, and then those of its right."""
    return Fp8Matrix(*operands[:2]), Fp8Matrix(*operands[2:])


def _linear(handle: Tensor, operands: list[Tensor], rows: int, dtype: torch.dtype) -> Tensor:
    left, right = _matrices(operands)
    return lookup_module(handle).fp8_forward_impl(left, right, rows, left.values.new_empty(0, dtype=dtype))


def _linear_shapes(handle: Tensor, operands: list[Tensor], rows: int, dtype: torch.dtype) -> Tensor:
    _, weight = _matrices(operands)
    return weight.values.new_empty(rows, weight.values.shape[0], dtype=dtype)


def _backward(
    handle: Tensor, operands: list[Tensor], output_grads: list[Tensor], inputs: Tensor, returned: list[bool]
) -> list[Tensor]:
    grads = lookup_module(handle).fp8_backward_impl(*_matrices(operands), output_grads, inputs)
    return [grad for grad in grads if grad is not None]


def _backward_shapes(
    handle: Tensor, operands: list[Tensor], output_grads: list[Tensor], inputs: Tensor, returned: list[bool]
) -> list[Tensor]:
    _, transposed_weight = _matrices(operands)
    heights = [grad.shape[1] for grad, wanted in zip(output_grads, returned, strict=True) if wanted]
    dgrad = inputs.new_empty(inputs.shape[0], transposed_weight.values.shape[0])
    return [dgrad, *(inputs.new_empty(height, inputs.shape[1]) for height in heights)]


define_op(
    "fp8_linear(Tensor handle, Tensor[] operands, SymInt rows, ScalarType dtype) -> Tensor",
    _linear,
    _linear_shapes,
    save_in_selective=True,
)
define_op(
    "fp8_linear_backward(Tensor handle, Tensor[] operands, Tensor[] grads, Tensor inputs, bool[] returned) -> Tensor[]",
    _backward,
    _backward_shapes,
)
