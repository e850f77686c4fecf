"""Interleaving the samples of several corpora by weight. csrc/blend.h says which source serves which position."""

import bisect
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Protocol

import numpy as np

from megatron_lite.data import _native
from megatron_lite.data.pretrain.packed_samples import PackedSamples
from megatron_lite.data.samples import group_positions

_LARGEST_TOTAL_WEIGHT = 1 << 62


class BlendOrder(Protocol):
    def locate(self, position: int) -> tuple[int, int]:
        """Returns the source of a position, and how many earlier positions have the same source."""

    def counts(self, length: int) -> list[int]:
        """Returns how many of the first `length` positions each source serves."""


@dataclass(frozen=True)
class BlendedSamples:
    sources: Mapping[int, PackedSamples]  # by the numbers that `order` gives them
    order: BlendOrder
    per_epoch: int

    def batch(self, positions: Sequence[int]) -> dict[str, np.ndarray]:
        empty = next(iter(self.sources.values())).batch([])
        batch = {name: np.empty((len(positions), *array.shape[1:]), array.dtype) for name, array in empty.items()}
        locations = [self.order.locate(int(position)) for position in positions]
        for source, (rows, source_positions) in group_positions(locations).items():
            for name, array in self.sources[source].batch(source_positions).items():
                batch[name][rows] = array
        return batch


def blend(sources: Sequence[PackedSamples], weights: Sequence[float]) -> BlendedSamples | PackedSamples:
    """Interleaves the sources by weight, until one of them runs out."""
    if len(sources) == 1:
        return sources[0]
    order = blend_order(weights)

    def repeats_within(length: int) -> bool:
        return any(count > source.per_epoch for count, source in zip(order.counts(length), sources, strict=True))

    total = sum(source.per_epoch for source in sources)
    length = bisect.bisect_left(range(total + 1), True, key=repeats_within) - 1
    return BlendedSamples(dict(enumerate(sources)), order, length)


def blend_order(weights: Sequence[float]) -> _native.HalvingBlend:
    """Returns the order of a blend. The weights count exactly as they are written, to some 18 digits of their sum."""
    exact = [Fraction(str(weight)) for weight in weights]
    to_whole_numbers = Fraction(math.lcm(*(weight.denominator for weight in exact)))
    scale = min(to_whole_numbers, _LARGEST_TOTAL_WEIGHT / sum(exact, Fraction()))
    return _native.HalvingBlend([math.ceil(weight * scale) for weight in exact])
