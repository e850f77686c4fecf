"""Exact causal attention, tile by tile, while keys and values pass round a ring of ranks. A ring of one is fine."""

import itertools
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from megatron_lite.context_parallel.kernels import choose_kernel, tile_backward, tile_forward
from megatron_lite.context_parallel.tiles import Shape, Tile, held_chunks, local_tiles
from megatron_lite.distributed.collectives import Pending, pass_on
from megatron_lite.distributed.groups import Group
from megatron_lite.tensor_parallel.opaque import define_operator, issue_ticket, ticket_holder

Index = tuple[slice, slice]  # samples and rows


class RingAttention(torch.nn.Module):
    def __init__(self, ring: Group, window: int | None) -> None:
        super().__init__()
        self.ring, self.window, self.ticket = ring, window, issue_ticket(self)

    def forward(self, query: Tensor, key: Tensor, value: Tensor, documents: Tensor | None) -> Tensor:
        """[batch, this rank's rows, heads, head size]. `documents` numbers the whole sequence's tokens, on the host."""
        return _Attention.apply(self.ticket, documents, query, torch.stack([key, value]))[0]

    def attend(self, documents: Tensor | None, query: Tensor, pair: Tensor) -> tuple[Tensor, Tensor]:
        """`pair` is keys and values, stacked to travel as one."""
        kernel = choose_kernel(query)
        out, lse = (
            query.new_empty(query.shape, dtype=torch.float32),
            query.new_empty(query.shape[:3], dtype=torch.float32),
        )
        for owner, visiting in self._visitors(pair):
            for rows, columns, shape in self._tiles(documents, query.shape[1], owner):
                part, part_lse = tile_forward(kernel, shape, query[rows], visiting[0][columns], visiting[1][columns])
                if shape is Shape.CAUSAL:  # each row's first tile
                    out[rows], lse[rows] = part, part_lse
                else:
                    out[rows].lerp_(part.float(), torch.sigmoid(part_lse - lse[rows])[..., None])
                    lse[rows] = torch.logaddexp(lse[rows], part_lse)
        return out.to(query.dtype), lse

    def differentiate(
        self, documents: Tensor | None, grad: Tensor, query: Tensor, pair: Tensor, out: Tensor, lse: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The gradient of keys and values follows them round the ring, one step behind, and so ends at home."""
        kernel, grad = choose_kernel(query), grad.contiguous()
        query_grad = query.new_zeros(query.shape, dtype=torch.float32)
        arriving: tuple[Tensor, Pending] | None = None
        for owner, visiting in self._visitors(pair):
            pair_grad = pair.new_zeros(pair.shape, dtype=torch.float32)
            for rows, columns, shape in self._tiles(documents, query.shape[1], owner):
                key, value = visiting[0][columns], visiting[1][columns]
                terms = tile_backward(kernel, shape, grad[rows], query[rows], key, value, out[rows], lse[rows])
                for total, term in zip(
                    (query_grad[rows], pair_grad[0][columns], pair_grad[1][columns]), terms, strict=True
                ):
                    total.add_(term)
            if arriving:
                arriving[1].wait()
                pair_grad.add_(arriving[0])
            arriving = pass_on(pair_grad, self.ring)
        assert arriving is not None
        arriving[1].wait()
        return query_grad.to(query.dtype), arriving[0].to(pair.dtype)

    def _visitors(self, pair: Tensor) -> Iterator[tuple[int, Tensor]]:
        """Each rank's keys and values in turn, ours first. The next are on their way while these are used."""
        for step in range(self.ring.size):
            following, arrival = pass_on(pair, self.ring) if step + 1 < self.ring.size else (pair, Pending())
            yield (self.ring.index - step) % self.ring.size, pair
            arrival.wait()
            pair = following

    def _tiles(self, documents: Tensor | None, rows: int, owner: int) -> Iterator[tuple[Index, Index, Shape]]:
        length = rows * self.ring.size
        # Without documents, all samples share their tiles.
        groups: list[tuple[slice, tuple[int, ...]]] = [(slice(None), (0, length))]
        if documents is not None:
            starts = (np.flatnonzero(np.diff(sample)) + 1 for sample in documents.numpy())
            groups = [(slice(number, number + 1), (0, *own.tolist(), length)) for number, own in enumerate(starts)]
        for samples, edges in groups:
            for queries, keys, shape in _plan(edges, self.ring.size, self.ring.index, owner, self.window):
                yield (samples, slice(queries.start, queries.stop)), (samples, slice(keys.start, keys.stop)), shape


@lru_cache(maxsize=4096)  # every layer asks for the same, twice
def _plan(edges: tuple[int, ...], ranks: int, rank: int, owner: int, window: int | None) -> list[Tile]:
    documents = list(itertools.starmap(range, itertools.pairwise(edges)))
    return local_tiles(held_chunks(edges[-1], ranks, rank), held_chunks(edges[-1], ranks, owner), documents, window)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ticket: Tensor, documents: Tensor | None, query: Tensor, pair: Tensor) -> Any:
        out, lse = torch.ops.megatron_lite.ring_attention(ticket, documents, query, pair)
        ctx.save_for_backward(ticket, documents, query, pair, out, lse)
        return (out,)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        ticket, documents, *saved = ctx.saved_tensors
        return None, None, *torch.ops.megatron_lite.ring_attention_backward(ticket, documents, grad, *saved)


define_operator(
    "ring_attention(Tensor ticket, Tensor? documents, Tensor query, Tensor pair) -> (Tensor, Tensor)",
    run=lambda ticket, *arguments: ticket_holder(ticket).attend(*arguments),
    shapes=lambda ticket, documents, query, pair: (
        query.new_empty(query.shape),
        query.new_empty(query.shape[:3], dtype=torch.float32),
    ),
)
define_operator(
    "ring_attention_backward(Tensor ticket, Tensor? documents, Tensor grad, Tensor query, Tensor pair, Tensor out, "
    "Tensor lse) -> (Tensor, Tensor)",
    run=lambda ticket, *arguments: ticket_holder(ticket).differentiate(*arguments),
    shapes=lambda ticket, documents, grad, query, pair, *_: (query.new_empty(query.shape), pair.new_empty(pair.shape)),
)
