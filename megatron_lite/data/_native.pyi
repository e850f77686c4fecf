"""The C++ extension, built from csrc/. Anything out of bounds is an IndexError."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import ArrayLike

def shuffled_range(start: int, stop: int, seed: int) -> np.ndarray:
    """Returns start .. stop - 1 as int64, in an order that only the 64-bit seed decides."""

def permuted(position: int, count: int, seed: int) -> int:
    """Returns item `position` of a shuffle of 0 .. count - 1, in constant time and memory."""

def first_misplaced_document(lengths: np.ndarray, byte_offsets: np.ndarray, token_bytes: int) -> int:
    """Returns the first document with a negative length or that does not follow on from the one before, or -1."""

class DamagedIndex(Exception):
    """Stored bytes are not those that were written."""

class Draws:
    """The random numbers of Fisher-Yates shuffles."""

    @staticmethod
    def split_mix(seed: int) -> Draws:
        """Returns those of `shuffled_range`."""
    @staticmethod
    def numpy(seed: int) -> Draws:
        """Returns those of numpy's `RandomState(seed).shuffle`. Each shuffle goes on where the one before ended."""

class ShuffleTable:
    """Writes and reads the bytes of a stored shuffle, as csrc/shuffle_table.h lays them out. It holds none itself."""

    def __init__(self, count: int, item_bytes: int, salt: int) -> None: ...
    @property
    def nbytes(self) -> int: ...
    def write(
        self,
        parts: Sequence[int],
        draws: Draws,
        lengths: np.ndarray | None,
        block_bits: int,
        scratch: int,
        write: Callable[[bytes], object],
    ) -> None:
        """Cuts 0 .. count - 1 into parts of these sizes, shuffles each, and passes the table to `write` piece by piece.

        With `lengths`, the items are documents, whose numbers start from 0 again after the last. A part of more than
        2^block_bits items takes 8 bytes for each in the open file `scratch`.
        """
    def items(self, content: np.ndarray, places: Sequence[int]) -> list[int]: ...
    def documents(self, content: np.ndarray, lengths: np.ndarray, start: int, count: int) -> list[list[int]]:
        """Returns what `tokens` reads for one start: each document, the tokens skipped in it, and those taken."""
    def tokens(
        self,
        content: np.ndarray,
        tokens: np.ndarray,
        lengths: np.ndarray,
        byte_offsets: np.ndarray,
        starts: Sequence[int],
        count: int,
    ) -> np.ndarray:
        """Joins the table's documents into a stream, and returns a row of `count` of its tokens for each start."""

class HalvingBlend:
    """Interleaves sources by whole weights, in logarithmic time and with no table."""

    def __init__(self, weights: Sequence[int]) -> None: ...
    def locate(self, position: int) -> tuple[int, int]:
        """Returns the source of a position, and how many earlier positions have the same source."""
    def counts(self, length: int) -> list[int]:
        """Returns how many of the first `length` positions each source serves."""

class GreedyBlend:
    """Interleaves sources as Megatron does, by shares that add up to 1. It goes through all earlier positions."""

    def __init__(self, shares: Sequence[float]) -> None: ...
    def locate(self, position: int) -> tuple[int, int]: ...
    def counts(self, length: int) -> list[int]: ...

class MappedFile:
    """A read-only memory map of a file, which outlives the descriptor."""

    def __init__(self, descriptor: int, size: int) -> None: ...
    def __buffer__(self, flags: int, /) -> memoryview: ...

class DatasetBuilder:
    """Writes to two open files, after the documents and tokens that they hold. Ids are uint16 if narrow, else int32."""

    def __init__(
        self, bin_descriptor: int, idx_descriptor: int, narrow: bool, vocab_size: int, documents: int, tokens: int
    ) -> None: ...
    @property
    def documents(self) -> int: ...
    @property
    def tokens(self) -> int: ...
    def add(self, documents: Sequence[ArrayLike], ending: ArrayLike = ()) -> None:
        """Appends whole documents, each followed by the ids of `ending`."""
    def add_tokens(self, ids: ArrayLike) -> None:
        """Appends any part of the token stream. `add_lengths` says, before or after, where its documents end."""
    def add_lengths(self, lengths: ArrayLike) -> None: ...
    def flush(self) -> None: ...
    def finish(self, boundaries: ArrayLike = ()) -> None:
        """Completes the index. `boundaries` is for files whose documents have several sequences."""
