"""The sample index: a stored shuffle of a split's documents, through which samples are found and read."""

import os
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import astuple, dataclass
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from megatron_lite.data import _native
from megatron_lite.data.indexed.dataset import IndexedDataset
from megatron_lite.data.indexed.index_cache import CacheEntry, Write
from megatron_lite.utils.seeds import derive_seed

# A build holds 24 bytes for each place of one block. Blocks grow to stay few, as each pair of them costs a read.
_LEAST_BLOCK_BITS, _MOST_BLOCK_BITS, _BLOCK_COUNT_BITS = 20, 24, 9
_SCRATCH_ITEM_BYTES = 8


class DocumentPart(NamedTuple):
    """The stretch of a document that lies in a sample."""

    document: int  # its number in the corpus
    first_token: int
    tokens: int


@dataclass(frozen=True)
class Shuffle:
    """Lists of documents and then of samples, which one generator shuffles in turn, each part by itself."""

    generator: Literal["split_mix", "numpy"]
    seed: int
    document_parts: tuple[int, ...]  # their sizes. The list holds the split's documents over and over.
    sample_parts: tuple[int, ...] = ()

    def draws(self) -> _native.Draws:
        return _native.Draws.numpy(self.seed) if self.generator == "numpy" else _native.Draws.split_mix(self.seed)


class SampleIndex:
    """One shuffle of a range of a corpus's documents. It is built, or found in the corpus's cache, when first read."""

    def __init__(self, corpus: IndexedDataset, documents: range, shuffle: Shuffle) -> None:
        self._split = slice(documents.start, documents.stop)
        self._lengths = corpus.lengths[self._split]
        # All that the bytes depend on. The corpus counts by its content, so copies of it share one index.
        key = repr((corpus.lengths_digest.hex(), documents.start, documents.stop, *astuple(shuffle)))
        samples = sum(shuffle.sample_parts)
        self._documents = _table(sum(shuffle.document_parts), len(documents), derive_seed("documents", key))
        self._samples = _table(samples, samples, derive_seed("samples", key))
        # A bound method would make a cycle, and a past epoch's memory would wait for the garbage collector.
        build = partial(_build, corpus, self._split, shuffle, self._documents, self._samples)
        self._entry = CacheEntry(corpus.cache, "index", key, self._documents.nbytes + self._samples.nbytes, build)

    def samples_at(self, places: Sequence[int]) -> list[int]:
        """Returns items of the shuffled list of samples."""
        return self._entry.read(lambda content: self._samples.items(content[self._documents.nbytes :], places))

    def read(self, files: IndexedDataset, samples: Sequence[int], seq_length: int) -> np.ndarray:
        """Returns seq_length + 1 tokens for each sample. `files` are the corpus, or others with the same lengths."""
        starts = [sample * seq_length for sample in samples]
        arrays = files.tokens, files.lengths[self._split], files.byte_offsets[self._split]
        return self._entry.read(
            lambda content: self._documents.tokens(content[: self._documents.nbytes], *arrays, starts, seq_length + 1)
        )

    def documents_in(self, sample: int, seq_length: int) -> list[DocumentPart]:
        """Returns where the seq_length + 1 tokens of a sample come from, in their order."""
        table, start = self._documents, sample * seq_length
        parts = self._entry.read(
            lambda content: table.documents(content[: table.nbytes], self._lengths, start, seq_length + 1)
        )
        return [DocumentPart(self._split.start + document, skipped, taken) for document, skipped, taken in parts]


def _table(count: int, distinct_items: int, salt: int) -> _native.ShuffleTable:
    return _native.ShuffleTable(count, 4 if distinct_items <= 2**32 else 8, salt)


def _build(
    corpus: IndexedDataset,
    split: slice,
    shuffle: Shuffle,
    documents: _native.ShuffleTable,
    samples: _native.ShuffleTable,
    write: Write,
    scratch_folder: Path | None,
) -> None:
    longest = max(shuffle.document_parts + shuffle.sample_parts)
    with ExitStack() as stack:
        block_bits, scratch = longest.bit_length(), -1  # one block, in memory
        if scratch_folder and block_bits > _LEAST_BLOCK_BITS:
            block_bits = min(max(block_bits - _BLOCK_COUNT_BITS, _LEAST_BLOCK_BITS), _MOST_BLOCK_BITS)
            scratch = stack.enter_context(tempfile.TemporaryFile(dir=scratch_folder)).fileno()
            os.posix_fallocate(scratch, 0, _SCRATCH_ITEM_BYTES * longest)
        draws = shuffle.draws()
        documents.write(shuffle.document_parts, draws, corpus.lengths[split], block_bits, scratch, write)
        samples.write(shuffle.sample_parts, draws, None, block_bits, scratch, write)
    if scratch_folder:  # other runs will trust this file
        corpus.require_same_lengths()
