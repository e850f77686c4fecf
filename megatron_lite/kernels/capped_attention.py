"""Attention with a soft cap on its scores, which no fused kernel of PyTorch has. It takes a run of rows at a time.

Heads are [batch, heads, rows, head size], and a log-sum-exp is [batch, heads, rows] in fp32.
"""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_lite.kernels.gemm import ALIGNMENT

CPU_SCORES_AT_A_TIME, GPU_SCORES_AT_A_TIME = 2**20, 2**26


def capped(values: Tensor, cap: float) -> Tensor:
    return (values / cap).tanh() * cap


def capped_forward(query: Tensor, key: Tensor, value: Tensor, is_causal: bool, cap: float) -> tuple[Tensor, Tensor]:
    """Returns the output and the log-sum-exp."""
    out, lse = torch.empty_like(query), query.new_empty(query.shape[:3], dtype=torch.float32)
    keys, (key, value) = key.shape[2], _aligned(key, value)
    for rows, columns in _runs(query, key, is_causal):
        scores = _masked(_scores(query[:, :, rows], key[:, :, columns], cap), rows, keys, is_causal)
        lse[:, :, rows] = scores.logsumexp(-1)
        probabilities = scores.sub_(lse[:, :, rows, None]).exp_().to(value.dtype)
        out[:, :, rows] = _grouped_matmul(probabilities, value[:, :, columns])
    return out, lse


def capped_backward(
    grad: Tensor, query: Tensor, key: Tensor, value: Tensor, out: Tensor, lse: Tensor, is_causal: bool, cap: float
) -> list[Tensor]:
    """Returns these keys' part of the gradients of query, key and value, given `out` and `lse` of the whole rows."""
    keys, (key, value) = key.shape[2], _aligned(key, value)
    query_grad = torch.empty_like(query)
    key_grad, value_grad = (torch.zeros_like(each, dtype=torch.float32) for each in (key, value))
    mean_grads = (grad.float() * out).sum(-1, keepdim=True)  # of each row's probabilities, weighted by them
    kv_heads = key.shape[1]
    for rows, columns in _runs(query, key, is_causal):
        scores = _scores(query[:, :, rows], key[:, :, columns], cap)
        slopes = (scores / cap).square_().neg_().add_(1).mul_(query.shape[-1] ** -0.5)
        probabilities = _masked(scores, rows, keys, is_causal).sub_(lse[:, :, rows, None]).exp_()
        scores_grad = _grouped_matmul(grad[:, :, rows], value[:, :, columns].mT).float().sub_(mean_grads[:, :, rows])
        scores_grad = scores_grad.mul_(probabilities).mul_(slopes).to(query.dtype)
        query_grad[:, :, rows] = _grouped_matmul(scores_grad, key[:, :, columns])
        key_grad[:, :, columns] += _by_kv_head(scores_grad, kv_heads).mT @ _by_kv_head(query[:, :, rows], kv_heads)
        probabilities = _by_kv_head(probabilities.to(grad.dtype), kv_heads)
        value_grad[:, :, columns] += probabilities.mT @ _by_kv_head(grad[:, :, rows], kv_heads)
    return [query_grad, key_grad[:, :, :keys], value_grad[:, :, :keys]]


def _aligned(*tensors: Tensor) -> list[Tensor]:
    """Pads the rows, as a GPU's fast matmuls need. A window's far edge has an odd number of them."""
    return [F.pad(each, (0, 0, 0, -each.shape[2] % ALIGNMENT)) for each in tensors]


def _runs(query: Tensor, key: Tensor, is_causal: bool) -> Iterator[tuple[slice, slice]]:
    """Yields each run of rows with the columns that it sees."""
    batch, heads, rows, _ = query.shape
    budget = CPU_SCORES_AT_A_TIME if query.is_cpu else GPU_SCORES_AT_A_TIME
    step = max(1, budget // (batch * heads * key.shape[2] * ALIGNMENT)) * ALIGNMENT
    for start in range(0, rows, step):
        yield slice(start, start + step), slice(0, start + step if is_causal else None)


def _scores(query: Tensor, key: Tensor, cap: float) -> Tensor:
    products = _grouped_matmul(query, key.mT).float()
    return products.mul_(query.shape[-1] ** -0.5 / cap).tanh_().mul_(cap)


def _masked(scores: Tensor, rows: slice, keys: int, is_causal: bool) -> Tensor:
    """Hides, in place, the columns past the `keys` real ones and, if it is causal, those of later tokens."""
    scores[..., keys:].fill_(-torch.inf)
    if is_causal:
        own = scores[..., rows]
        own.masked_fill_(own.new_ones(own.shape[2:], dtype=torch.bool).triu_(1), -torch.inf)
    return scores


def _grouped_matmul(per_head: Tensor, per_kv_head: Tensor) -> Tensor:
    return (_by_kv_head(per_head, per_kv_head.shape[1]) @ per_kv_head).view(*per_head.shape[:3], -1)


def _by_kv_head(per_head: Tensor, kv_heads: int) -> Tensor:
    """Makes the heads that share a KV head the rows of one matrix."""
    return per_head.reshape(len(per_head), kv_heads, -1, per_head.shape[-1])
