"""A parallel linear layer's forward and backward, each as one opaque operator."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from megatron_lite.tensor_parallel.opaque import define_operator, issue_ticket, ticket_holder
from megatron_lite.tensor_parallel.sharding import ShardedModule


class OpaqueLinear(ShardedModule):
    """Multiplies one input by each of its weights."""

    def __init__(self) -> None:
        super().__init__()
        self.weight_names: list[str] = []
        self.ticket = issue_ticket(self)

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
    return ticket_holder(ticket).multiply(inputs, weights, rows)


def _linear_shapes(ticket: Tensor, inputs: Tensor, weights: list[Tensor], rows: int) -> list[Tensor]:
    return [inputs.new_empty(rows, weight.shape[0]) for weight in weights]


def _backward(
    ticket: Tensor, output_grads: list[Tensor], inputs: Tensor, weights: list[Tensor], returned: list[bool]
) -> list[Tensor]:
    grads = ticket_holder(ticket).differentiate(output_grads, inputs, weights)
    return [grad for grad in grads if grad is not None]


def _backward_shapes(
    ticket: Tensor, output_grads: list[Tensor], inputs: Tensor, weights: list[Tensor], returned: list[bool]
) -> list[Tensor]:
    differentiated = [inputs, *(weight for weight, wanted in zip(weights, returned, strict=True) if wanted)]
    return [tensor.new_empty(tensor.shape) for tensor in differentiated]


define_operator(
    "linear(Tensor ticket, Tensor inputs, Tensor[] weights, SymInt rows) -> Tensor[]", _linear, _linear_shapes
)
define_operator(
    "linear_backward(Tensor ticket, Tensor[] grads, Tensor inputs, Tensor[] weights, bool[] returned) -> Tensor[]",
    _backward,
    _backward_shapes,
)
