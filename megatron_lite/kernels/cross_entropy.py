"""The two passes over a chunk of logits that give cross-entropy and its gradient.

Logits are [rows, columns] and contiguous. Everything else is [rows, 1], and fp32 if it is a number.
"""

import torch
from torch import Tensor

from megatron_lite.kernels.operators import define_kernel

_log_sum_exp = define_kernel(
    "log_sum_exp(Tensor logits, Tensor(a!) log_sums, Tensor(b!) largest) -> ()", "cross_entropy_triton"
)
_softmax_gradient = define_kernel(
    "softmax_gradient(Tensor(a!) logits, Tensor log_totals, Tensor weights, Tensor columns, Tensor is_here) -> ()",
    "cross_entropy_triton",
)


class Softmax:
    """Both passes in plain PyTorch, computed in fp32."""

    def log_sum_exp(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """Returns each row's log-sum-exp and its largest logit."""
        return logits.float().logsumexp(1, keepdim=True), logits.amax(1, keepdim=True).float()

    def overwrite_with_gradient(
        self, logits: Tensor, largest: Tensor, log_total: Tensor, weights: Tensor, column: Tensor, here: Tensor
    ) -> None:
        """Writes weights x (softmax - one-hot). A row's label is at `column` if it is `here`, on this rank."""
        gradient = (logits - log_total).exp_().mul_(weights)
        logits.copy_(gradient.scatter_add_(1, column, -weights * here))


class InPlaceSoftmax(Softmax):
    """fp32 logits can hold their own exponentials, which spares plain PyTorch a copy and a second exp."""

    def log_sum_exp(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        largest = logits.amax(1, keepdim=True)
        return logits.sub_(largest).exp_().sum(1, keepdim=True).log_() + largest, largest

    def overwrite_with_gradient(
        self, logits: Tensor, largest: Tensor, log_total: Tensor, weights: Tensor, column: Tensor, here: Tensor
    ) -> None:
        logits.mul_((largest - log_total).exp_() * weights).scatter_add_(1, column, -weights * here)


class TritonSoftmax(Softmax):
    """One kernel for each pass. Together they read each logit twice and write it once."""

    def log_sum_exp(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        log_sums, largest = (logits.new_empty(len(logits), 1, dtype=torch.float32) for _ in range(2))
        _log_sum_exp(logits, log_sums, largest)
        return log_sums, largest

    def overwrite_with_gradient(
        self, logits: Tensor, largest: Tensor, log_total: Tensor, weights: Tensor, column: Tensor, here: Tensor
    ) -> None:
        _softmax_gradient(logits, *(each.contiguous() for each in (log_total, weights, column, here)))


def choose_softmax(like: Tensor, use_triton: bool) -> Softmax:
    if use_triton and not like.is_cpu:
        return TritonSoftmax()
    return InPlaceSoftmax() if like.dtype == torch.float32 else Softmax()
