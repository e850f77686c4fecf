"""Cuts the visible part of an attention matrix into squares and rectangles that fused kernels do without a mask."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from megatron_lite.kernels.attention_tiles import Shape


class Tile(NamedTuple):
    queries: range
    keys: range
    shape: Shape


def local_chunks(length: int, ranks: int, rank: int) -> list[range]:
    """Returns the token indices that a rank holds. An early chunk and a late one give every rank the same work."""
    if ranks == 1:
        return [range(length)]
    size = length // (2 * ranks)
    return [range(chunk * size, (chunk + 1) * size) for chunk in (rank, 2 * ranks - 1 - rank)]


def padded_length(length: int, ranks: int) -> int:
    return length if ranks == 1 else -(-length // (2 * ranks)) * 2 * ranks


def segment_lengths(chunks: Sequence[range], documents: Sequence[range]) -> list[int]:
    """Returns the lengths of the runs into which documents cut a rank's chunks, in order."""
    runs = (_within(chunk, document) for chunk in chunks for document in documents)
    return [len(run) for run in runs if run]


def local_tiles(
    queries: Sequence[range],
    keys: Sequence[range],
    documents: Sequence[range],
    window: int | None,
    within_chunks: bool = True,
) -> list[Tile]:
    """Returns the tiles between two ranks' chunks, in rows of their tensors.

    Causal squares come first, and share no row.
    """
    tiles = []
    for (query_chunk, query_shift), (key_chunk, key_shift) in itertools.product(_shifted(queries), _shifted(keys)):
        if query_chunk == key_chunk and not within_chunks:
            continue
        for document in documents:
            for tile in _visible(_within(query_chunk, document), _within(key_chunk, document), window):
                tiles.append(Tile(_moved(tile.queries, query_shift), _moved(tile.keys, key_shift), tile.shape))
    return sorted(tiles, key=lambda tile: tile.shape is not Shape.CAUSAL)


def _visible(queries: range, keys: range, window: int | None) -> Iterator[Tile]:
    """Yields the tiles that queries see within one document. Query q sees the keys from q - window + 1 to q."""
    if not (queries and keys):
        return
    reach = window or queries.stop
    rows = _within(queries, range(keys.start, keys.stop + reach - 1))
    if not rows:
        return
    # Between two cuts, each edge of the visible band either stays put or moves with the query.
    far_edge_moves_from = keys.start + reach
    cuts = {rows.stop, keys.stop, far_edge_moves_from, *rows[::reach]}
    for start, stop in itertools.pairwise(sorted(cut for cut in cuts if rows.start <= cut <= rows.stop)):
        low, high = keys.start, keys.stop
        if start < keys.stop:
            yield Tile(range(start, stop), range(start, stop), Shape.CAUSAL)
            high = start
        if start >= far_edge_moves_from:
            low = stop - reach
            if stop - start > 1:
                yield Tile(range(start, stop - 1), range(start - reach + 1, low), Shape.REVERSED)
        if low < high:
            yield Tile(range(start, stop), range(low, high), Shape.FULL)


def _shifted(chunks: Sequence[range]) -> list[tuple[range, int]]:
    """Returns each chunk with the offset that turns its token indices into rows of the rank's tensor."""
    rows = itertools.accumulate((len(chunk) for chunk in chunks), initial=0)
    return [(chunk, row - chunk.start) for chunk, row in zip(chunks, rows, strict=False)]


def _within(span: range, bounds: range) -> range:
    return range(max(span.start, bounds.start), min(span.stop, bounds.stop))


def _moved(span: range, shift: int) -> range:
    return range(span.start + shift, span.stop + shift)
