"""Interleaving the samples of several corpora by weight."""

import bisect
import itertools
import math
from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from megatron_lite.data.packed_samples import PackedSamples
from megatron_lite.data.samples import group_positions


class BlendOrder:
    """Which source serves each position, with no table and no randomness.

    The sources are halved again and again. Of the first n positions that reach a group of sources, the left half takes
    its share of n, rounded. So every stretch of the run holds each source in proportion, to within a few samples.
    """

    def __init__(self, weights: Sequence[float]) -> None:
        # Whole numbers keep the arithmetic exact at any position.
        exact = [Fraction(str(weight)) for weight in weights]
        scale = math.lcm(*(weight.denominator for weight in exact))
        self._running = [0, *itertools.accumulate(int(weight * scale) for weight in exact)]

    def locate(self, position: int) -> tuple[int, int]:
        """The source of a position, and how many earlier positions have the same source."""
        low, high = 0, len(self._running) - 1
        while high - low > 1:
            went_left = self._left_count(position, low, high)
            if self._left_count(position + 1, low, high) > went_left:
                high, position = (low + high) // 2, went_left
            else:
                low, position = (low + high) // 2, position - went_left
        return low, position

    def counts(self, length: int) -> list[int]:
        """How many of the first `length` positions each source serves."""
        return self._counts(length, 0, len(self._running) - 1)

    def _counts(self, length: int, low: int, high: int) -> list[int]:
        if high - low == 1:
            return [length]
        left, middle = self._left_count(length, low, high), (low + high) // 2
        return self._counts(left, low, middle) + self._counts(length - left, middle, high)

    def _left_count(self, length: int, low: int, high: int) -> int:
        left, total = (self._running[end] - self._running[low] for end in ((low + high) // 2, high))
        return (2 * length * left + total) // (2 * total)


class BlendedSamples:
    """With `repeat`, each source goes through its own epochs. Without, the blend ends when one source runs out."""

    def __init__(self, sources: Sequence[PackedSamples], weights: Sequence[float], repeat: bool) -> None:
        self._sources = sources
        self._order = BlendOrder(weights)
        total = sum(source.per_epoch for source in sources)
        self.per_epoch = total if repeat else bisect.bisect_left(range(total + 1), True, key=self._repeats_within) - 1

    def batch(self, positions: Sequence[int]) -> dict[str, np.ndarray]:
        empty = self._sources[0].batch([])
        batch = {name: np.empty((len(positions), *array.shape[1:]), array.dtype) for name, array in empty.items()}
        places = [self._order.locate(int(position)) for position in positions]
        for source, (rows, source_positions) in group_positions(places).items():
            for name, array in self._sources[source].batch(source_positions).items():
                batch[name][rows] = array
        return batch

    def _repeats_within(self, length: int) -> bool:
        counts = self._order.counts(length)
        return any(count > source.per_epoch for count, source in zip(counts, self._sources, strict=True))
