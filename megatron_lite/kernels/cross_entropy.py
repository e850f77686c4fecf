"""The two passes over a chunk of logits that give cross-entropy and its gradient.

Logits are [rows, columns] and contiguous. Everything else is [rows, 1], and fp32 if it is a number.
"""

import torch
from torch import Tensor

from megatron_lite.kernels.operators import define_kernel

_log_sum_exp = define_kernel(
    "log_sum_exp(Tensor logits, Tensor columns, Tensor is_here, Tensor(a!) log_sums, Tensor(b!) rivals) -> ()",
    "cross_entropy_triton",
)
_softmax_gradient = define_kernel(
    "softmax_gradient(Tensor(a!) logits, Tensor log_totals, Tensor weights, Tensor label_weights, Tensor columns, "
    "Tensor is_here) -> ()",
    "cross_entropy_triton",
)


class Softmax:
    """Runs both passes in plain PyTorch, in fp32. A row's label is at `column` if it is `here`, on this rank."""

    def log_sum_exp(self, logits: Tensor, column: Tensor, here: Tensor) -> tuple[Tensor, Tensor]:
        """Returns each row's log-sum-exp, and its largest logit other than the label's."""
        return logits.float().logsumexp(1, keepdim=True), _largest_rival(logits, column, here).float()

    def overwrite_with_gradient(
        self, logits: Tensor, log_total: Tensor, weights: Tensor, label_weights: Tensor, column: Tensor, here: Tensor
    ) -> None:
        """Replaces the logits by weights x softmax - label_weights x one-hot. Cross-entropy has both equal."""
        gradient = (logits - log_total).exp_().mul_(weights)
        logits.copy_(gradient.scatter_add_(1, column, -label_weights * here))


class InPlaceSoftmax(Softmax):
    """Lets fp32 logits hold their own exponentials between the passes, which spares a copy and a second exp."""

    def log_sum_exp(self, logits: Tensor, column: Tensor, here: Tensor) -> tuple[Tensor, Tensor]:
        rival = _largest_rival(logits, column, here)
        self._largest = torch.maximum(rival, logits.gather(1, column))
        return logits.sub_(self._largest).exp_().sum(1, keepdim=True).log_() + self._largest, rival

    def overwrite_with_gradient(
        self, logits: Tensor, log_total: Tensor, weights: Tensor, label_weights: Tensor, column: Tensor, here: Tensor
    ) -> None:
        logits.mul_((self._largest - log_total).exp_() * weights).scatter_add_(1, column, -label_weights * here)


class TritonSoftmax(Softmax):
    """Runs each pass as one Triton kernel. Together they read each logit twice and write it once."""

    def log_sum_exp(self, logits: Tensor, column: Tensor, here: Tensor) -> tuple[Tensor, Tensor]:
        log_sums, rivals = (logits.new_empty(len(logits), 1, dtype=torch.float32) for _ in range(2))
        _log_sum_exp(logits, column.contiguous(), here.contiguous(), log_sums, rivals)
        return log_sums, rivals

    def overwrite_with_gradient(
        self, logits: Tensor, log_total: Tensor, weights: Tensor, label_weights: Tensor, column: Tensor, here: Tensor
    ) -> None:
        _softmax_gradient(logits, *(each.contiguous() for each in (log_total, weights, label_weights, column, here)))


def choose_softmax(weight: Tensor, use_triton: bool, runs_both_passes: bool = True) -> Softmax:
    """Returns the implementation for logits with the device and the dtype of the head's `weight`."""
    if use_triton and not weight.is_cpu:
        return TritonSoftmax()
    return InPlaceSoftmax() if weight.dtype == torch.float32 and runs_both_passes else Softmax()


def _largest_rival(logits: Tensor, column: Tensor, here: Tensor) -> Tensor:
    at_column = logits.gather(1, column)
    rival = logits.scatter_(1, column, at_column.masked_fill(here, -torch.inf)).amax(1, keepdim=True)
    logits.scatter_(1, column, at_column)
    return rival
