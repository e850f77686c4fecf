"""Exact causal attention, tile by tile, while keys and values pass round a ring of ranks. A ring of one is fine."""

import itertools
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from megatron_lite.context_parallel.tiles import Tile, local_chunks, local_tiles, segment_lengths
from megatron_lite.distributed.async_work import AsyncWork
from megatron_lite.distributed.collectives import ring_send_recv
from megatron_lite.distributed.device import to_device
from megatron_lite.distributed.mesh import Group
from megatron_lite.kernels.attention_tiles import Shape, choose_kernel, tile_backward, tile_forward
from megatron_lite.kernels.custom_op import define_op, lookup_module, register_module
from megatron_lite.kernels.varlen_attention import Segments, varlen_backward, varlen_forward

Index = tuple[slice, slice]  # samples and rows
Edges = tuple[int, ...]  # where a sample's documents start, and where the last ends


class RingAttention(torch.nn.Module):
    """Causal attention over a sequence that is split among the ranks of a ring.

    With FlashAttention, one variable-length call covers all that lies within a chunk, whatever its documents. Only one
    document can reach from a chunk into another, so the tiles that remain are few.
    """

    def __init__(self, ring: Group, window: int | None, softcap: float | None = None) -> None:
        super().__init__()
        self.ring, self.window, self.softcap = ring, window, softcap
        self.handle = register_module(self)

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, documents: Tensor | None, *, sinks: Tensor | None = None
    ) -> Tensor:
        """Attends on [batch, this rank's rows, heads, head size].

        `documents` is on the host, and has the document number of each token of the whole sequence. `sinks` has a
        score for each head, which takes its part of the softmax and has no value.
        """
        return _Attention.apply(self.handle, documents, query, key, value, sinks)[0]

    def forward_impl(
        self, documents: Tensor | None, query: Tensor, key: Tensor, value: Tensor
    ) -> tuple[Tensor, Tensor]:
        kernel, segments = self._kernels(documents, query, key)
        if segments and self.ring.size == 1:
            return varlen_forward(segments, query, key, value)
        out = query.new_empty(query.shape, dtype=torch.float32)
        lse = query.new_empty(query.shape[:3], dtype=torch.float32)
        for owner, (keys, values) in self._rotate_kv(key, value):
            if segments and owner == self.ring.rank:
                out[:], lse[:] = varlen_forward(segments, query, keys, values)
            for rows, columns, shape in self._tiles(documents, query.shape[1], owner, segments is None):
                part, part_lse = tile_forward(kernel, shape, query[rows], keys[columns], values[columns], self.softcap)
                if shape is Shape.CAUSAL:  # each row's first tile
                    out[rows], lse[rows] = part, part_lse
                else:
                    out[rows].lerp_(part.float(), torch.sigmoid(part_lse - lse[rows])[..., None])
                    lse[rows] = torch.logaddexp(lse[rows], part_lse)
        return out.to(query.dtype), lse

    def backward_impl(
        self, documents: Tensor | None, grad: Tensor, query: Tensor, key: Tensor, value: Tensor, *results: Tensor
    ) -> list[Tensor]:
        """Returns the gradients of query, key and value.

        The gradient of keys and values follows them round the ring, one step behind, and so ends on their own rank.
        """
        kernel, segments = self._kernels(documents, query, key)
        out, lse = results
        grad = grad.contiguous()
        if segments and self.ring.size == 1:
            return varlen_backward(segments, grad, query, key, value, out, lse)
        query_grad = query.new_zeros(query.shape, dtype=torch.float32)
        received: Tensor | None = None
        receiving = AsyncWork()
        for owner, (keys, values) in self._rotate_kv(key, value):
            kv_grad = key.new_zeros(2, *key.shape, dtype=torch.float32)
            if segments and owner == self.ring.rank:
                _add((query_grad, *kv_grad), varlen_backward(segments, grad, query, keys, values, out, lse))
            for rows, columns, shape in self._tiles(documents, query.shape[1], owner, segments is None):
                inputs = query[rows], keys[columns], values[columns]
                partials = tile_backward(kernel, shape, grad[rows], *inputs, out[rows], lse[rows], self.softcap)
                _add((query_grad[rows], kv_grad[0][columns], kv_grad[1][columns]), partials)
            if received is not None:
                receiving.wait()
                kv_grad.add_(received)
            received, receiving = ring_send_recv(kv_grad, self.ring)
        assert received is not None
        receiving.wait()
        # An operator's results may not share memory.
        return [query_grad.to(query.dtype), *(each.to(key.dtype, copy=True) for each in received)]

    def _kernels(self, documents: Tensor | None, query: Tensor, key: Tensor) -> tuple[str, Segments | None]:
        """Returns the kernel for tiles, and the segments of the variable-length call if there is one."""
        is_plain = documents is None and self.window is None
        kernel = choose_kernel(query, key, has_few_shapes=is_plain)
        if is_plain or kernel != "flash" or self.softcap:
            return kernel, None
        length = query.shape[1] * self.ring.size
        edges = ((0, length),) * len(query) if documents is None else _document_edges(documents)
        return kernel, _segments(edges, self.ring.size, self.ring.rank, self.window, query.device)

    def _rotate_kv(self, key: Tensor, value: Tensor) -> Iterator[tuple[int, Sequence[Tensor]]]:
        """Yields each rank with its keys and values, ours first. The next are on their way while these are used."""
        if self.ring.size == 1:
            yield 0, (key, value)
            return
        kv = torch.stack([key, value])  # to travel as one
        for step in range(self.ring.size):
            if step + 1 < self.ring.size:
                following, arrival = ring_send_recv(kv, self.ring)
            else:
                following, arrival = kv, AsyncWork()
            yield (self.ring.rank - step) % self.ring.size, kv.unbind()
            arrival.wait()
            kv = following

    def _tiles(
        self, documents: Tensor | None, rows: int, owner: int, within_chunks: bool
    ) -> Iterator[tuple[Index, Index, Shape]]:
        # Without documents, all samples share their tiles.
        groups: list[tuple[slice, Edges]] = [(slice(None), (0, rows * self.ring.size))]
        if documents is not None:
            groups = [(slice(number, number + 1), edges) for number, edges in enumerate(_document_edges(documents))]
        for samples, edges in groups:
            for queries, keys, shape in _plan(edges, self.ring.size, self.ring.rank, owner, self.window, within_chunks):
                yield (samples, slice(queries.start, queries.stop)), (samples, slice(keys.start, keys.stop)), shape


