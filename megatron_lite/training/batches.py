"""Splits a global batch over the data-parallel ranks into micro-batches, and reads ahead."""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from megatron_lite.data.samples import IGNORED_LABEL, Samples, SizedSamples, shard_batch
from megatron_lite.distributed.mesh import Group


@dataclass(frozen=True)
class HostBatch:
    """A micro-batch before it moves to the device."""

    sample_indices: Sequence[int]  # in the run; they seed dropout
    arrays: dict[str, np.ndarray]
    step_samples: int  # in the whole global batch, without fillers
    lengths_vary: bool = False  # from one micro-batch of the run to another
    fillers: int = 0  # its last rows, which are copies without labels

    @property
    def is_real(self) -> np.ndarray:
        """Marks each sample's tokens up to its last label. Those after it are padding, as no loss depends on them."""
        has_label = self.arrays["labels"] != IGNORED_LABEL
        return np.ascontiguousarray(np.logical_or.accumulate(has_label[..., ::-1], axis=-1)[..., ::-1])

    @property
    def counts(self) -> np.ndarray:
        """Counts its labels, samples and tokens, by which terms are divided."""
        labels = np.count_nonzero(self.arrays["labels"] != IGNORED_LABEL)
        return np.array([labels, len(self.sample_indices) - self.fillers, np.count_nonzero(self.is_real)], np.float64)


def total_counts(batches: Sequence[HostBatch]) -> np.ndarray:
    return np.sum([batch.counts for batch in batches], axis=0)


def make_micro_batches(
    samples: Samples, sample_indices: Sequence[int], micro_batch_size: int, group: Group
) -> list[HostBatch]:
    """Returns this rank's micro-batches. Ranks must keep in step, so a short last round gets fillers."""
    sizes = samples.sizes(sample_indices) if isinstance(samples, SizedSamples) else None
    batches = []
    for real in shard_batch(sample_indices, sizes, micro_batch_size, group.rank, group.size):
        fillers = micro_batch_size - len(real)
        filled = [*real, *[sample_indices[0]] * fillers]
        arrays = samples.batch(filled)
        arrays["labels"][len(real) :] = IGNORED_LABEL
        batches.append(HostBatch(filled, arrays, len(sample_indices), lengths_vary=sizes is not None, fillers=fillers))
    return batches


class BatchPrefetcher:
    """Reads the next step's samples on a thread while this step computes."""

    def __init__(self, samples: Samples, micro_batch_size: int, group: Group) -> None:
        self._samples, self._micro_batch_size, self._group = samples, micro_batch_size, group
        self._thread = ThreadPoolExecutor(1, "read-ahead")
        self._ready: dict[range, Future[list[HostBatch]]] = {}

    def take(self, sample_indices: range, following: range) -> list[HostBatch]:
        wanted = self._ready.get(sample_indices) or self._read(sample_indices)
        self._ready = {following: self._read(following)}
        return wanted.result()

    def _read(self, sample_indices: range) -> Future[list[HostBatch]]:
        return self._thread.submit(
            make_micro_batches, self._samples, sample_indices, self._micro_batch_size, self._group
        )
