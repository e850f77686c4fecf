"""Deals the examples of a global batch into rows of near-equal work, one for each micro-batch of each rank."""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass

_ALIGNMENT = 16
_LENGTHS_PER_DOUBLING = 16


@dataclass(frozen=True)
class Packing:
    """Packs the examples of one global batch, so a step has the same examples as it would have with padding."""

    crossover_length: int  # the length at which a sequence's attention costs as much as its other layers

    def deal(self, lengths: Sequence[Sequence[int]], capacity: int, ranks: int, fewest: int) -> list[list[list[int]]]:
        """Returns the numbers of the examples in each row of each rank. All have as many rows, at least `fewest`.

        `lengths` are those of each example's sequences, which stay together. A row takes `capacity` tokens.
        """
        sizes = [sum(each) for each in lengths]
        work = [sum(length * (self.crossover_length + length) for length in each) for each in lengths]
        rounds = max(fewest, -(-sum(sizes) // (capacity * ranks)))
        while (rows := _balanced_rows(sizes, work, capacity, rounds * ranks)) is None:
            rounds += 1 + rounds // 32
        # Like rows run at the same time, the fullest first. Dealing back and forth evens out the ranks' totals.
        by_round = [rows[number * ranks :][:ranks][:: -1 if number % 2 else 1] for number in range(rounds)]
        return [list(own) for own in zip(*by_round, strict=True)]


def row_length(tokens: int) -> int:
    """Rounds a row up to one of few lengths, whose kernels and memory blocks can then be used again."""
    unit = max(_ALIGNMENT, 2 ** tokens.bit_length() // (2 * _LENGTHS_PER_DOUBLING))
    return max(1, -(-tokens // unit)) * unit


def _balanced_rows(sizes: Sequence[int], work: Sequence[int], capacity: int, count: int) -> list[list[int]] | None:
    """Gives the costliest example to the idlest row that has room. Returns the rows, busiest first, or None."""
    rows: list[list[int]] = [[] for _ in range(count)]
    idlest = [(0, row, 0) for row in range(count)]  # a heap of each row's work, number and tokens
    for example in sorted(range(len(sizes)), key=lambda number: -work[number]):
        too_full = []
        while idlest and idlest[0][2] + sizes[example] > capacity:
            too_full.append(heapq.heappop(idlest))
        if not idlest:
            return None
        row_work, row, tokens = idlest[0]
        rows[row].append(example)
        heapq.heapreplace(idlest, (row_work + work[example], row, tokens + sizes[example]))
        for entry in too_full:
            heapq.heappush(idlest, entry)
    return [rows[row] for _, row, _ in sorted(idlest, reverse=True)]
