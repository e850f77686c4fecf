"""A sum over ranks inside a layer, which can be compiled and differentiated."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from megatron_lite.distributed.backends import SUM, ReduceOp
from megatron_lite.distributed.collectives import all_reduce
from megatron_lite.distributed.mesh import Group
from megatron_lite.kernels.custom_op import define_op, lookup_module, register_module
from megatron_lite.tensor_parallel.group import TensorParallelGroup


class AllReduce(nn.Module):
    """Sums a small tensor over each group in turn. Each rank uses the sum in its own way, so backward sums too."""

    def __init__(self, groups: Sequence[Group], op: ReduceOp = SUM) -> None:
        """With `MAX` in place of the sum, it cannot be differentiated."""
        super().__init__()
        self.op = op
        self.groups = [group for group in groups if group.size > 1]
        self.is_needed = bool(self.groups)
        self.handle = register_module(self)

    @staticmethod
    def over_sample(group: TensorParallelGroup) -> "AllReduce":
        """Sums over the ranks that hold different tokens of the same samples between layers."""
        return AllReduce([group, group.mesh.cp] if group.sequence_parallel else [group.mesh.cp])

    def forward(self, term: Tensor) -> Tensor:
        return _AllReduce.apply(self.handle, term) if self.is_needed else term


class _AllReduce(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, handle: Tensor, term: Tensor) -> Tensor:
        ctx.save_for_backward(handle)
        return torch.ops.megatron_lite.all_reduce(handle, term)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return None, torch.ops.megatron_lite.all_reduce(*ctx.saved_tensors, grad)


def _all_reduce(handle: Tensor, term: Tensor) -> Tensor:
    total = term.clone(memory_format=torch.contiguous_format)
    module = lookup_module(handle)
    for group in module.groups:
        all_reduce(total, group, module.op).wait()
    return total


define_op(
    "all_reduce(Tensor handle, Tensor term) -> Tensor",
    _all_reduce,
    lambda handle, term: term.new_empty(term.shape),
    save_in_selective=True,
)
