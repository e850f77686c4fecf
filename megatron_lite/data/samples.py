"""What the training loop asks of any source of samples."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

import numpy as np

from megatron_lite.data import _native

IGNORED_LABEL = -100


class Samples(Protocol):
    @property
    def per_epoch(self) -> int | None:
        """The number of samples in one pass over the data, or None if it never ends."""

    def batch(self, positions: Sequence[int]) -> dict[str, np.ndarray]:
        """Int64 "tokens" and "labels", a row for each position. A row depends on its position alone.

        Where documents are kept apart, "documents" numbers those of a row from 0, and "positions" counts within each.
        """


@runtime_checkable
class SizedSamples(Samples, Protocol):
    """Samples that differ in length."""

    def sizes(self, positions: Sequence[int]) -> list[int]:
        """The tokens of each, without padding."""


@dataclass(frozen=True)
class MockSamples:
    """Endless uniformly random tokens."""

    seq_length: int
    vocab_size: int
    seed: int
    per_epoch: None = None

    def batch(self, positions: Sequence[int]) -> dict[str, np.ndarray]:
        width = self.seq_length + 1
        # A hash gives the same bytes for ever, which numpy's generators do not promise.
        noise = b"".join(hashlib.shake_128(b"%d %d" % (self.seed, at)).digest(4 * width) for at in positions)
        return next_token_batch(np.frombuffer(noise, "<u4").reshape(-1, width) % self.vocab_size)


def next_token_batch(rows: np.ndarray) -> dict[str, np.ndarray]:
    return {"tokens": rows[:, :-1].astype(np.int64), "labels": rows[:, 1:].astype(np.int64)}


def padded_rows(rows: Sequence[np.ndarray], fill: int = 0) -> np.ndarray:
    """On the right, and only as far as the longest."""
    grid = np.full((len(rows), max(map(len, rows))), fill, np.int64)
    for target, row in zip(grid, rows, strict=True):
        target[: len(row)] = row
    return grid


def shuffled_indices(count: int, *seed: int | str) -> list[int]:
    return _native.shuffled_range(0, count, derive_seed(*seed)).tolist()


def derive_seed(*parts: int | str) -> int:
    """A 64-bit seed of its own for each combination of parts."""
    return int.from_bytes(hashlib.sha256(" ".join(map(str, parts)).encode()).digest()[:8], "little")


def group_positions(places: Sequence[tuple[int, int]]) -> dict[int, tuple[list[int], list[int]]]:
    """From each row's group and position in it, to each group's rows and positions: a group is then read at once."""
    groups: dict[int, tuple[list[int], list[int]]] = {}
    for row, (group, position) in enumerate(places):
        rows, positions = groups.setdefault(group, ([], []))
        rows.append(row)
        positions.append(position)
    return groups
