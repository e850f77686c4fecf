"""Hands a narrow activation of all tokens to every tensor-parallel rank, for use with that rank's heads."""

from typing import Any

import torch
from torch import Tensor, nn

from megatron_lite.kernels.custom_op import define_op, lookup_module, register_module
from megatron_lite.tensor_parallel.group import TensorParallelGroup


class GatherTokens(nn.Module):
    """A `ColumnParallelLinear` without its matmul: backward sums the ranks' gradients."""

    def __init__(self, group: TensorParallelGroup) -> None:
        super().__init__()
        self.group, self.handle = group, register_module(self)

    def forward(self, local: Tensor, tokens: int) -> Tensor:
        """Maps [local tokens, width] to [tokens, width]."""
        return _Gather.apply(self.handle, local, tokens) if self.group.size > 1 else local


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, handle: Tensor, local: Tensor, tokens: int) -> Tensor:
        ctx.save_for_backward(handle)
        ctx.local_tokens = local.shape[0]
        return torch.ops.megatron_lite.gather_tokens(handle, local, tokens)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return None, torch.ops.megatron_lite.reduce_tokens(*ctx.saved_tensors, grad, ctx.local_tokens), None


def _gather(handle: Tensor, local: Tensor, rows: int) -> Tensor:
    gathered, gathering = lookup_module(handle).group.gather(local, rows)
    gathering.wait()
    return gathered.clone(memory_format=torch.contiguous_format)  # an operator may not return its input


def _reduce(handle: Tensor, grad: Tensor, rows: int) -> Tensor:
    group = lookup_module(handle).group
    partial_sum = group.new_partial_buffer(grad, *grad.shape)
    partial_sum[: len(grad)] = grad
    local, reducing = group.reduce(partial_sum)
    reducing.wait()
    return local


def _shapes(handle: Tensor, inputs: Tensor, rows: int) -> Tensor:
    return inputs.new_empty(rows, inputs.shape[1])


define_op("gather_tokens(Tensor handle, Tensor local, SymInt rows) -> Tensor", _gather, _shapes, save_in_selective=True)
define_op("reduce_tokens(Tensor handle, Tensor grad, SymInt rows) -> Tensor", _reduce, _shapes)
