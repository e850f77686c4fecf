"""Fixed-length samples cut from the joined documents of one corpus, in an order that is a pure function."""

import copy
from collections.abc import Sequence

import numpy as np

from megatron_lite.data import _native
from megatron_lite.data.indexed.dataset import IndexedDataset
from megatron_lite.data.samples import IGNORED_LABEL, group_positions, next_token_batch
from megatron_lite.utils.seeds import derive_seed


class PackedSamples:
    """Every epoch shuffles the documents, joins them, cuts the stream into samples and shuffles those.

    Without a seed the documents stay in file order and the samples get one fixed shuffle. That suits evaluation: runs
    with different seeds can be compared, and a short evaluation still reads from all over its split.
    """

    def __init__(
        self,
        corpus: IndexedDataset,
        documents: range,
        seq_length: int,
        vocab_size: int,
        seed: int | None,
        mask: IndexedDataset | None = None,
    ) -> None:
        self.corpus, self.mask = corpus, mask
        self._mask_reader: PackedSamples | None = None
        self.documents = documents
        self.seq_length = seq_length
        self.token_count = corpus.count_tokens(documents)
        self.per_epoch = max(self.token_count - 1, 0) // seq_length
        self.vocab_size = vocab_size
        self._seed = seed
        self._indices: dict[int, _native.SampleIndex] = {}

    def batch(self, positions: Sequence[int]) -> dict[str, np.ndarray]:
        if self.mask is not None and self._mask_reader is None:
            # A copy of this object, made before anything is cached, goes through the mask in the same order.
            self._mask_reader = copy.copy(self)
            self._mask_reader.corpus, self._mask_reader._indices = self.mask, {}
        for corpus in (self.corpus, self.mask):
            if corpus is not None:
                corpus.require_not_truncated()
        tokens = self._read(positions)
        self.corpus.check_ids(tokens, self.vocab_size)
        batch = next_token_batch(tokens)
        if self._mask_reader is not None:
            batch["labels"][self._mask_reader._read(positions)[:, 1:] == 0] = IGNORED_LABEL
        return batch

    def _read(self, positions: Sequence[int]) -> np.ndarray:
        tokens = np.empty((len(positions), self.seq_length + 1), np.int64)
        locations = [divmod(int(position), self.per_epoch) for position in positions]
        for epoch, (rows, visits) in group_positions(locations).items():
            seed = derive_seed("samples", str(self._seed), epoch)
            tokens[rows] = self._index(epoch).read([_native.permuted(at, self.per_epoch, seed) for at in visits])
        return tokens

    def _index(self, epoch: int) -> _native.SampleIndex:
        if epoch not in self._indices:
            # The epoch before stays, as the micro-batches of a step that straddles two come in any order.
            self._indices = {kept: index for kept, index in self._indices.items() if abs(kept - epoch) == 1}
            self._indices[epoch] = self._join(self._document_order(epoch))
        return self._indices[epoch]

    def _join(self, order: np.ndarray) -> _native.SampleIndex:
        corpus = self.corpus
        return _native.SampleIndex(corpus.tokens, corpus.lengths, corpus.byte_offsets, order, self.seq_length)

    def _document_order(self, epoch: int) -> np.ndarray:
        start, stop = self.documents.start, self.documents.stop
        if self._seed is None:
            return np.arange(start, stop, dtype=np.int64)
        return _native.shuffled_range(start, stop, derive_seed("documents", self._seed, epoch))
