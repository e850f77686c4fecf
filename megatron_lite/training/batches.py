"""Splits a global batch over the data-parallel ranks into micro-batches, and reads ahead."""

from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from megatron_lite.config.run import micro_batch_count
from megatron_lite.data.samples import IGNORED_LABEL, Samples, SizedSamples, shard_batch, up_to_last_label
from megatron_lite.data.sft.dataset import is_packed
from megatron_lite.distributed.mesh import Group, Mesh

_ROWS_PER_STAGE = 4  # fewer micro-batches would leave a pipeline idle for much of a step
_MICRO_BATCHES_PER_ROUND = 64


@dataclass(frozen=True)
class HostBatch:
    """A micro-batch before it moves to the device."""

    sample_indices: Sequence[int]  # in the run; they seed dropout
    arrays: dict[str, np.ndarray]
    step_samples: int  # in the whole global batch, without fillers
    lengths_vary: bool = False  # from one micro-batch of the run to another
    fillers: int = 0  # how many of its last samples only fill it up. They have no labels.

    @property
    def real_indices(self) -> Sequence[int]:
        """Returns the sample indices without the fillers'."""
        return self.sample_indices[: len(self.sample_indices) - self.fillers]

    @property
    def is_real(self) -> np.ndarray:
        """Marks each sample's tokens up to its last label."""
        return self.arrays["is_real"] if "is_real" in self.arrays else up_to_last_label(self.arrays["labels"])

    @property
    def counts(self) -> np.ndarray:
        """Returns the counts that divide the terms' sums, in the order of `COUNTED`."""
        has_label = self.arrays["labels"] != IGNORED_LABEL
        is_chosen = has_label & ~self.arrays.get("is_rejected", np.False_)
        return np.array([has_label.sum(), len(self.real_indices), self.is_real.sum(), is_chosen.sum()], np.float64)


def total_counts(batches: Sequence[HostBatch]) -> np.ndarray:
    return np.sum([batch.counts for batch in batches], axis=0)


def make_micro_batches(
    samples: Samples, sample_indices: Sequence[int], micro_batch_size: int, group: Group, pp: int = 1
) -> list[HostBatch]:
    """Returns this rank's micro-batches. Ranks must keep in step, so a short last round gets fillers."""
    if is_packed(samples):
        unpacked = micro_batch_count(len(sample_indices), micro_batch_size, group.size)
        fewest = min(unpacked, _ROWS_PER_STAGE * pp) if pp > 1 else 1
        return [
            HostBatch([*real, sample_indices[0]], arrays, len(sample_indices), lengths_vary=True, fillers=1)
            for real, arrays in samples.packed_rows(sample_indices, micro_batch_size, group.rank, group.size, fewest)
        ]
    sizes = samples.sizes(sample_indices) if isinstance(samples, SizedSamples) else None
    batches = []
    for real in shard_batch(sample_indices, sizes, micro_batch_size, group.rank, group.size):
        fillers = micro_batch_size - len(real)
        filled = [*real, *[sample_indices[0]] * fillers]
        arrays = samples.batch(filled)
        rows_per_sample = len(arrays["labels"]) // micro_batch_size  # a preference pair has two
        arrays["labels"][len(real) * rows_per_sample :] = IGNORED_LABEL
        batches.append(HostBatch(filled, arrays, len(sample_indices), lengths_vary=sizes is not None, fillers=fillers))
    return batches


def forward_rounds(sample_indices: Sequence[int], micro_batch_size: int, mesh: Mesh) -> Iterator[Sequence[int]]:
    """Cuts samples that need no gradients into rounds, each of which goes through the pipeline as one."""
    per_round = micro_batch_size * mesh.dp.size * _MICRO_BATCHES_PER_ROUND
    return (sample_indices[start : start + per_round] for start in range(0, len(sample_indices), per_round))


class BatchPrefetcher:
    """Reads the next step's samples on a thread while this step computes."""

    def __init__(self, samples: Samples, micro_batch_size: int, mesh: Mesh) -> None:
        self._samples, self._micro_batch_size, self._mesh = samples, micro_batch_size, mesh
        self._thread = ThreadPoolExecutor(1, "read-ahead")
        self._ready: dict[range, Future[list[HostBatch]]] = {}

    def take(self, sample_indices: range, following: range) -> list[HostBatch]:
        wanted = self._ready.get(sample_indices) or self._read(sample_indices)
        self._ready = {following: self._read(following)}
        return wanted.result()

    def _read(self, sample_indices: range) -> Future[list[HostBatch]]:
        return self._thread.submit(
            make_micro_batches, self._samples, sample_indices, self._micro_batch_size, self._mesh.dp, self._mesh.pp.size
        )
