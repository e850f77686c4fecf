"""The training samples of megatron-core, in its order. Unlike ours, that order depends on the length of the run."""

import math
from collections.abc import Sequence

import numpy as np

from megatron_lite.data import _native
from megatron_lite.data.indexed.dataset import IndexedDataset
from megatron_lite.data.pretrain.blend import BlendedSamples, blend_order
from megatron_lite.data.pretrain.packed_samples import PackedSamples
from megatron_lite.data.pretrain.sample_index import DocumentPart, SampleIndex, Shuffle
from megatron_lite.utils.errors import require

# A last epoch of which the run needs less than this fraction is shuffled apart from the others.
_SHORT_EPOCH = 0.8
# Each source of a weighted blend is built for this much more than its fraction of the run.
_SURPLUS = 0.005


class MegatronSamples(PackedSamples):
    """Samples for which the documents of all epochs are shuffled as one list, and then all samples are."""

    def __init__(self, part: PackedSamples, seed: int, wanted: int) -> None:
        super().__init__(part.corpus, part.documents, part.seq_length, part.vocab_size, seed, part.mask)
        epochs = -(-(wanted * self.seq_length + 1) // self.token_count)
        before_last = self._samples_in(epochs - 1)
        is_last_short = epochs > 1 and wanted - before_last < int(_SHORT_EPOCH * self.per_epoch)
        mixed_epochs = epochs - 1 if is_last_short else epochs
        self._sample_count, mixed_samples = self._samples_in(epochs), self._samples_in(mixed_epochs)
        shuffle = Shuffle(
            "numpy",
            seed,
            document_parts=(mixed_epochs * len(self.documents), (epochs - mixed_epochs) * len(self.documents)),
            sample_parts=(mixed_samples, self._sample_count - mixed_samples),
        )
        self._whole_run = SampleIndex(self.corpus, self.documents, shuffle)

    def _samples_in(self, epochs: int) -> int:
        return (epochs * self.token_count - 1) // self.seq_length

    def _read(self, files: IndexedDataset, positions: Sequence[int]) -> np.ndarray:
        if not len(positions):  # a blend asks for the shapes, which must not build an index
            return super()._read(files, positions)
        return self._whole_run.read(files, self._samples_at(positions), self.seq_length)

    def documents_at(self, position: int) -> list[DocumentPart]:
        return self._whole_run.documents_in(self._samples_at([position])[0], self.seq_length)

    def _samples_at(self, positions: Sequence[int]) -> list[int]:
        return self._whole_run.samples_at([position % self._sample_count for position in positions])


def in_megatron_order(
    parts: Sequence[PackedSamples], weights: Sequence[float] | None, seed: int, length: int
) -> BlendedSamples:
    require(seed < 2**32, f"--data-order megatron needs a --seed below 2^32, as Megatron does, but it is {seed}.")
    if weights is not None:
        fractions: Sequence[float] = _normalized(weights)
        wanted = [math.ceil(math.ceil(length * fraction) * (1 + _SURPLUS)) for fraction in fractions]
    elif len(parts) == 1:
        return BlendedSamples({0: MegatronSamples(parts[0], seed, length)}, blend_order([1]), parts[0].per_epoch)
    else:
        fractions = wanted = [part.per_epoch for part in parts]
    sources = [MegatronSamples(part, seed, count) for part, count in zip(parts, wanted, strict=True)]
    # Megatron normalizes given weights twice, which can move their last bits and so break a tie.
    order = _native.GreedyBlend(_normalized(fractions))
    return BlendedSamples(dict(enumerate(sources)), order, sum(part.per_epoch for part in parts))


def _normalized(weights: Sequence[float]) -> list[float]:
    values = np.array(weights, np.float64)
    return (values / values.sum()).tolist()
