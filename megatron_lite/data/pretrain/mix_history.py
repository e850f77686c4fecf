"""A run's sources and mixes. The source and the position of every training sample are a pure function of them."""

import bisect
import hashlib
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import cached_property
from typing import Any

from megatron_lite.data import _native
from megatron_lite.data.pretrain.blend import blend_order
from megatron_lite.utils.stored import StoredRecord


@dataclass(frozen=True)
class SourceRecord(StoredRecord):
    """A source of training samples. Two records are equal if they cut the same tokens into samples in the same way."""

    name: str = field(compare=False)  # in the logs
    prefix: str = field(compare=False)  # where its files were last seen
    digest: str  # of their content
    documents: int  # to train on, which are the corpus's first
    tokens: int  # in those
    seq_length: int
    seed: int  # the run's
    mask: str | None = field(default=None, compare=False)  # a digest of the loss mask that it last had

    stored_keys = ("name", "prefix", "digest", "documents", "tokens", "seq_length", "seed", "mask")

    @property
    def per_epoch(self) -> int:
        return (self.tokens - 1) // self.seq_length


@dataclass(frozen=True)
class Mix(StoredRecord):
    """Weighted sources, which serve the run's samples from `first_sample` on."""

    after_step: int
    first_sample: int
    sources: list[int]  # their numbers in the history
    weights: list[float]

    stored_keys = ("after_step", "first_sample", "sources", "weights")

    @property
    def shares(self) -> dict[int, Fraction]:
        exact = [Fraction(str(weight)) for weight in self.weights]
        total = sum(exact)
        return {source: weight / total for source, weight in zip(self.sources, exact, strict=True)}


@dataclass(frozen=True)
class MixHistory:
    """The mixes of a run in order, past and planned. Each goes on in every source where those before it stopped."""

    sources: tuple[SourceRecord, ...] = ()  # in the order of their first use. A source's number seeds its shuffles.
    mixes: tuple[Mix, ...] = ()

    def locate(self, position: int) -> tuple[int, int]:
        """Returns the source of a sample of the run, and how many earlier samples have the same source."""
        number = self._mix_at(position)
        mix = self.mixes[number]
        place, served = self._orders[number].locate(position - mix.first_sample)
        return mix.sources[place], self._starts[number][mix.sources[place]] + served

    def counts(self, length: int) -> list[int]:
        """Returns how many of the run's first `length` samples each source serves."""
        number = self._mix_at(length)
        return self._advanced(self._starts[number], number, length)

    def shares(self, length: int) -> dict[int, float]:
        """Returns each source's share of the run's first `length` samples, as the weights have it."""
        mixes = self.before(length).mixes
        shares: dict[int, float] = defaultdict(float)
        for mix, end in zip(mixes, [*(mix.first_sample for mix in mixes[1:]), length], strict=True):
            for source, share in mix.shares.items():
                shares[source] += float(share * (end - mix.first_sample) / length)
        return shares

    def before(self, position: int) -> "MixHistory":
        """Returns the history without the mixes that begin at that sample or later, and the sources that they add."""
        mixes = tuple(mix for mix in self.mixes if mix.first_sample < position)
        return MixHistory(self.sources[: max((max(mix.sources) + 1 for mix in mixes), default=0)], mixes)

    def fingerprint(self) -> str:
        """Returns a digest of the order, wherever the files are."""
        sources = [replace(source, name="", prefix="") for source in self.sources]
        return hashlib.sha256(repr([sources, self.mixes]).encode()).hexdigest()[:16]

    def to_stored(self) -> dict[str, Any]:
        sources = [source.to_stored() for source in self.sources]
        return {"sources": sources, "mixes": [mix.to_stored() for mix in self.mixes]}

    @staticmethod
    def from_stored(stored: Mapping[str, Any]) -> "MixHistory":
        sources = tuple(map(SourceRecord.from_stored, stored["sources"]))
        return MixHistory(sources, tuple(map(Mix.from_stored, stored["mixes"])))

    def _mix_at(self, position: int) -> int:
        return bisect.bisect_right(self.mixes, position, key=lambda mix: mix.first_sample) - 1

    @cached_property
    def _orders(self) -> list[_native.HalvingBlend]:
        return [blend_order(mix.weights) for mix in self.mixes]

    @cached_property
    def _starts(self) -> list[list[int]]:
        """Each source's position at the start of each mix."""
        starts = [[0] * len(self.sources)]
        for number, following in enumerate(self.mixes[1:]):
            starts.append(self._advanced(starts[-1], number, following.first_sample))
        return starts

    def _advanced(self, start: list[int], number: int, end: int) -> list[int]:
        """Returns the sources' positions once mix `number`, which found them at `start`, has reached sample `end`."""
        mix, positions = self.mixes[number], list(start)
        for source, served in zip(mix.sources, self._orders[number].counts(end - mix.first_sample), strict=True):
            positions[source] += served
        return positions
