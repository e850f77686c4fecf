"""A parallel linear layer's forward and backward, each as one operator that torch.compile does not look into.

Inside them the same eager code runs whether or not the block is compiled, so it may overlap collectives with matmuls,
write into gradient buffers and defer work. The compiler fuses what lies between the operators. An operator can take
only tensors and numbers, so it finds its layer through a ticket: a tensor, as a number would be compiled in and each
layer would need a graph of its own.
"""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from megatron_lite.tensor_parallel.sharding import ShardedModule

_layers_by_ticket: weakref.WeakValueDictionary[int, "OpaqueLinear"] = weakref.WeakValueDictionary()


class OpaqueLinear(ShardedModule):
    """Multiplies one input by each of its weights."""

    def __init__(self) -> None:
        super().__init__()
        self.weight_names: list[str] = []
        self.ticket = torch.tensor([id(self)], device="cpu")
        _layers_by_ticket[id(self)] = self

    def multiply(self, inputs: Tensor, weights: Sequence[Tensor], rows: int) -> list[Tensor]:
        """One new [rows, out] tensor for each weight."""
        raise NotImplementedError

    def differentiate(
        self, output_grads: Sequence[Tensor], inputs: Tensor, weights: Sequence[Tensor]
    ) -> list[Tensor | None]:
        """The input's gradient, then what each weight's sink returned."""
        raise NotImplementedError

    def products(self, inputs: Tensor, rows: int) -> tuple[Tensor, ...]:
        weights = [getattr(self, name) for name in self.weight_names]
        returned = [self.sinks[name].returns_gradient for name in self.weight_names]
        return _Linear.apply(self.ticket, rows, returned, inputs, *weights)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ticket: Tensor, rows: int, returned: list[bool], inputs: Tensor, *weights: Tensor) -> Any:
        ctx.save_for_backward(ticket, inputs, *weights)
        ctx.returned = returned
        return tuple(torch.ops.megatron_lite.linear(ticket, inputs, list(weights), rows))

    @staticmethod
    def backward(ctx: Any, *output_grads: Tensor) -> Any:
        ticket, inputs, *weights = ctx.saved_tensors
        grads = torch.ops.megatron_lite.linear_backward(ticket, list(output_grads), inputs, weights, ctx.returned)
        input_grad, *weight_grads = grads
        return None, None, None, input_grad, *[weight_grads.pop(0) if returned else None for returned in ctx.returned]


def _linear(ticket: Tensor, inputs: Tensor, weights: list[Tensor], rows: int) -> list[Tensor]:
    return _layers_by_ticket[int(ticket)].multiply(inputs, weights, rows)


def _linear_shapes(ticket: Tensor, inputs: Tensor, weights: list[Tensor], rows: int) -> list[Tensor]:
    return [inputs.new_empty(rows, weight.shape[0]) for weight in weights]


def _backward(
    ticket: Tensor, output_grads: list[Tensor], inputs: Tensor, weights: list[Tensor], returned: list[bool]
) -> list[Tensor]:
    grads = _layers_by_ticket[int(ticket)].differentiate(output_grads, inputs, weights)
    return [grad for grad in grads if grad is not None]


def _backward_shapes(
    ticket: Tensor, output_grads: list[Tensor], inputs: Tensor, weights: list[Tensor], returned: list[bool]
) -> list[Tensor]:
    differentiated = [inputs, *(weight for weight, wanted in zip(weights, returned, strict=True) if wanted)]
    return [tensor.new_empty(tensor.shape) for tensor in differentiated]


# torch.library.custom_op would import the whole compiler on its first call, also in runs that compile nothing.
_library = torch.library.Library("megatron_lite", "DEF")
_library.define("linear(Tensor ticket, Tensor inputs, Tensor[] weights, SymInt rows) -> Tensor[]")
_library.define(
    "linear_backward(Tensor ticket, Tensor[] grads, Tensor inputs, Tensor[] weights, bool[] returned) -> Tensor[]"
)
_library.impl("linear", _linear, "CompositeExplicitAutograd")
_library.impl("linear_backward", _backward, "CompositeExplicitAutograd")
torch.library.register_fake("megatron_lite::linear", _linear_shapes, lib=_library)
torch.library.register_fake("megatron_lite::linear_backward", _backward_shapes, lib=_library)
