"""Deals a global batch to the data-parallel ranks as micro-batches, and reads ahead."""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from megatron_lite.data.grouping import own_shares
from megatron_lite.data.samples import IGNORED_LABEL, Samples, SizedSamples
from megatron_lite.distributed.groups import Group


@dataclass(frozen=True)
class HostBatch:
    """A micro-batch before it moves to the device."""

    positions: Sequence[int]  # of its samples in the run; they seed dropout
    arrays: dict[str, np.ndarray]
    lengths_vary: bool = False  # from one micro-batch of the run to another

    @property
    def label_count(self) -> int:
        return int(np.count_nonzero(self.arrays["labels"] != IGNORED_LABEL))


def deal(samples: Samples, positions: Sequence[int], micro_batch_size: int, group: Group) -> list[HostBatch]:
    """This rank's micro-batches. Ranks must keep in step, so a short last round is filled with unlabelled copies."""
    sizes = samples.sizes(positions) if isinstance(samples, SizedSamples) else None
    batches = []
    for real in own_shares(positions, sizes, micro_batch_size, group.index, group.size):
        filled = [*real, *[positions[0]] * (micro_batch_size - len(real))]
        arrays = samples.batch(filled)
        arrays["labels"][len(real) :] = IGNORED_LABEL
        batches.append(HostBatch(filled, arrays, sizes is not None))
    return batches


class ReadAhead:
    """Reads the next step's samples on a thread while this step computes."""

    def __init__(self, samples: Samples, micro_batch_size: int, group: Group) -> None:
        self._samples, self._micro_batch_size, self._group = samples, micro_batch_size, group
        self._thread = ThreadPoolExecutor(1, "read-ahead")
        self._ready: dict[range, Future[list[HostBatch]]] = {}

    def take(self, positions: range, following: range) -> list[HostBatch]:
        wanted = self._ready.get(positions) or self._read(positions)
        self._ready = {following: self._read(following)}
        return wanted.result()

    def _read(self, positions: range) -> Future[list[HostBatch]]:
        return self._thread.submit(deal, self._samples, positions, self._micro_batch_size, self._group)
