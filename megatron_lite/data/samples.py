"""What the training loop asks of any source of samples."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

import numpy as np

IGNORED_LABEL = -100


class Samples(Protocol):
    @property
    def per_epoch(self) -> int | None:
        """Returns the number of samples in one pass over the data, or None if it never ends."""

    def batch(self, positions: Sequence[int]) -> dict[str, np.ndarray]:
        """Returns int64 "tokens" and "labels", a row for each position. A row depends on its position alone.

        Where documents are kept apart, "documents" numbers those of a row from 0, and "positions" counts within each.
        """


@runtime_checkable
class SizedSamples(Samples, Protocol):
    """Samples that differ in length."""

    def sizes(self, positions: Sequence[int]) -> list[int]:
        """Returns each sample's number of tokens, without padding."""


@dataclass(frozen=True)
class MockSamples:
    """Endless uniformly random tokens."""

    seq_length: int
    vocab_size: int
    seed: int
    per_epoch: None = None
    document_length: int | None = None  # on average. Token 0 then ends each document.

    def batch(self, positions: Sequence[int]) -> dict[str, np.ndarray]:
        width = self.seq_length + 1
        # A hash gives the same bytes for ever, which numpy's generators do not promise.
        noise = b"".join(hashlib.shake_128(b"%d %d" % (self.seed, at)).digest(4 * width) for at in positions)
        draws = np.frombuffer(noise, "<u4").reshape(-1, width)
        tokens = draws % self.vocab_size
        if self.document_length:
            tokens[(draws >> 20) % self.document_length == 0] = 0
        return next_token_batch(tokens)


def next_token_batch(rows: np.ndarray) -> dict[str, np.ndarray]:
    return {"tokens": rows[:, :-1].astype(np.int64), "labels": rows[:, 1:].astype(np.int64)}


def padded_rows(rows: Sequence[np.ndarray], fill: int = 0) -> np.ndarray:
    """Stacks the rows, padded on the right to the length of the longest."""
    grid = np.full((len(rows), max(map(len, rows))), fill, np.int64)
    for target, row in zip(grid, rows, strict=True):
        target[: len(row)] = row
    return grid


def up_to_last_label(labels: np.ndarray) -> np.ndarray:
    """Marks each row's tokens up to its last label. Those after it are padding, as no loss depends on them."""
    return np.ascontiguousarray(np.logical_or.accumulate(labels[..., ::-1] != IGNORED_LABEL, axis=-1)[..., ::-1])


def group_positions(locations: Sequence[tuple[int, int]]) -> dict[int, tuple[list[int], list[int]]]:
    """Returns each group's rows and positions, so that it can be read at once.

    `locations` has each row's group and its position in that group.
    """
    groups: dict[int, tuple[list[int], list[int]]] = {}
    for row, (group, position) in enumerate(locations):
        rows, positions = groups.setdefault(group, ([], []))
        rows.append(row)
        positions.append(position)
    return groups


def shard_batch(
    sample_indices: Sequence[int], sizes: Sequence[int] | None, micro_batch_size: int, rank: int, ranks: int
) -> list[Sequence[int]]:
    """Returns the samples of each of this rank's micro-batches. The last may be short or empty.

    Samples that have `sizes` go longest first, so that the ranks' micro-batches are alike and memory peaks at once.
    They are dealt back and forth, so that the ranks have equal work.
    """
    per_round = micro_batch_size * ranks
    starts = range(0, len(sample_indices), per_round)
    if sizes is None:
        firsts = (start + rank * micro_batch_size for start in starts)
        return [sample_indices[first : first + micro_batch_size] for first in firsts]
    longest_first = sorted(zip(sizes, sample_indices, strict=True), reverse=True)
    micro_batches: list[list[int]] = [[] for _ in starts]
    for turn, (_, sample_index) in enumerate(longest_first):
        if turn % (2 * ranks) in (rank, 2 * ranks - 1 - rank):
            micro_batches[turn // per_round].append(sample_index)
    return list(micro_batches)
