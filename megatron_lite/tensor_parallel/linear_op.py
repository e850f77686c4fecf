"""A parallel linear layer's forward and backward, each as one custom operator."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from megatron_lite.kernels.custom_op import define_op, lookup_module, register_module
from megatron_lite.kernels.fp8 import Fp8Matrix
from megatron_lite.sharding.parameters import ShardedModule
from megatron_lite.tensor_parallel.fp8_casts import Fp8Casts
from megatron_lite.tensor_parallel.fp8_op import Fp8Linear
from megatron_lite.tensor_parallel.fp8_wgrad import Wgrads


class ParallelLinearBase(ShardedModule):
    """A layer that multiplies one input by each of its weights, outside autograd and the compiler."""

    output_dtype: torch.dtype | None = None  # by default the input's

    def __init__(self) -> None:
        super().__init__()
        self.weight_names: list[str] = []
        self.handle = register_module(self)
        self.fp8: Fp8Casts | None = None  # if set, the layer multiplies in FP8

    def forward_impl(self, inputs: Tensor, weights: Sequence[Tensor], rows: int) -> list[Tensor]:
        """Returns a new [rows, out] tensor for each weight."""
        raise NotImplementedError

    def backward_impl(
        self, output_grads: Sequence[Tensor], inputs: Tensor, weights: Sequence[Tensor]
    ) -> list[Tensor | None]:
        """Returns the dgrad, and then each wgrad that its `MainGrad` has handed back."""
        raise NotImplementedError

    def fp8_forward_impl(self, inputs: Fp8Matrix, weight: Fp8Matrix, rows: int, like: Tensor) -> Tensor:
        """Returns a new [rows, out] tensor of the dtype of `like`. `weight` is all weights, stacked."""
        raise NotImplementedError

    def fp8_backward_impl(
        self, grad: Fp8Matrix, weight: Fp8Matrix, start_wgrads: Callable[[], Wgrads], rows: int, like: Tensor
    ) -> list[Tensor | None]:
        """Returns what `backward_impl` does, with a dgrad of that many rows. `weight` is transposed: [in, out]."""
        raise NotImplementedError

    def start_wgrads(self, output_grads: Sequence[Tensor], inputs: Tensor) -> Wgrads:
        """Starts any gather that the wgrads need, so that it hides behind the dgrad."""
        raise NotImplementedError

    def apply_weights(self, inputs: Tensor, rows: int) -> tuple[Tensor, ...]:
        weights = [getattr(self, name) for name in self.weight_names]
        returned = [self.main_grads[name].returns_gradient for name in self.weight_names]
        if self.fp8 is not None:
            return Fp8Linear.apply(self.handle, self.fp8, rows, returned, inputs, *weights)
        return _Linear.apply(self.handle, rows, self.output_dtype, returned, inputs, *weights)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Any:
        # Not in the signature: without gradients, the compiler drops `ctx` if a starred parameter takes just two.
        handle, rows, dtype, returned, inputs, *weights = arguments
        ctx.save_for_backward(handle, inputs, *weights)
        ctx.returned = returned
        return tuple(torch.ops.megatron_lite.linear(handle, inputs, weights, rows, dtype))

    @staticmethod
    def backward(ctx: Any, *output_grads: Tensor) -> Any:
        handle, inputs, *weights = ctx.saved_tensors
        grads = torch.ops.megatron_lite.linear_backward(handle, list(output_grads), inputs, weights, ctx.returned)
        input_grad, *weight_grads = grads
        wgrads = [weight_grads.pop(0) if returned else None for returned in ctx.returned]
        return None, None, None, None, input_grad, *wgrads


def _linear(
    handle: Tensor, inputs: Tensor, weights: list[Tensor], rows: int, dtype: torch.dtype | None
) -> list[Tensor]:
    return lookup_module(handle).forward_impl(inputs, weights, rows)


def _linear_shapes(
    handle: Tensor, inputs: Tensor, weights: list[Tensor], rows: int, dtype: torch.dtype | None
) -> list[Tensor]:
    return [inputs.new_empty(rows, weight.shape[0], dtype=dtype) for weight in weights]


def _backward(
    handle: Tensor, output_grads: list[Tensor], inputs: Tensor, weights: list[Tensor], returned: list[bool]
) -> list[Tensor]:
    grads = lookup_module(handle).backward_impl(output_grads, inputs, weights)
    return [grad for grad in grads if grad is not None]


def _backward_shapes(
    handle: Tensor, output_grads: list[Tensor], inputs: Tensor, weights: list[Tensor], returned: list[bool]
) -> list[Tensor]:
    differentiated = [inputs, *(weight for weight, wanted in zip(weights, returned, strict=True) if wanted)]
    return [tensor.new_empty(tensor.shape) for tensor in differentiated]


define_op(
    "linear(Tensor handle, Tensor inputs, Tensor[] weights, SymInt rows, ScalarType? dtype) -> Tensor[]",
    _linear,
    _linear_shapes,
    save_in_selective=True,
)
define_op(
    "linear_backward(Tensor handle, Tensor[] grads, Tensor inputs, Tensor[] weights, bool[] returned) -> Tensor[]",
    _backward,
    _backward_shapes,
)
