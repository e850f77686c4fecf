"""Who gets which rows and heads. Nothing has to divide evenly, and no weight is padded."""

from dataclasses import dataclass


def split_range(total: int, parts: int, index: int) -> range:
    """Shares differ by at most one, and the larger ones come first."""
    size, extra = divmod(total, parts)
    start = index * size + min(index, extra)
    return range(start, start + size + (index < extra))


def aligned_split_range(total: int, parts: int, index: int) -> range:
    """For a matmul's side. Large shares are multiples of 64, as GPUs need for speed, all but perhaps the last."""
    unit = 64 if total >= 256 * parts else 1
    share = scaled(split_range(-(-total // unit), parts, index), unit)
    return range(share.start, min(share.stop, total))


def scaled(span: range, factor: int) -> range:
    return range(span.start * factor, span.stop * factor)


@dataclass(frozen=True)
class HeadSplit:
    query_heads: range
    kv_heads: range
    kv_holders: range  # the ranks that hold these same KV heads


def split_heads(heads: int, kv_heads: int, ranks: int, index: int) -> HeadSplit:
    """Whole KV groups while there are enough. Beyond that, several ranks copy one KV head and split its queries."""
    group_size = heads // kv_heads
    if ranks <= kv_heads:
        groups = split_range(kv_heads, ranks, index)
        return HeadSplit(scaled(groups, group_size), groups, range(index, index + 1))
    group = next(group for group in range(kv_heads) if index in split_range(ranks, kv_heads, group))
    holders = split_range(ranks, kv_heads, group)
    within = split_range(group_size, len(holders), index - holders.start)
    first = group * group_size
    return HeadSplit(range(first + within.start, first + within.stop), range(group, group + 1), holders)
