"""The three passes over a chunk of a student's and a teacher's logits that give a divergence and its gradient.

Logits are [rows, this rank's vocabulary]. The arithmetic is in fp32, as in half precision a small divergence can come
out negative. Compiled, each pass is one kernel that keeps nothing of that size in fp32.
"""

import math
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from megatron_lite.config.distillation import FORWARD_KL, REVERSE_KL, DistillationConfig


def log_sums(student: Tensor, teacher: Tensor, config: DistillationConfig) -> Tensor:
    """Returns [rows, 2]: the log-sum-exp of the student's logits and of the teacher's, at the temperature."""
    tempered = (logits.float() / config.distillation_temperature for logits in (student, teacher))
    return torch.stack([logits.logsumexp(1) for logits in tempered], dim=1)


def divergence_sums(student: Tensor, teacher: Tensor, log_totals: Tensor, config: DistillationConfig) -> Tensor:
    """Returns [rows, 2]: this vocabulary's part of the divergence, and of the student's expectation of its slopes."""
    log_q, log_p = _log_probs(student, teacher, log_totals, config)
    if config.distillation_loss == FORWARD_KL:
        divergence = (log_p.exp() * (log_p - log_q)).sum(1)
        return torch.stack([divergence, torch.zeros_like(divergence)], dim=1)
    log_target, weight = _student_target(log_q, log_p, config)
    divergence = expected_slope = weight * (log_q.exp() * (log_q - log_target)).sum(1)
    if config.distillation_loss != REVERSE_KL:
        divergence = divergence + config.jsd_beta * (log_p.exp() * (log_p - log_target)).sum(1)
    return torch.stack([divergence, expected_slope], dim=1)


def divergence_gradient(
    student: Tensor, teacher: Tensor, log_totals: Tensor, sums: Tensor, weights: Tensor, config: DistillationConfig
) -> Tensor:
    """Returns the gradient of the weighted divergences with respect to the student's logits, in their dtype.

    `log_totals` and `sums` are the results of the two passes above, over all ranks' vocabulary.
    """
    log_q, log_p = _log_probs(student, teacher, log_totals, config)
    if config.distillation_loss == FORWARD_KL:
        gradient = log_q.exp() - log_p.exp()
    else:
        log_target, weight = _student_target(log_q, log_p, config)
        gradient = log_q.exp() * (weight * (log_q - log_target) - sums[:, 1:])
    return (gradient * (weights[:, None] / config.distillation_temperature)).to(student.dtype)


def run_pass(
    function: Callable[..., Tensor], *tensors: Tensor, config: DistillationConfig, is_compiled: bool
) -> Tensor:
    if not is_compiled:
        return function(*tensors, config)
    # Fresh leaves, so that the graph guards on no view's base, and serves any number of rows.
    tensors = tuple(tensor.detach() for tensor in tensors)
    for tensor in tensors:
        torch._dynamo.maybe_mark_dynamic(tensor, 0)
    return _compiled(function)(*tensors, config)


@cache
def _compiled(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return torch.compile(function, fullgraph=True)


def _log_probs(
    student: Tensor, teacher: Tensor, log_totals: Tensor, config: DistillationConfig
) -> tuple[Tensor, Tensor]:
    temperature = config.distillation_temperature
    return student.float() / temperature - log_totals[:, :1], teacher.float() / temperature - log_totals[:, 1:]


def _student_target(log_q: Tensor, log_p: Tensor, config: DistillationConfig) -> tuple[Tensor, float]:
    """Returns the m and the weight of the term KL(q || m). Its slope in q is that of the whole divergence."""
    if config.distillation_loss == REVERSE_KL:
        return log_p, 1.0
    beta = config.jsd_beta
    return torch.logaddexp(log_p + math.log(beta), log_q + math.log(1 - beta)), 1 - beta