def _add(totals: Sequence[Tensor], partials: Sequence[Tensor]) -> None:
    for total, partial in zip(totals, partials, strict=True):
        total.add_(partial)


def _document_edges(documents: Tensor) -> tuple[Edges, ...]:
    return tuple((0, *(np.flatnonzero(np.diff(sample)) + 1).tolist(), len(sample)) for sample in documents.numpy())


def _documents(edges: Edges) -> list[range]:
    return [range(start, stop) for start, stop in itertools.pairwise(edges)]


@lru_cache(maxsize=4096)  # every layer asks for the same, twice
def _plan(edges: Edges, ranks: int, rank: int, owner: int, window: int | None, within_chunks: bool) -> list[Tile]:
    queries, keys = local_chunks(edges[-1], ranks, rank), local_chunks(edges[-1], ranks, owner)
    return local_tiles(queries, keys, _documents(edges), window, within_chunks)


@lru_cache(maxsize=256)
def _segments(samples: tuple[Edges, ...], ranks: int, rank: int, window: int | None, device: torch.device) -> Segments:
    chunks = local_chunks(samples[0][-1], ranks, rank)
    lengths = [length for edges in samples for length in segment_lengths(chunks, _documents(edges))]
    return Segments(to_device(np.cumsum([0, *lengths], dtype=np.int32), device), max(lengths), window)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        handle: Tensor,
        documents: Tensor | None,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        sinks: Tensor | None,
    ) -> Any:
        out, lse = torch.ops.megatron_lite.ring_attention(handle, documents, query, key, value)
        if sinks is not None:  # a sink is one more tile, of one key whose value is zero
            out = (out * torch.sigmoid(lse - sinks)[..., None]).to(out.dtype)
            lse = torch.logaddexp(lse, sinks.float())
        ctx.save_for_backward(handle, documents, sinks, query, key, value, out, lse)
        return (out,)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        handle, documents, sinks, *heads, out, lse = ctx.saved_tensors
        grads = torch.ops.megatron_lite.ring_attention_backward(handle, documents, grad, *heads, out, lse)
        if sinks is None:
            return None, None, *grads, None
        sinks_grad = -((sinks - lse).exp() * (grad.float() * out).sum(-1)).sum((0, 1))
        return None, None, *grads, sinks_grad.to(sinks.dtype)


define_op(
    "ring_attention(Tensor handle, Tensor? documents, Tensor query, Tensor key, Tensor value) -> (Tensor, Tensor)",
    run=lambda handle, *arguments: lookup_module(handle).forward_impl(*arguments),
    shapes=lambda handle, documents, query, key, value: (
        query.new_empty(query.shape),
        query.new_empty(query.shape[:3], dtype=torch.float32),
    ),
    save_in_selective=True,
)
define_op(
    "ring_attention_backward(Tensor handle, Tensor? documents, Tensor grad, Tensor query, Tensor key, Tensor value, "
    "Tensor out, Tensor lse) -> Tensor[]",
    run=lambda handle, *arguments: lookup_module(handle).backward_impl(*arguments),
    shapes=lambda handle, documents, grad, *saved: [heads.new_empty(heads.shape) for heads in saved[:3]],
)
