"""An embedding whose rows are split across ranks."""

from typing import Any, Literal

import torch
from torch import Tensor

from megatron_lite.kernels.gemm import ALIGNMENT, aligned_runs, matmul
from megatron_lite.sharding.parameters import LogicalTensor, ShardedModule, Sharding
from megatron_lite.tensor_parallel.group import TensorParallelGroup
from megatron_lite.utils.ranges import aligned_split_range

TRAINED_ROWS = ".trained_rows"  # follows a table's name


class VocabParallelTable(ShardedModule):
    """This rank's rows of a [vocabulary, hidden] tensor. Two tables of one tensor are tied, on any stages."""

    weight: Tensor
    trained_rows: Tensor
    backward_reads_weights = False
    table_of: Literal["tokens", "positions"] | None = "tokens"

    def __init__(self, table: LogicalTensor, group: TensorParallelGroup) -> None:
        super().__init__()
        self.group = group
        self.ids = aligned_split_range(table.shape[0], group.size, group.rank)
        self.declare("weight", Sharding((table.slice(0, self.ids),), group.this_rank, partial=True))
        self._trained_ids = range(0)  # of a frozen table, those that are trained all the same

    def train_rows_from(self, first: int) -> None:
        """Gives the last rows of a frozen table a parameter of their own, so that no update can touch the others.

        Every rank holds all of it, and so has the same buckets. Each adds the gradients of the rows that it uses.
        """
        table = self.shardings["weight"].slices[0].tensor
        self._trained_ids = range(first, table.shape[0])
        rows = LogicalTensor(table.name + TRAINED_ROWS, (len(self._trained_ids), table.shape[1]))
        self.declare("trained_rows", Sharding((rows.whole(),), self.group.all_ranks, partial=True))

    def refresh_weight(self) -> None:
        """Copies the trained rows into `weight`. Each pass does that first, as ZeRO-3 gathers the old ones anew."""
        local, trained = self._trained_here()
        if local.stop > local.start:
            self.weight.data[local] = self.trained_rows.data[trained]

    def accumulate_wgrad(self, logits_grad: Tensor, inputs: Tensor) -> Tensor | None:
        """Adds the gradient of a head: [tokens, this rank's vocabulary] and [tokens, hidden]."""
        if not self._trained_ids:
            # Deferred, the wgrads would keep all logits alive.
            return self.main_grads["weight"].accumulate_wgrad(logits_grad, inputs, may_defer=False)
        local, trained = self._trained_here()
        if local.stop > local.start:
            spare = local.start % ALIGNMENT  # columns before the trained ones, so that the matmul starts aligned
            columns = logits_grad[:, local.start - spare :]
            values = inputs.new_empty(columns.shape[1], inputs.shape[1], dtype=torch.float32)
            for run in aligned_runs(len(values)):
                matmul(columns[:, run].t(), inputs, values[run])
            rows = torch.arange(trained.start, trained.stop, device=inputs.device)
            self.main_grads["trained_rows"].accumulate_rows(rows, values[spare:], len(self._trained_ids))
        return None

    def accumulate_rows(self, rows: Tensor, values: Tensor) -> Tensor | None:
        """Adds the gradient of an embedding: values[i], which are fp32, go to the local row rows[i]."""
        if not self._trained_ids:
            return self.main_grads["weight"].accumulate_rows(rows, values, len(self.ids))
        count, rows = len(self._trained_ids), rows + (self.ids.start - self._trained_ids.start)
        return self.main_grads["trained_rows"].accumulate_rows(rows % count, values.mul_(rows[:, None] >= 0), count)

    def locate(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        """Returns each id's local row, and whether this rank has it. Other ids get a row that is safe to index."""
        rows = ids - self.ids.start
        safe = rows % len(self.ids)  # spread out, as a GPU adds to one row serially
        return safe, safe == rows

    def _trained_here(self) -> tuple[slice, slice]:
        """Returns this rank's trained rows, as a part of `weight` and as a part of `trained_rows`."""
        ids, trained = self.ids, self._trained_ids
        start = max(ids.start, trained.start)
        stop = max(start, min(ids.stop, trained.stop))
        return slice(start - ids.start, stop - ids.start), slice(start - trained.start, stop - trained.start)


class VocabParallelEmbedding(VocabParallelTable):
    def forward(self, ids: Tensor) -> Tensor:
        """Maps ids, [batch, sequence], to [local tokens, hidden]."""
        self.refresh_weight()
        return _Lookup.apply(self, ids.flatten(), self.trained_rows if self._trained_ids else self.weight)


class _Lookup(torch.autograd.Function):
    """An embedding lookup whose backward touches only the rows that were used, and builds no dense gradient."""

    @staticmethod
    def forward(ctx: Any, layer: VocabParallelEmbedding, ids: Tensor, trained: Tensor) -> Tensor:
        """`trained` is the parameter that gets the gradient."""
        weight, (rows, is_here) = layer.weight, layer.locate(ids)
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
        weight_grad = layer.accumulate_rows(rows, values)
        return None, None, None if weight_grad is None else weight_grad.to(grad.dtype)
