"""The output layer fused with cross-entropy. Logits exist only a chunk of tokens by a slice of vocabulary at a time."""

from typing import Any

import torch
from torch import Tensor

from megatron_lite.data.samples import IGNORED_LABEL
from megatron_lite.distributed.collectives import gather_rows
from megatron_lite.tensor_parallel.embedding import VocabParallelTable
from megatron_lite.tensor_parallel.group import TensorParallelGroup
from megatron_lite.tensor_parallel.matmul import multiply
from megatron_lite.tensor_parallel.sharding import LogicalTensor
from megatron_lite.tensor_parallel.splits import aligned_share

# Each chunk reads and writes the whole fp32 weight gradient, which a GPU hides only behind a large matmul.
LOGITS_PER_CHUNK = {"cpu": 2**24, "cuda": 2**29}


class VocabParallelHead(VocabParallelTable):
    def __init__(
        self, table: LogicalTensor, group: TensorParallelGroup, *, logits_per_chunk: int | None = None
    ) -> None:
        super().__init__(table, group)
        self._widest_share = len(aligned_share(table.shape[0], group.size, 0))
        self._logits_per_chunk = logits_per_chunk
        self._compiled: _Softmax | None = None

    def compile_kernels(self) -> None:
        self._compiled = _Softmax()
        for name in ("log_sum_exp", "overwrite_with_gradient"):
            setattr(self._compiled, name, torch.compile(getattr(_Softmax, name), fullgraph=True))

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
        whole, gathering = self.group.gather(hidden.detach(), tokens)
        columns, is_here = self.locate(labels)
        weights = (labels != IGNORED_LABEL).float() * token_weight
        losses, predicted = torch.empty_like(weights), labels != IGNORED_LABEL
        term = self.group.new_term(hidden, tokens, hidden.shape[1])
        weight_grad = None
        softmax = self._compiled or (_InPlaceSoftmax() if weight.dtype == torch.float32 else _Softmax())
        gathering.wait()
        for chunk in self._chunks(tokens):
            logits = multiply(whole[chunk], weight.t())  # [chunk, this rank's vocabulary]
            column, here = columns[chunk, None], is_here[chunk, None]
            label_logit = logits.gather(1, column).float() * here
            log_sum, largest = softmax.log_sum_exp(logits)
            shares = gather_rows(torch.cat([log_sum, label_logit, largest], dim=1), self.group)
            log_total = shares[:, :, 0].logsumexp(0)
            losses[chunk] = log_total - shares[:, :, 1].sum(0)
            predicted[chunk] &= shares[:, :, 1].sum(0) >= shares[:, :, 2].amax(0)
            if differentiate:
                softmax.overwrite_with_gradient(logits, largest, log_total[:, None], weights[chunk, None], column, here)
                multiply(logits, weight, out=term[chunk])
                if (returned := self.sinks["weight"].add_product(logits, whole[chunk])) is not None:
                    weight_grad = returned if weight_grad is None else weight_grad.float().add_(returned)
            del logits  # before the next chunk's are allocated
        loss = (losses * weights).sum()
        if not differentiate:
            return loss, predicted.sum(), None, None
        hidden_grad, reducing = self.group.reduce(term)
        reducing.wait()
        return loss, predicted.sum(), hidden_grad, weight_grad

    def _chunks(self, tokens: int) -> list[slice]:
        """The same on every rank, as each chunk has a collective."""
        size = tokens_per_chunk(tokens, self._widest_share, self.weight.device.type, self._logits_per_chunk)
        return [slice(start, min(start + size, tokens)) for start in range(0, tokens, size)]


def tokens_per_chunk(tokens: int, width: int, device: str, budget: int | None = None) -> int:
    count = -(-tokens // max(1, (budget or LOGITS_PER_CHUNK[device]) // width))
    return -(-tokens // count)


class _Softmax:
    """The two passes over a chunk of logits. Compiled, each is one kernel that computes in fp32."""

    @staticmethod
    def log_sum_exp(logits: Tensor) -> tuple[Tensor, Tensor]:
        """Of each row, and the row's largest logit."""
        return logits.float().logsumexp(1, keepdim=True), logits.amax(1, keepdim=True).float()

    @staticmethod
    def overwrite_with_gradient(
        logits: Tensor, largest: Tensor, log_total: Tensor, weights: Tensor, column: Tensor, here: Tensor
    ) -> None:
        """weights x (softmax - one-hot)."""
        is_label = (torch.arange(logits.shape[1], device=logits.device) == column) & here
        logits.copy_(((logits.float() - log_total).exp() - is_label.float()) * weights)


class _InPlaceSoftmax(_Softmax):
    """fp32 logits can hold their own exponentials, which spares uncompiled code a copy and a second exp."""

    @staticmethod
    def log_sum_exp(logits: Tensor) -> tuple[Tensor, Tensor]:
        largest = logits.amax(1, keepdim=True)
        return logits.sub_(largest).exp_().sum(1, keepdim=True).log_() + largest, largest

    @staticmethod
    def overwrite_with_gradient(
        logits: Tensor, largest: Tensor, log_total: Tensor, weights: Tensor, column: Tensor, here: Tensor
    ) -> None:
        logits.mul_((largest - log_total).exp_() * weights).scatter_add_(1, column, -weights * here)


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
