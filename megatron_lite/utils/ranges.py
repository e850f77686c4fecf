"""Splitting rows and attention heads among ranks. Nothing has to divide evenly, and no weight is padded."""

from dataclasses import dataclass


def split_range(total: int, parts: int, index: int) -> range:
    """Returns part `index` of `range(total)`. The parts' sizes differ by at most one, and the larger come first."""
    size, extra = divmod(total, parts)
    start = index * size + min(index, extra)
    if index < extra:
        size += 1
    return range(start, start + size)


def aligned_split_range(total: int, parts: int, index: int) -> range:
    """Returns part `index` of one dimension of a matmul.

    Large parts are multiples of 64, as GPUs need for speed, all but perhaps the last.
    """
    unit = 64 if total >= 256 * parts else 1
    part = scaled(split_range(-(-total // unit), parts, index), unit)
    return range(part.start, min(part.stop, total))


def scaled(span: range, factor: int) -> range:
    return range(span.start * factor, span.stop * factor)


@dataclass(frozen=True)
class HeadSplit:
    query_heads: range
    kv_heads: range
    kv_holders: range  # the ranks that hold these same KV heads


def split_heads(heads: int, kv_heads: int, ranks: int, index: int) -> HeadSplit:
    """Returns the attention heads of rank `index`.

    Ranks get whole KV groups while there are enough. Beyond that, several ranks replicate one KV head and split its
    queries.
    """
    group_size = heads // kv_heads
    if ranks <= kv_heads:
        groups = split_range(kv_heads, ranks, index)
        return HeadSplit(scaled(groups, group_size), groups, range(index, index + 1))
    group = next(group for group in range(kv_heads) if index in split_range(ranks, kv_heads, group))
    holders = split_range(ranks, kv_heads, group)
    within = split_range(group_size, len(holders), index - holders.start)
    first = group * group_size
    return HeadSplit(range(first + within.start, first + within.stop), range(group, group + 1), holders)
