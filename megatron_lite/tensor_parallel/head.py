"""The output layer fused with cross-entropy. Logits exist only a chunk of tokens by a slice of vocabulary at a time."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from megatron_lite.data.samples import IGNORED_LABEL
from megatron_lite.distributed.collectives import gather_rows
from megatron_lite.distributed.pending import Pending
from megatron_lite.kernels.cross_entropy import choose_softmax
from megatron_lite.kernels.gemm import ALIGNMENT, aligned_runs, multiply
from megatron_lite.tensor_parallel.embedding import VocabParallelTable
from megatron_lite.tensor_parallel.group import TensorParallelGroup
from megatron_lite.tensor_parallel.sharding import LogicalTensor
from megatron_lite.tensor_parallel.splits import aligned_share

# Each chunk reads and writes the whole fp32 weight gradient, which a GPU hides only behind a large matmul.
_CPU_LOGITS_PER_CHUNK, _GPU_LOGITS_PER_CHUNK = 2**24, 2**29


class VocabParallelHead(VocabParallelTable):
    def __init__(
        self, table: LogicalTensor, group: TensorParallelGroup, *, logits_per_chunk: int | None = None
    ) -> None:
        super().__init__(table, group)
        self._widest_share = len(aligned_share(table.shape[0], group.size, 0))
        self._logits_per_chunk = logits_per_chunk
        self.uses_triton = False

    def forward(self, hidden: Tensor, labels: Tensor, token_weight: float) -> tuple[Tensor, Tensor]:
        """[held rows, hidden] and [batch, sequence] -> token_weight x the summed loss, and the labels predicted.

        Gradients are computed here, while the logits exist, and the weight's may reach its buffer at once.
        So scale the loss through `token_weight`, never afterwards.
        """
        if torch.is_grad_enabled():
            return _FusedLoss.apply(self, labels.flatten(), token_weight, hidden, self.weight)
        return self.loss_and_gradients(hidden, labels.flatten(), token_weight, differentiate=False)[:2]

    def logits(self, hidden: Tensor, tokens: int, rows: Tensor | None = None) -> Tensor:
        """[held rows, hidden] -> [tokens, this rank's vocabulary], or just `rows` of that, without a gradient."""
        whole, gathering = self.group.gather(hidden.detach(), tokens)
        gathering.wait()
        return multiply(whole if rows is None else whole[rows], self.weight.detach().t())

    def loss_and_gradients(
        self, hidden: Tensor, labels: Tensor, token_weight: float, differentiate: bool
    ) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
        tokens, weight = len(labels), self.weight.detach()
        whole, arrivals = self.group.pipelined_gather(hidden.detach(), tokens, self._widest_share * self.group.size)
        columns, is_here = self.locate(labels)
        predicted = labels != IGNORED_LABEL
        weights = predicted.float() * token_weight
        losses, softmax = torch.empty_like(weights), choose_softmax(weight, self.uses_triton)
        term = self.group.new_term(hidden, tokens, hidden.shape[1]) if differentiate else None
        hidden_grad, reducing, weight_grad = None, Pending(), None
        for chunk in self._chunks(tokens):
            logits = self._padded_logits(whole, chunk, [chunk] if chunk.start else arrivals)
            column, here = columns[chunk, None], is_here[chunk, None]
            label_logit = logits.gather(1, column).float() * here
            log_sum, largest = softmax.log_sum_exp(logits)
            shares = gather_rows(torch.cat([log_sum, label_logit, largest], dim=1), self.group)
            log_total, label_logit = shares[:, :, 0].logsumexp(0), shares[:, :, 1].sum(0)
            torch.sub(log_total, label_logit, out=losses[chunk])
            predicted[chunk].logical_and_(label_logit >= shares[:, :, 2].amax(0))
            if term is not None:
                softmax.overwrite_with_gradient(logits, largest, log_total[:, None], weights[chunk, None], column, here)
                for run in aligned_runs(len(weight)):
                    multiply(logits[:, run], weight[run], term[chunk], accumulate=run.start > 0)
                if chunk.stop == tokens:  # the sum hides behind the last wgrad
                    hidden_grad, reducing = self.group.reduce(term)
                if (returned := self.sinks["weight"].add_product(logits[:, : len(weight)], whole[chunk])) is not None:
                    weight_grad = returned if weight_grad is None else weight_grad.float().add_(returned)
            del logits  # before the next chunk's are allocated
        reducing.wait()
        return (losses * weights).sum(), predicted.sum(), hidden_grad, weight_grad

    def _padded_logits(self, whole: Tensor, chunk: slice, arrivals: Iterable[slice]) -> Tensor:
        """[chunk, this rank's vocabulary], with columns of -inf up to an aligned width."""
        weight = self.weight.detach()
        logits = whole.new_empty(chunk.stop - chunk.start, -(-len(weight) // ALIGNMENT) * ALIGNMENT)
        if logits.shape[1] > len(weight):
            logits[:, len(weight) :].fill_(-torch.inf)
        for arrived in arrivals:
            start, stop = max(arrived.start, chunk.start), min(arrived.stop, chunk.stop)
            if start < stop:
                for run in aligned_runs(len(weight)):
                    multiply(whole[start:stop], weight[run].t(), logits[start - chunk.start : stop - chunk.start, run])
        return logits

    def _chunks(self, tokens: int) -> list[slice]:
        """The same on every rank, as each chunk has a collective."""
        size = tokens_per_chunk(tokens, self._widest_share, self.weight.device.type, self._logits_per_chunk)
        return [slice(start, min(start + size, tokens)) for start in range(0, tokens, size)]


def tokens_per_chunk(tokens: int, width: int, device: str, budget: int | None = None) -> int:
    budget = budget or (_CPU_LOGITS_PER_CHUNK if device == "cpu" else _GPU_LOGITS_PER_CHUNK)
    count = -(-tokens // max(1, budget // width))
    return -(-tokens // count)


class _FusedLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, head: VocabParallelHead, labels: Tensor, token_weight: float, hidden: Tensor, weight: Tensor
    ) -> tuple[Tensor, Tensor]:
        loss, predicted, hidden_grad, weight_grad = head.loss_and_gradients(
            hidden, labels, token_weight, differentiate=True
        )
        ctx.save_for_backward(hidden_grad, weight_grad)
        return loss, predicted

    @staticmethod
    def backward(ctx: Any, *unused: Tensor) -> Any:
        return None, None, None, *ctx.saved_tensors
