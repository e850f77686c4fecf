"""Causal attention for short sequences on CPU.

The fused CPU kernel skips masked keys only 512 at a time, and computes the probabilities again in backward. Keeping
them, for tiles of queries that stop at the diagonal, takes about half the time.
"""

from typing import Any

import torch
from torch import Tensor

LONGEST = 1024  # the probabilities take memory by the square of this
_TILE = 64


def suits(query: Tensor) -> bool:
    return query.is_cpu and query.dtype == torch.float32 and 2 * _TILE < query.shape[1] <= LONGEST


class ShortAttention(torch.autograd.Function):
    """Causal attention on [batch, sequence, heads, head size]. Inside, a KV head's queries are one matrix's rows."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        groups, group_size = key.shape[2], query.shape[2] // key.shape[2]
        queries, keys, values = (_by_group(heads, groups) for heads in (query * query.shape[3] ** -0.5, key, value))
        future = torch.full((_TILE, _TILE), -torch.inf).triu(1).repeat_interleave(group_size, dim=0)
        tiles, outputs = [], []
        for number, rows in enumerate(queries.split(_TILE * group_size, dim=1)):
            scores = rows @ keys[:, : (number + 1) * _TILE].mT
            diagonal = scores[:, :, number * _TILE :]
            diagonal += future[: diagonal.shape[1], : diagonal.shape[2]]
            tiles.append(scores.softmax(-1))
            outputs.append(tiles[-1] @ values[:, : scores.shape[2]])
        ctx.save_for_backward(queries, keys, values, *tiles)
        return _by_token(torch.cat(outputs, dim=1), query.shape)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        queries, keys, values, *tiles = ctx.saved_tensors
        groups = keys.shape[0] // grad.shape[0]
        heights = [tile.shape[1] for tile in tiles]
        query_grads = []
        key_grad, value_grad = torch.zeros_like(keys), torch.zeros_like(values)
        row_grads = _by_group(grad, groups).split(heights, dim=1)
        for tile, rows, row_grad in zip(tiles, queries.split(heights, dim=1), row_grads, strict=True):
            seen = tile.shape[2]
            value_grad[:, :seen] += tile.mT @ row_grad
            score_grad = torch.ops.aten._softmax_backward_data(row_grad @ values[:, :seen].mT, tile, -1, tile.dtype)
            query_grads.append(score_grad @ keys[:, :seen])
            key_grad[:, :seen] += score_grad.mT @ rows
        query_grad = torch.cat(query_grads, dim=1).mul_(grad.shape[3] ** -0.5)
        kv_shape = torch.Size((*grad.shape[:2], groups, grad.shape[3]))
        return _by_token(query_grad, grad.shape), _by_token(key_grad, kv_shape), _by_token(value_grad, kv_shape)


def _by_group(heads: Tensor, groups: int) -> Tensor:
    """Reshapes heads to [batch x groups, sequence x heads of a group, head size]."""
    return (
        heads.unflatten(2, (groups, -1)).transpose(1, 2).reshape(len(heads) * groups, -1, heads.shape[3]).contiguous()
    )


def _by_token(grouped: Tensor, shape: torch.Size) -> Tensor:
    """Undoes `_by_group`, giving [batch, sequence, heads, head size]."""
    return grouped.view(shape[0], len(grouped) // shape[0], shape[1], -1).transpose(1, 2).reshape(shape)
