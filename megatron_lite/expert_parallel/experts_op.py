"""The experts' forward and backward, each as one custom operator.

What forward keeps has shapes that depend on the routing, so the compiler is not shown it. It sees a key instead: a
small tensor on the host, which autograd saves or recomputes like any other, and with which the kept tensors are freed.
"""

import weakref
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from megatron_lite.kernels.custom_op import define_op, lookup_module

_kept: weakref.WeakKeyDictionary[UntypedStorage, Any] = weakref.WeakKeyDictionary()


def apply_experts(handle: Tensor, hidden: Tensor, weights: Tensor, choices: Tensor, *parameters: Tensor) -> Tensor:
    """Runs `forward_impl` of the module with that handle, and later its `backward_impl`."""
    return _Experts.apply(handle, hidden, weights, choices, *parameters)


class _Experts(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, handle: Tensor, hidden: Tensor, weights: Tensor, choices: Tensor, *parameters: Tensor
    ) -> Tensor:
        output, key = torch.ops.megatron_lite.experts(handle, hidden, weights, choices, list(parameters))
        ctx.save_for_backward(handle, key, hidden, *parameters)
        ctx.top_k = weights.shape[1]
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        handle, key, hidden, *parameters = ctx.saved_tensors
        dgrad, weights_grad = torch.ops.megatron_lite.experts_backward(grad, handle, key, hidden, parameters, ctx.top_k)
        return None, dgrad, weights_grad, None, *[None] * len(parameters)


def _forward(handle: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
    output, kept = lookup_module(handle).forward_impl(*arguments)
    key = torch.zeros_like(handle)
    _kept[key.untyped_storage()] = kept
    return output, key


def _forward_shapes(handle: Tensor, hidden: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    return hidden.new_empty(hidden.shape), torch.empty_like(handle)


def _backward(
    grad: Tensor, handle: Tensor, key: Tensor, hidden: Tensor, parameters: list[Tensor], top_k: int
) -> tuple[Tensor, Tensor]:
    return lookup_module(handle).backward_impl(grad, hidden, parameters, _kept.pop(key.untyped_storage()), top_k)


def _backward_shapes(
    grad: Tensor, handle: Tensor, key: Tensor, hidden: Tensor, parameters: list[Tensor], top_k: int
) -> tuple[Tensor, Tensor]:
    return grad.new_empty(grad.shape), grad.new_empty(grad.shape[0], top_k, dtype=torch.float32)


define_op(
    "experts(Tensor handle, Tensor hidden, Tensor weights, Tensor choices, Tensor[] parameters) -> (Tensor, Tensor)",
    _forward,
    _forward_shapes,
    save_in_selective=True,
)
define_op(
    "experts_backward(Tensor grad, Tensor handle, Tensor key, Tensor hidden, Tensor[] parameters, int top_k)"
    " -> (Tensor, Tensor)",
    _backward,
    _backward_shapes,
)
