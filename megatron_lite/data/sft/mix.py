"""The order in which fine-tuning reads several sources that have weights."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache

from megatron_lite.data.pretrain.blend import blend_order
from megatron_lite.utils.stored import StoredRecord

_blend_order = lru_cache(maxsize=4)(blend_order)


@dataclass(frozen=True)
class ExampleMix(StoredRecord):
    """Interleaves sources from one sample of a run on. It knows them by their content, so files may be renamed."""

    digests: Sequence[str]
    weights: Sequence[float]
    first_sample: int = 0
    read_before: Mapping[str, int] = field(default_factory=dict)  # under earlier mixes, by digest

    stored_keys = ("digests", "weights", "first_sample", "read_before")

    def locate(self, position: int) -> tuple[int, int]:
        """Returns the source of a position, and how many of its examples the run has read before."""
        source, count = _blend_order(tuple(self.weights)).locate(position - self.first_sample)
        return source, self.read_before.get(self.digests[source], 0) + count

    def following(self, earlier: "ExampleMix", consumed: int) -> "ExampleMix":
        """Returns this mix for a run that has read `consumed` samples, so that each source goes on where it stood."""
        if (list(earlier.digests), list(earlier.weights)) == (list(self.digests), list(self.weights)):
            return earlier
        read = dict(earlier.read_before)
        counts = _blend_order(tuple(earlier.weights)).counts(consumed - earlier.first_sample)
        for digest, count in zip(earlier.digests, counts, strict=True):
            read[digest] = read.get(digest, 0) + count
        return replace(self, first_sample=consumed, read_before=read)
