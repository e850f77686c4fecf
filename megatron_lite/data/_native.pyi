"""The C++ extension, built from csrc/. Anything out of bounds is an IndexError."""

from collections.abc import Sequence

import numpy as np

def shuffled_range(start: int, stop: int, seed: int) -> np.ndarray:
    """start .. stop - 1 as int64, in an order that only the 64-bit seed decides."""

def permuted(position: int, count: int, seed: int) -> int:
    """Item `position` of a shuffle of 0 .. count - 1, in constant time and memory."""

def first_misplaced_document(lengths: np.ndarray, byte_offsets: np.ndarray, token_bytes: int) -> int:
    """The first document with a negative length or that does not follow on from the one before, or -1."""

class SampleIndex:
    """The samples of the stream made by joining the documents listed in `order`."""

    def __init__(
        self, tokens: np.ndarray, lengths: np.ndarray, byte_offsets: np.ndarray, order: np.ndarray, seq_length: int
    ) -> None: ...
    def __len__(self) -> int: ...
    def read(self, samples: Sequence[int]) -> np.ndarray:
        """One row of seq_length + 1 tokens for each sample."""

class DatasetBuilder:
    """Writes to two open files. It picks the token type from the size of the vocabulary."""

    def __init__(self, bin_descriptor: int, idx_descriptor: int, vocab_size: int) -> None: ...
    def add(self, documents: Sequence[Sequence[int]]) -> None: ...
    def finish(self) -> None: ...
