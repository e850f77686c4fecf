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
from megatron_lite.tensor_parallel.head_chunks import HeadGradients, HeadTokens, tokens_per_chunk
from megatron_lite.tensor_parallel.soft_targets import SoftTargets
from megatron_lite.utils.errors import require
from megatron_lite.utils.ranges import aligned_split_range


class ZLoss:
    """Makes a head add `coefficient` x logsumexp(logits)^2 to each label's loss, in the gradients alone.

    The head still returns the cross-entropy, and leaves the squares' weighted sum over its local tokens here.
    """

    def __init__(self, coefficient: float) -> None:
        self.coefficient = coefficient
        self.sums: list[Tensor] = []

    def softmax_weights(self, log_totals: Tensor, weights: Tensor) -> Tensor:
        """Returns [tokens, 1]. The z-loss's gradient with respect to the logits is this times their softmax."""
        return (2 * self.coefficient * weights * log_totals)[:, None]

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
        return self.fused_loss(hidden, labels, token_weight, rows=None, soft_targets=None)

    def fused_loss(
        self, hidden: Tensor, labels: Tensor, token_weight: float, rows: Tensor | None, soft_targets: SoftTargets | None
    ) -> tuple[Tensor, Tensor]:
        """Does what `forward` does. Given `rows`, which must have all tokens with a label, only those get logits."""
        tokens = HeadTokens(labels.numel(), rows)
        compute = partial(self.loss_and_gradients, tokens, labels.flatten(), token_weight, soft_targets)
        if torch.is_grad_enabled():
            return _FusedLoss.apply(self, compute, hidden, self.weight)
        return compute(hidden, differentiate=False)[:2]

    def token_scores(self, hidden: Tensor, labels: Tensor, rows: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Returns each local token's log-probability of its label and its log-sum-exp, or zeros if it has no label.

        Both are differentiable. Backward computes the logits again, so it needs `backward_reads_weights`.
        """
        assert self.backward_reads_weights
        return _TokenScores.apply(self, HeadTokens(labels.numel(), rows), labels.flatten(), hidden, self.weight)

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
        columns, is_here = self.locate(labels)
        softmax = choose_softmax(self.weight, self.uses_triton)
        scores = hidden.new_empty(len(labels), 2, dtype=torch.float32)
        size = tokens_per_chunk(max(1, len(labels)), self._widest_shard, hidden.device.type, self._logits_per_chunk)
        for chunk, _, compute_logits in self.chunks(hidden, HeadTokens(tokens, rows), size):
            log_total, label_logit, rival = self._over_vocabulary(
                softmax, compute_logits(), columns[chunk, None], is_here[chunk, None]
            )
            scores[chunk, 0], scores[chunk, 1] = label_logit - log_total, label_logit > rival
        return scores

    def loss_and_gradients(
        self,
        tokens: HeadTokens,
        labels: Tensor,
        token_weight: float,
        soft_targets: SoftTargets | None,
        hidden: Tensor,
        differentiate: bool,
    ) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
        """Returns the two results of `forward`, the dgrad, and the wgrad if the `MainGrad` hands it back."""
        labels = tokens.pick(labels)
        columns, is_here = self.locate(labels)
        is_predicted = labels != IGNORED_LABEL
        weights = is_predicted.float() * token_weight
        hard_weights = soft_targets.cross_entropy_weights(weights) if soft_targets else weights
        losses, log_totals = torch.empty_like(weights), []
        softmax = choose_softmax(self.weight, self.uses_triton)
        gradients = HeadGradients(self, hidden, tokens) if differentiate else None
        size = self._chunk_size(tokens, copies=3 if soft_targets else 1)  # the teacher's logits, and their gradient
        if soft_targets:
            soft_targets.start(tokens, size, differentiate, self.uses_triton)
        for chunk, inputs, compute_logits in self.chunks(hidden, tokens, size):
            logits = compute_logits()
            # These two read the logits before the softmax overwrites them.
            slopes = self._cap_slopes(logits) if gradients else None
            soft_gradient = soft_targets.add_chunk(logits, weights[chunk]) if soft_targets else None
            column, here = columns[chunk, None], is_here[chunk, None]
            log_total, label_logit, rival = self._over_vocabulary(softmax, logits, column, here)
            torch.sub(log_total, label_logit, out=losses[chunk])
            is_predicted[chunk].logical_and_(label_logit > rival)
            log_totals.append(log_total)
            if gradients:
                label_weights = softmax_weights = hard_weights[chunk, None]
                if self.z_loss:
                    softmax_weights = label_weights + self.z_loss.softmax_weights(log_total, weights[chunk])
                softmax.overwrite_with_gradient(
                    logits, log_total[:, None], softmax_weights, label_weights, column, here
                )
                if soft_gradient is not None:
                    logits[:, : soft_gradient.shape[1]].add_(soft_gradient)
                gradients.add(chunk, logits, inputs, slopes)
            del logits, slopes, soft_gradient  # before the next chunk's are allocated
        dgrad, wgrad = gradients.finish() if gradients else (None, None)
        if self.z_loss:
            self.z_loss.sums.append(tokens.local_sum(torch.cat(log_totals).square_().mul_(weights), self.group))
        if soft_targets:
            losses = soft_targets.finish(losses, has_label=labels != IGNORED_LABEL)
        return (losses * weights).sum(), is_predicted.sum(), dgrad, wgrad

    def scores_forward(self, tokens: HeadTokens, hidden: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the label's logit and the log-sum-exp of the picked tokens, whose `labels` it is given."""
        columns, is_here = self.locate(labels)
        softmax = choose_softmax(self.weight, self.uses_triton)
        results = [
            self._over_vocabulary(softmax, compute_logits(), columns[chunk, None], is_here[chunk, None])
            for chunk, _, compute_logits in self.chunks(hidden, tokens, self._chunk_size(tokens))
        ]
        log_totals, label_logits, _ = zip(*results, strict=True)
        return torch.cat(label_logits), torch.cat(log_totals)

    def scores_backward(
        self, tokens: HeadTokens, hidden: Tensor, labels: Tensor, log_totals: Tensor, score_grads: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        """Returns the dgrad and the wgrad. `score_grads` is [picked tokens, 2], for the results of `token_scores`."""
        columns, is_here = self.locate(labels)
        softmax = choose_softmax(self.weight, self.uses_triton, runs_both_passes=False)
        gradients = HeadGradients(self, hidden, tokens)
        log_prob_grad, log_total_grad = score_grads.unbind(1)
        weights, label_weights = (log_total_grad - log_prob_grad)[:, None], -log_prob_grad[:, None]
        for chunk, inputs, compute_logits in self.chunks(hidden, tokens, self._chunk_size(tokens)):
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

    def _chunk_size(self, tokens: HeadTokens, copies: int = 1) -> int:
        """Returns the tokens of a chunk. All ranks get the same number, as each chunk has a collective."""
        width = self._widest_shard * (copies + 1 if self.softcap else copies)  # the cap's slopes are one more
        return tokens_per_chunk(tokens.picked, width, self.weight.device.type, self._logits_per_chunk)

    def chunks(
        self, hidden: Tensor, tokens: HeadTokens, size: int
    ) -> Iterator[tuple[slice, Tensor, Callable[[], Tensor]]]:
        """Yields each chunk of the picked tokens with its inputs, which are valid once its logits are computed."""
        self.refresh_weight()
        arrivals: Iterable[slice]
        if tokens.rows is None:
            channels = self._widest_shard * self.group.size
            gathered, arrivals = self.group.pipelined_gather(hidden.detach(), tokens.total, channels)
        else:
            gathered, gathering = self.group.gather(hidden.detach(), tokens.total)
            gathering.wait()
            gathered, arrivals = tokens.pick(gathered), [slice(0, tokens.picked)]
        for start in range(0, tokens.picked, size):
            chunk = slice(start, min(start + size, tokens.picked))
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


class _FusedLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, head: VocabParallelHead, compute: Callable[..., Any], hidden: Tensor, weight: Tensor
    ) -> tuple[Tensor, Tensor]:
        loss, predicted, dgrad, wgrad = compute(hidden, differentiate=True)
        ctx.head = head
        ctx.save_for_backward(dgrad, wgrad)
        return loss, predicted

    @staticmethod
    def backward(ctx: Any, loss_grad: Tensor, predicted_grad: Tensor) -> Any:
        ctx.head.require_unscaled(loss_grad)
        return None, None, *ctx.saved_tensors


class _TokenScores(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, head: VocabParallelHead, tokens: HeadTokens, labels: Tensor, hidden: Tensor, weight: Tensor
    ) -> Any:
        labels = tokens.pick(labels)
        label_logits, log_totals = head.scores_forward(tokens, hidden, labels)
        ctx.head, ctx.tokens = head, tokens
        ctx.save_for_backward(hidden, labels, log_totals)
        scores = (each.masked_fill(labels == IGNORED_LABEL, 0) for each in (label_logits - log_totals, log_totals))
        return tuple(head.group.local_part(tokens.spread(each)) for each in scores)

    @staticmethod
    def backward(ctx: Any, *local_grads: Tensor) -> Any:
        hidden, labels, log_totals = ctx.saved_tensors
        grads, gathering = ctx.head.group.gather(torch.stack(local_grads, dim=1), ctx.tokens.total)
        gathering.wait()
        grads = ctx.tokens.pick(grads).masked_fill(labels[:, None] == IGNORED_LABEL, 0)
        return None, None, None, *ctx.head.scores_backward(ctx.tokens, hidden, labels, log_totals, grads)
