"""Which samples make up each rank's micro-batches. It looks at the whole batch, so all ranks come to one answer."""

from collections.abc import Sequence


def own_shares(
    positions: Sequence[int], sizes: Sequence[int] | None, share_size: int, rank: int, ranks: int
) -> list[Sequence[int]]:
    """One share for each round. In the last, it may be short or empty.

    Samples that have `sizes` go longest first, so that a round's are alike and memory peaks at once. They are dealt
    back and forth, so that the ranks have equal work.
    """
    per_round = share_size * ranks
    starts = range(0, len(positions), per_round)
    if sizes is None:
        return [positions[start + rank * share_size :][:share_size] for start in starts]
    ordered = [position for _, position in sorted(zip(sizes, positions, strict=True), reverse=True)]
    turns = (rank, 2 * ranks - 1 - rank)
    return [
        [each for turn, each in enumerate(ordered[start : start + per_round], start) if turn % (2 * ranks) in turns]
        for start in starts
    ]
