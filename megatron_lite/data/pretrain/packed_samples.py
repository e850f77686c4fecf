"""Fixed-length samples cut from the joined documents of one corpus, in an order that is a pure function."""

from collections.abc import Sequence

import numpy as np

from megatron_lite.data import _native
from megatron_lite.data.indexed.dataset import IndexedDataset
from megatron_lite.data.pretrain.sample_index import DocumentPart, SampleIndex, Shuffle
from megatron_lite.data.samples import IGNORED_LABEL, group_positions, next_token_batch
from megatron_lite.utils.seeds import derive_seed


class PackedSamples:
    """Serves one corpus. Each epoch shuffles the documents, joins them, cuts samples and shuffles those.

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
        self.documents = documents
        self.seq_length = seq_length
        self.token_count = corpus.count_tokens(documents)
        self.per_epoch = max(self.token_count - 1, 0) // seq_length
        self.vocab_size = vocab_size
        self._seed = seed
        self._indices: dict[int, SampleIndex] = {}

    def batch(self, positions: Sequence[int]) -> dict[str, np.ndarray]:
        for corpus in (self.corpus, self.mask):
            if corpus is not None:
                corpus.require_not_truncated()
        tokens = self._read(self.corpus, positions)
        self.corpus.check_ids(tokens, self.vocab_size)
        batch = next_token_batch(tokens)
        if self.mask is not None:
            batch["labels"][self._read(self.mask, positions)[:, 1:] == 0] = IGNORED_LABEL
        return batch

    def documents_at(self, position: int) -> list[DocumentPart]:
        """Returns the documents of a training sample."""
        assert self._seed is not None
        epoch, visit = divmod(position, self.per_epoch)
        return self._index(self._seed, epoch).documents_in(self._visited(epoch, [visit])[0], self.seq_length)

    def _visited(self, epoch: int, visits: Sequence[int]) -> list[int]:
        """Returns the sample of an epoch's stream that each of these visits reads."""
        seed = derive_seed("samples", str(self._seed), epoch)
        return [_native.permuted(at, self.per_epoch, seed) for at in visits]

    def _read(self, files: IndexedDataset, positions: Sequence[int]) -> np.ndarray:
        """Returns a row for each position from `files`, which are the corpus or its mask."""
        tokens = np.empty((len(positions), self.seq_length + 1), np.int64)
        locations = [divmod(int(position), self.per_epoch) for position in positions]
        for epoch, (rows, visits) in group_positions(locations).items():
            samples = self._visited(epoch, visits)
            if self._seed is None:
                tokens[rows] = self._read_in_file_order(files, samples)
            else:
                tokens[rows] = self._index(self._seed, epoch).read(files, samples, self.seq_length)
        return tokens

    def _read_in_file_order(self, files: IndexedDataset, samples: Sequence[int]) -> list[np.ndarray]:
        """Reads samples straight from the token file, which is the stream of its documents and needs no index."""
        stream = files.tokens[files.tokens_before(self.documents.start) :]
        return [stream[sample * self.seq_length : (sample + 1) * self.seq_length + 1] for sample in samples]

    def _index(self, seed: int, epoch: int) -> SampleIndex:
        if epoch not in self._indices:
            # The epoch before stays, as the micro-batches of a step that straddles two come in any order.
            self._indices = {kept: index for kept, index in self._indices.items() if abs(kept - epoch) == 1}
            shuffle = Shuffle("split_mix", derive_seed("documents", seed, epoch), (len(self.documents),))
            self._indices[epoch] = SampleIndex(self.corpus, self.documents, shuffle)
        return self._indices[epoch]
