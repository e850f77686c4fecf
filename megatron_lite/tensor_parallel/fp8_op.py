"""A parallel linear layer's forward and backward in FP8: casts that the compiler sees, then one custom operator."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from megatron_lite.kernels.custom_op import define_op, lookup_module
from megatron_lite.kernels.fp8 import Fp8Matrix
from megatron_lite.tensor_parallel.fp8_wgrad import start_fp8_wgrads


class Fp8Linear(torch.autograd.Function):
    """A linear layer in FP8. It saves its input in the wgrad's precision, and casts the weights again in backward."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Any:
        handle, casts, rows, returned, inputs, *weights = arguments
        left, right = casts.for_forward(inputs, weights)
        ctx.save_for_backward(handle, *weights, *(left if casts.has_fp8_wgrad else [inputs]))
        ctx.casts, ctx.returned = casts, returned
        product = torch.ops.megatron_lite.fp8_linear(handle, [*left, *right], rows, inputs.dtype)
        widths = [weight.shape[0] for weight in weights]
        if len(weights) == 1:
            return (_without_padding(product, widths[0]),)
        return product[:, : sum(widths)].split(widths, dim=1)

    @staticmethod
    def backward(ctx: Any, *output_grads: Tensor) -> Any:
        handle, *saved = ctx.saved_tensors
        weights, inputs = saved[: len(output_grads)], saved[len(output_grads) :]
        left, right = ctx.casts.for_dgrad(output_grads, weights)
        if ctx.casts.has_fp8_wgrad:
            for_wgrad = [*left.transposed(), *Fp8Matrix(*inputs).transposed()]
        else:
            for_wgrad = [*output_grads, *inputs]
        dgrad, *weight_grads = torch.ops.megatron_lite.fp8_linear_backward(
            handle, [*left, *right], for_wgrad, weights, inputs[0].shape[0], ctx.returned
        )
        wgrads = [weight_grads.pop(0) if returned else None for returned in ctx.returned]
        return None, None, None, None, _without_padding(dgrad, weights[0].shape[1]), *wgrads


def _without_padding(product: Tensor, width: int) -> Tensor:
    return product if product.shape[1] == width else product[:, :width].contiguous()


def _matrices(operands: list[Tensor]) -> tuple[Fp8Matrix, Fp8Matrix]:
    """Rebuilds the left and the right matrix from their values and scales, as an operator takes only tensors."""
    return Fp8Matrix(*operands[:2]), Fp8Matrix(*operands[2:])


def _linear(handle: Tensor, operands: list[Tensor], rows: int, dtype: torch.dtype) -> Tensor:
    left, right = _matrices(operands)
    return lookup_module(handle).fp8_forward_impl(left, right, rows, left.values.new_empty(0, dtype=dtype))


def _linear_shapes(handle: Tensor, operands: list[Tensor], rows: int, dtype: torch.dtype) -> Tensor:
    _, weight = _matrices(operands)
    return weight.values.new_empty(rows, weight.values.shape[0], dtype=dtype)


def _backward(
    handle: Tensor,
    operands: list[Tensor],
    for_wgrad: list[Tensor],
    weights: list[Tensor],
    rows: int,
    returned: list[bool],
) -> list[Tensor]:
    linear = lookup_module(handle)
    if linear.fp8.has_fp8_wgrad:
        main_grads = [linear.main_grads[name] for name in linear.weight_names]
        start_wgrads = partial(
            start_fp8_wgrads, *_matrices(for_wgrad), weights, main_grads, linear.fp8.split_side, linear.group
        )
    else:
        start_wgrads = partial(linear.start_wgrads, for_wgrad[:-1], for_wgrad[-1])
    grads = linear.fp8_backward_impl(*_matrices(operands), start_wgrads, rows, weights[0])
    return [grad for grad in grads if grad is not None]


def _backward_shapes(
    handle: Tensor,
    operands: list[Tensor],
    for_wgrad: list[Tensor],
    weights: list[Tensor],
    rows: int,
    returned: list[bool],
) -> list[Tensor]:
    _, transposed_weight = _matrices(operands)
    dgrad = weights[0].new_empty(rows, transposed_weight.values.shape[0])
    return [
        dgrad,
        *(weight.new_empty(weight.shape) for weight, wanted in zip(weights, returned, strict=True) if wanted),
    ]


define_op(
    "fp8_linear(Tensor handle, Tensor[] operands, SymInt rows, ScalarType dtype) -> Tensor",
    _linear,
    _linear_shapes,
    save_in_selective=True,
)
define_op(
    "fp8_linear_backward(Tensor handle, Tensor[] operands, Tensor[] for_wgrad, Tensor[] weights, SymInt rows, "
    "bool[] returned) -> Tensor[]",
    _backward,
    _backward_shapes,
)
