"""The output layer fused with cross-entropy. Logits exist only a chunk of tokens by a slice of vocabulary at a time."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from megatron_lite.data.samples import IGNORED_LABEL
from megatron_lite.distributed.collectives import all_gather_stack
from megatron_lite.kernels.cross_entropy import Softmax, choose_softmax
from megatron_lite.kernels.gemm import ALIGNMENT, aligned_runs, matmul
from megatron_lite.sharding.parameters import LogicalTensor
from megatron_lite.tensor_parallel.embedding import VocabParallelTable
from megatron_lite.tensor_parallel.group import TensorParallelGroup
from megatron_lite.utils.errors import require
from megatron_lite.utils.ranges import aligned_split_range

# Each chunk reads and writes the whole fp32 weight gradient, which a GPU hides only behind a large matmul.
_CPU_LOGITS_PER_CHUNK, _GPU_LOGITS_PER_CHUNK = 2**24, 2**29


class ZLoss:
    """Makes a head add `coefficient` x logsumexp(logits)^2 to each label's loss, in the gradients alone.

    The head still returns the cross-entropy, and leaves the squares' weighted sum over its local tokens here.
    """

    def __init__(self, coefficient: float) -> None:
        self.coefficient = coefficient
        self.sums: list[Tensor] = []

    def take_sums(self) -> list[Tensor]:
        sums, self.sums = self.sums, []
        return sums


class VocabParallelHead(VocabParallelTable):
    """The output layer, split by vocabulary. It gives losses and their gradients without gathering any logits."""

    def __init__(
        self,
        table: LogicalTensor,
        group: TensorParallelGroup,
        *,
        logits_per_chunk: int | None = None,
        softcap: float | None = None,
    ) -> None:
        """With a `softcap`, a logit is softcap x tanh(product / softcap)."""
        super().__init__(table, group)
        self.softcap = softcap
        self._widest_shard = len(aligned_split_range(table.shape[0], group.size, 0))
        self._logits_per_chunk = logits_per_chunk
        self._has_checked_scale = False
        self.uses_triton = False
        self.z_loss: ZLoss | None = None

    def forward(self, hidden: Tensor, labels: Tensor, token_weight: float) -> tuple[Tensor, Tensor]:
        """Returns `token_weight` times the summed cross-entropy, and the count of labels that it predicted.

        `hidden` is [local tokens, hidden] and `labels` [batch, sequence]. The gradients are computed here, while the
        logits exist, so the loss can be scaled only through `token_weight`.
        """
        if torch.is_grad_enabled():
            return _FusedLoss.apply(self, labels.flatten(), token_weight, hidden, self.weight)
        return self.loss_and_gradients(hidden, labels.flatten(), token_weight, differentiate=False)[:2]

    def token_scores(self, hidden: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Returns each local token's log-probability of its label and its log-sum-exp, or zeros if it has no label.

        Both are differentiable. Backward computes the logits again, so it needs `backward_reads_weights`.
        """
        assert self.backward_reads_weights
        return _TokenScores.apply(self, labels.flatten(), hidden, self.weight)

    def logits(self, hidden: Tensor, tokens: int, rows: Tensor | None = None) -> Tensor:
        """Returns [tokens, this rank's vocabulary], or just `rows` of that, without a gradient."""
        self.refresh_weight()
        gathered, gathering = self.group.gather(hidden.detach(), tokens)
        gathering.wait()
        return self._cap(matmul(gathered if rows is None else gathered[rows], self.weight.detach().t()))

    def label_scores(self, hidden: Tensor, tokens: int, rows: Tensor, labels: Tensor) -> Tensor:
        """Returns [labels, 2]: each label's log-probability, and 1 if it is the likeliest token. It has no gradient.

        labels[i] follows the token rows[i], so a token may have several labels, and one without costs nothing.
        """
        self.refresh_weight()
        gathered, gathering = self.group.gather(hidden.detach(), tokens)
        gathering.wait()
        inputs, (columns, is_here) = gathered[rows], self.locate(labels)
        softmax = choose_softmax(self.weight, self.uses_triton)
        scores = hidden.new_empty(len(labels), 2, dtype=torch.float32)
        size = tokens_per_chunk(max(1, len(labels)), self._widest_shard, hidden.device.type, self._logits_per_chunk)
        for start in range(0, len(labels), size):
            chunk = slice(start, min(start + size, len(labels)))
            log_total, label_logit, rival = self._over_vocabulary(
                softmax, self._padded_logits(inputs, chunk, [chunk]), columns[chunk, None], is_here[chunk, None]
            )
            scores[chunk, 0], scores[chunk, 1] = label_logit - log_total, label_logit > rival
        return scores

    def loss_and_gradients(
        self, hidden: Tensor, labels: Tensor, token_weight: float, differentiate: bool
    ) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
        """Returns the two results of `forward`, the dgrad, and the wgrad if the `MainGrad` hands it back."""
        columns, is_here = self.locate(labels)
        is_predicted = labels != IGNORED_LABEL
        weights = is_predicted.float() * token_weight
        losses, log_totals = torch.empty_like(weights), []
        softmax = choose_softmax(self.weight, self.uses_triton)
        gradients = _Gradients(self, hidden, len(labels)) if differentiate else None
        for chunk, inputs, compute_logits in self._chunks(hidden, len(labels)):
            logits = compute_logits()
            slopes = self._cap_slopes(logits) if gradients else None
            column, here = columns[chunk, None], is_here[chunk, None]
            log_total, label_logit, rival = self._over_vocabulary(softmax, logits, column, here)
            torch.sub(log_total, label_logit, out=losses[chunk])
            is_predicted[chunk].logical_and_(label_logit > rival)
            if self.z_loss:
                log_totals.append(log_total)
            if gradients:
                label_weights = softmax_weights = weights[chunk, None]
                if self.z_loss:  # its gradient is 2 x coefficient x logsumexp x softmax
                    softmax_weights = label_weights * (1 + 2 * self.z_loss.coefficient * log_total[:, None])
                softmax.overwrite_with_gradient(
                    logits, log_total[:, None], softmax_weights, label_weights, column, here
                )
                gradients.add(chunk, logits, inputs, slopes)
            del logits, slopes  # before the next chunk's are allocated
        dgrad, wgrad = gradients.finish() if gradients else (None, None)
        if self.z_loss:
            self.z_loss.sums.append(self.group.local_part(torch.cat(log_totals).square_().mul_(weights)).sum())
        return (losses * weights).sum(), is_predicted.sum(), dgrad, wgrad

    def scores_forward(self, hidden: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the label's logit and the log-sum-exp of all tokens."""
        columns, is_here = self.locate(labels)
        softmax = choose_softmax(self.weight, self.uses_triton)
        results = [
            self._over_vocabulary(softmax, compute_logits(), columns[chunk, None], is_here[chunk, None])
            for chunk, _, compute_logits in self._chunks(hidden, len(labels))
        ]
        log_totals, label_logits, _ = zip(*results, strict=True)
        return torch.cat(label_logits), torch.cat(log_totals)

    def scores_backward(
        self, hidden: Tensor, labels: Tensor, log_totals: Tensor, log_prob_grad: Tensor, log_total_grad: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        """Returns the dgrad and the wgrad.

        All arguments but `hidden` cover every token, and not just the local ones.
        """
        columns, is_here = self.locate(labels)
        softmax = choose_softmax(self.weight, self.uses_triton, runs_both_passes=False)
        gradients = _Gradients(self, hidden, len(labels))
        weights, label_weights = (log_total_grad - log_prob_grad)[:, None], -log_prob_grad[:, None]
        for chunk, inputs, compute_logits in self._chunks(hidden, len(labels)):
            logits = compute_logits()
            slopes = self._cap_slopes(logits)
            column, here = columns[chunk, None], is_here[chunk, None]
            softmax.overwrite_with_gradient(
                logits, log_totals[chunk, None], weights[chunk], label_weights[chunk], column, here
            )
            gradients.add(chunk, logits, inputs, slopes)
            del logits, slopes
        return gradients.finish()

    def require_unscaled(self, loss_grad: Tensor) -> None:
        """Refuses a loss that was scaled after `forward`. On a GPU that waits for the device, so it looks only once."""
        if loss_grad.is_cpu or not (self._has_checked_scale or loss_grad.is_meta):
            self._has_checked_scale = True
            require(
                loss_grad.item() == 1,
                f"The head's loss was scaled by {loss_grad.item():g} after its gradients had been computed. Scale its "
                "argument instead, as in head(hidden, labels, 0.5 * batch.token_weight).",
            )

    def _over_vocabulary(
        self, softmax: Softmax, logits: Tensor, column: Tensor, here: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the log-sum-exp, the label's logit and the largest other logit, over all ranks' vocabulary."""
        label_logit = logits.gather(1, column).float() * here
        log_sum, rival = softmax.log_sum_exp(logits, column, here)
        by_rank = all_gather_stack(torch.cat([log_sum, label_logit, rival], dim=1), self.group)
        log_sums, label_logits, rivals = by_rank.unbind(2)
        return log_sums.logsumexp(0), label_logits.sum(0), rivals.amax(0)

    def _chunks(self, hidden: Tensor, tokens: int) -> Iterator[tuple[slice, Tensor, Callable[[], Tensor]]]:
        """Yields each chunk of tokens with its inputs, which are valid once its logits have been computed."""
        self.refresh_weight()
        gathered, arrivals = self.group.pipelined_gather(hidden.detach(), tokens, self._widest_shard * self.group.size)
        # The size is the same on every rank, as each chunk has a collective.
        width = self._widest_shard * (2 if self.softcap else 1)  # the cap's slopes take as much room again
        size = tokens_per_chunk(tokens, width, self.weight.device.type, self._logits_per_chunk)
        for start in range(0, tokens, size):
            chunk = slice(start, min(start + size, tokens))
            ready = arrivals if start == 0 else [chunk]  # the first chunk waits for the whole gather
            yield chunk, gathered[chunk], partial(self._padded_logits, gathered, chunk, ready)

    def _padded_logits(self, gathered: Tensor, chunk: slice, arrivals: Iterable[slice]) -> Tensor:
        """Returns [chunk, this rank's vocabulary], with columns of -inf up to an aligned width."""
        weight = self.weight.detach()
        logits = gathered.new_empty(chunk.stop - chunk.start, -(-len(weight) // ALIGNMENT) * ALIGNMENT)
        if logits.shape[1] > len(weight):
            logits[:, len(weight) :].fill_(-torch.inf)
        for arrived in arrivals:
            start, stop = max(arrived.start, chunk.start), min(arrived.stop, chunk.stop)
            if start < stop:
                for run in aligned_runs(len(weight)):
                    matmul(gathered[start:stop], weight[run].t(), logits[start - chunk.start : stop - chunk.start, run])
        self._cap(logits[:, : len(weight)])
        return logits

    def _cap(self, products: Tensor) -> Tensor:
        """Applies the soft cap in place."""
        return products.div_(self.softcap).tanh_().mul_(self.softcap) if self.softcap else products

    def _cap_slopes(self, logits: Tensor) -> Tensor | None:
        """Returns the soft cap's derivatives, which must be taken before the softmax overwrites the logits."""
        return (logits[:, : len(self.weight)] / self.softcap).square_().neg_().add_(1) if self.softcap else None


def tokens_per_chunk(tokens: int, width: int, device: str, budget: int | None = None) -> int:
    """Returns the size of near-equal chunks whose logits, `width` for each token, fit in the budget."""
    budget = budget or (_CPU_LOGITS_PER_CHUNK if device == "cpu" else _GPU_LOGITS_PER_CHUNK)
    count = -(-tokens // max(1, budget // width))
    return -(-tokens // count)


class _Gradients:
    """Turns the gradients of a head's logits, chunk by chunk, into its dgrad and its wgrad."""

    def __init__(self, head: VocabParallelHead, hidden: Tensor, tokens: int) -> None:
        self._head, self._tokens = head, tokens
        self._partial_dgrad = head.group.new_partial_buffer(hidden, tokens, hidden.shape[1])
        self._wgrad: Tensor | None = None

    def add(self, chunk: slice, logits_grad: Tensor, inputs: Tensor, cap_slopes: Tensor | None) -> None:
        weight = self._head.weight.detach()
        if cap_slopes is not None:
            logits_grad[:, : len(weight)].mul_(cap_slopes)
        for run in aligned_runs(len(weight)):
            matmul(logits_grad[:, run], weight[run], self._partial_dgrad[chunk], accumulate=run.start > 0)
        if chunk.stop == self._tokens:  # the sum hides behind the last wgrad
            self._dgrad, self._reducing = self._head.group.reduce(self._partial_dgrad)
        wgrad = self._head.accumulate_wgrad(logits_grad[:, : len(weight)], inputs)
        if wgrad is not None:
            self._wgrad = wgrad if self._wgrad is None else self._wgrad.float().add_(wgrad)

    def finish(self) -> tuple[Tensor, Tensor | None]:
        self._reducing.wait()
        return self._dgrad, self._wgrad


class _FusedLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, head: VocabParallelHead, labels: Tensor, token_weight: float, hidden: Tensor, weight: Tensor
    ) -> tuple[Tensor, Tensor]:
        loss, predicted, dgrad, wgrad = head.loss_and_gradients(hidden, labels, token_weight, differentiate=True)
        ctx.head = head
        ctx.save_for_backward(dgrad, wgrad)
        return loss, predicted

    @staticmethod
    def backward(ctx: Any, loss_grad: Tensor, predicted_grad: Tensor) -> Any:
        ctx.head.require_unscaled(loss_grad)
        return None, None, None, *ctx.saved_tensors


class _TokenScores(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, head: VocabParallelHead, labels: Tensor, hidden: Tensor, weight: Tensor) -> Any:
        label_logits, log_totals = head.scores_forward(hidden, labels)
        ctx.head = head
        ctx.save_for_backward(hidden, labels, log_totals)
        scores = (label_logits - log_totals, log_totals)
        return tuple(head.group.local_part(each.masked_fill(labels == IGNORED_LABEL, 0)) for each in scores)

    @staticmethod
    def backward(ctx: Any, *local_grads: Tensor) -> Any:
        hidden, labels, log_totals = ctx.saved_tensors
        grads, gathering = ctx.head.group.gather(torch.stack(local_grads, dim=1), len(labels))
        gathering.wait()
        grads = grads.masked_fill(labels[:, None] == IGNORED_LABEL, 0)
        return None, None, *ctx.head.scores_backward(hidden, labels, log_totals, *grads.unbind(1))
