"""An embedding whose rows are split across ranks."""

from typing import Any, Literal

import torch
from torch import Tensor

from megatron_lite.sharding.parameters import LogicalTensor, ShardedModule, Sharding
from megatron_lite.tensor_parallel.group import TensorParallelGroup
from megatron_lite.utils.ranges import aligned_split_range


class VocabParallelTable(ShardedModule):
    """This rank's rows of a [vocabulary, hidden] tensor. Two tables of one tensor are tied, on any stages."""

    weight: Tensor
    backward_reads_weights = False
    table_of: Literal["tokens", "positions"] | None = "tokens"

    def __init__(self, table: LogicalTensor, group: TensorParallelGroup) -> None:
        super().__init__()
        self.group = group
        self.ids = aligned_split_range(table.shape[0], group.size, group.rank)
        self.declare("weight", Sharding((table.slice(0, self.ids),), group.this_rank, partial=True))

    def locate(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        """Returns each id's local row, and whether this rank has it. Other ids get a row that is safe to index."""
        rows = ids - self.ids.start
        safe = rows % len(self.ids)  # spread out, as a GPU adds to one row serially
        return safe, safe == rows


class VocabParallelEmbedding(VocabParallelTable):
    def forward(self, ids: Tensor) -> Tensor:
        """Maps ids, [batch, sequence], to [local tokens, hidden]."""
        return _Lookup.apply(self, ids.flatten(), self.weight)


class _Lookup(torch.autograd.Function):
    """An embedding lookup whose backward touches only the rows that were used, and builds no dense gradient."""

    @staticmethod
    def forward(ctx: Any, layer: VocabParallelEmbedding, ids: Tensor, weight: Tensor) -> Tensor:
        rows, is_here = layer.locate(ids)
        ctx.layer = layer
        ctx.save_for_backward(rows, is_here)

        def look_up(run: slice, out: Tensor) -> None:
            torch.index_select(weight, 0, rows[run], out=out)
            out.mul_(is_here[run, None])

        hidden, reducing = layer.group.pipelined_reduce(look_up, weight, len(ids), weight.shape[1])
        reducing.wait()
        return hidden

    @staticmethod
    def backward(ctx: Any, hidden_grad: Tensor) -> Any:
        layer, (rows, is_here) = ctx.layer, ctx.saved_tensors
        grad, arrivals = layer.group.pipelined_gather(hidden_grad, len(rows), hidden_grad.shape[1])
        values = grad.new_empty(grad.shape, dtype=torch.float32)
        for run in arrivals:
            torch.mul(grad[run], is_here[run, None], out=values[run])
        weight_grad = layer.main_grads["weight"].accumulate_rows(rows, values, len(layer.ids))
        return None, None, None if weight_grad is None else weight_grad.to(grad.dtype)
