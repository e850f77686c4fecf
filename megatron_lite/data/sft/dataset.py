"""Fine-tuning examples as the samples of a run."""

import hashlib
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TypeGuard

import numpy as np

from megatron_lite.data import _native
from megatron_lite.data.samples import Samples
from megatron_lite.data.sft.example import SftExample
from megatron_lite.data.sft.mix import ExampleMix
from megatron_lite.data.sft.packing import Packing
from megatron_lite.data.sft.rows import Arrays, encoder_decoder_batch, packed_batch, padded_batch
from megatron_lite.utils.seeds import derive_seed


@dataclass(frozen=True)
class SftDataset:
    """Serves fine-tuning examples in batches, shuffled anew in each epoch if there is a seed."""

    examples: Sequence[SftExample]
    has_encoder: bool
    seed: int | None = None
    sources: Mapping[str, range] = field(default_factory=dict)  # their examples by name, if they are kept apart
    mix: ExampleMix | None = None  # with one, the sources are interleaved, and each has epochs of its own
    packing: Packing | None = None
    reference_log_probs: Mapping[int, float] | None = None  # for DPO, by each sequence's digest

    @property
    def per_epoch(self) -> int:
        return len(self.examples)

    @property
    def holds_pairs(self) -> bool:
        return bool(self.examples) and self.examples[0].rejected is not None

    def sequences(self) -> Iterator[SftExample]:
        return (sequence for example in self.examples for sequence in example.sequences)

    def number_at(self, position: int) -> int:
        """Returns the number of the example that is read at a position of the run."""
        numbers, name = range(len(self.examples)), "pairs"  # the name seeds the shuffle, so it must never change
        if self.mix:
            source, position = self.mix.locate(position)
            numbers, name = list(self.sources.values())[source], self.mix.digests[source]
        epoch, visit = divmod(position, len(numbers))
        if self.seed is None:
            return numbers[visit]
        return numbers[_native.permuted(visit, len(numbers), derive_seed(name, self.seed, epoch))]

    def at(self, position: int) -> SftExample:
        return self.examples[self.number_at(position)]

    def sizes(self, positions: Sequence[int]) -> list[int]:
        return [sum(sequence.length for sequence in example.sequences) for example in map(self.at, positions)]

    def batch(self, positions: Sequence[int]) -> Arrays:
        examples = [self.at(position) for position in positions]
        if self.has_encoder:
            return encoder_decoder_batch(examples)
        return self._with_reference(padded_batch(examples), examples)

    def packed_rows(
        self, positions: Sequence[int], micro_batch_size: int, rank: int, ranks: int, fewest: int
    ) -> Iterator[tuple[list[int], Arrays]]:
        """Yields the positions and the arrays of each of a rank's micro-batches.

        Before it is rounded up, none has more tokens than the largest padded micro-batch could.
        """
        assert self.packing
        examples = [self.at(position) for position in positions]
        lengths = [_input_lengths(example) for example in examples]
        for row in self.packing.deal(lengths, micro_batch_size * self._longest, ranks, fewest)[rank]:
            own = [examples[number] for number in row]
            yield [positions[number] for number in row], self._with_reference(packed_batch(own, self.holds_pairs), own)

    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        for each in self.sequences():
            digest.update(
                b"%d %d %b%b" % (len(each.source), len(each.target), each.source.tobytes(), each.target.tobytes())
            )
        if self.mix:
            digest.update(repr(list(self.mix.weights)).encode())
        return digest.hexdigest()[:16]

    @cached_property
    def _longest(self) -> int:
        return max(sum(_input_lengths(example)) for example in self.examples)

    def _with_reference(self, arrays: Arrays, examples: Sequence[SftExample]) -> Arrays:
        """Adds "reference_log_probs", which has each sample's chosen and rejected answer in turn."""
        if self.reference_log_probs is None:
            return arrays
        # Reading ahead reaches past the run's end, whose pairs have not been scored.
        known = [self.reference_log_probs.get(each.digest, math.nan) for pair in examples for each in pair.sequences]
        padding = [0.0] * (2 * len(arrays["sample_sizes"]) - len(known))
        return arrays | {"reference_log_probs": np.array([*known, *padding], np.float64)}


def is_packed(samples: Samples) -> TypeGuard[SftDataset]:
    return isinstance(samples, SftDataset) and samples.packing is not None


def _input_lengths(example: SftExample) -> list[int]:
    """Returns each sequence's length without its last token, which a causal model does not read."""
    return [sequence.length - 1 for sequence in example.sequences]
