"""Saving a run: each rank writes its shard, and rank 0 publishes the checkpoint once all shards are on disk."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch import Tensor

from megatron_lite.checkpoint.native import write_index, write_shard
from megatron_lite.checkpoint.piece_table import Manifest, PieceTable, shard_name
from megatron_lite.checkpoint.run_folder import (
    RunLock,
    lock_holder,
    prune,
    saved_steps,
    step_folder,
    unfinished_folder,
    write_scores,
)
from megatron_lite.checkpoint.snapshot import Snapshot
from megatron_lite.checkpoint.stored_model import ModelRecord
from megatron_lite.checkpoint.writers import Writers
from megatron_lite.config.checkpoint import CheckpointConfig
from megatron_lite.distributed.device import use_device
from megatron_lite.distributed.heartbeat import SilenceDetector
from megatron_lite.distributed.mesh import World, poll_seconds
from megatron_lite.sharding.parameters import Slice
from megatron_lite.utils.errors import UserError, require
from megatron_lite.utils.files import rename_durably

_POLL_SECONDS = 0.01
_SHARED_FOLDER_PATIENCE_SECONDS = 70  # NFS remembers for up to a minute that a folder was missing
_SETTLING_SECONDS = 60

Pieces = Sequence[tuple[str, Slice, Tensor]]  # state names, slices and values


class Saver:
    """Saves one rank's shard of each checkpoint, in the background under --async-save. Every rank creates one."""

    def __init__(
        self, config: CheckpointConfig, world: World, record: ModelRecord, tokenizer_files: Mapping[str, bytes]
    ) -> None:
        assert config.save_folder is not None
        self.run = config.save_folder
        self.state_files: dict[str, bytes] = {}  # which every checkpoint gets beside its state
        self._config, self._world = config, world
        self._record, self._tokenizer_files = record, tokenizer_files
        self._lock = RunLock(self.run) if world.rank == 0 else None
        self._job = str(world.group.first_value(self._lock and self._lock.job))
        self._timeout_seconds = world.timeout.total_seconds() if world.timeout else 0
        self._require_shared_folder()
        self._thread = ThreadPoolExecutor(1, "save", initializer=use_device, initargs=(world.device,))
        self._writers, self._snapshot = Writers(world, self._job), Snapshot(world.device)
        self._manifest: Manifest | None = None
        self._table: Future[PieceTable] | None = None  # on rank 0
        self._saving: Future[None] | None = None  # the newest work given to the thread, also once it has ended
        self._step = -1  # the newest whose save has begun
        self._is_closed = False

    def prepare(self, pieces: Pieces) -> None:
        """Does, once, the work that all saves of these slices have in common."""
        if self._manifest is not None:
            return
        self._manifest = self._writers.join([(state_name, part) for state_name, part, _ in pieces])
        if self._lock:
            self._table = self._thread.submit(self._build_table)
        if self._config.async_save and self._world.device.type == "cuda":  # pinning could wait for a device that hangs
            self._snapshot.reserve(sum(tensor.numel() for _, _, tensor in pieces))

    def save(self, step: int, pieces: Pieces, state: Mapping[str, Any]) -> None:
        """Saves this rank's pieces, whose values may change only after `wait_for_copy`."""
        self.wait()
        self.prepare(pieces)
        values = [tensor for _, _, tensor in pieces]
        if self._config.async_save:
            self._step, copy = step, self._snapshot.start(values)
            self._saving = self._thread.submit(lambda: self._write(step, copy(), state))
        else:
            self._step = -1  # a failure leaves nothing to wait for
            self._write(step, values, state)
            self._step = step

    def wait_for_copy(self) -> None:
        self._snapshot.wait()

    def add_scores(self, step: int, scores: Mapping[str, float]) -> None:
        """Records the evaluation of the step that was saved last, as soon as that save has ended."""
        if self._lock:
            self._saving = self._thread.submit(self._write_scores, self._saving, step, scores)

    @property
    def is_saving(self) -> bool:
        return self._saving is not None and not self._saving.done()

    def wait(self) -> None:
        """Ends the save in flight, and raises its error if it has failed."""
        if self._saving is not None:
            self._saving.result()

    def wait_for_all_ranks(self) -> None:
        """Waits until the last save is published, by watching the folder and without a collective."""
        is_published = self._wait_until_published(self._timeout_seconds or float("inf"))
        if not self.is_saving or is_published:
            self.wait()
        require(is_published, f"Step {self._step} is not saved, as not all ranks wrote their share.")

    def settle(self) -> bool:
        """Gives a failing job's save in flight some time to finish, and returns whether no save was lost."""
        return self._wait_until_published(_SETTLING_SECONDS)

    def close(self) -> None:
        self._is_closed = True
        self._thread.shutdown(wait=False)
        if self._lock:
            self._lock.release()

    def _wait_until_published(self, patience: float) -> bool:
        """Gives up early if a rank that the save still needs has died, as that would only put off the restart."""
        deadline, silence = time.monotonic() + patience, SilenceDetector(self._world)
        needed = partial(self._writers.unreported, self._step) if self._lock else lambda: {0}
        while not self._is_published():
            has_failed = self._saving and self._saving.done() and self._saving.exception()
            if has_failed or time.monotonic() > deadline or silence.finds_silent(needed):
                return self._is_published()
            time.sleep(poll_seconds(self._world.group.size, _POLL_SECONDS))
        return True

    def _is_published(self) -> bool:
        return max(saved_steps(self.run), default=-1) >= self._step

    def _write(self, step: int, values: Sequence[Tensor], state: Mapping[str, Any]) -> None:
        folder, manifest = unfinished_folder(self.run, step, self._job), self._manifest
        assert manifest is not None
        try:
            folder.mkdir(exist_ok=True)
            extent = write_shard(folder, manifest, _only_finite(step, manifest, values)) if values else None
            self._writers.report(step, extent)
            if self._lock:
                self._commit(step, folder, state, self._lock)
        except OSError as error:
            with suppress(OSError):  # this rank has not reported, so the step can no longer be published
                (folder / shard_name(manifest.file)).unlink()
            if self._lock:
                self._lock.require_held()
            raise UserError(
                f"Cannot save step {step} to {self.run}: {error.strerror}. Earlier checkpoints are untouched. "
                "Make room or mend the folder, then launch the same command to resume."
            ) from None

    def _build_table(self) -> PieceTable:
        self._wait_for_count(self._writers.count_joined, "said what they hold")
        return PieceTable.of(self._writers.take_manifests())

    def _commit(self, step: int, folder: Path, state: Mapping[str, Any], lock: RunLock) -> None:
        assert self._table is not None
        table = self._table.result()
        self._wait_for_count(partial(self._writers.count_reported, step), f"wrote their share of step {step}")
        extents = self._writers.extents(step)
        write_index(folder, table, extents, self._record, self._tokenizer_files, state, self.state_files)
        lock.require_held()
        rename_durably(folder, step_folder(self.run, step))
        with suppress(dist.DistError):
            self._writers.forget(step)
        prune(self.run, self._config)

    def _write_scores(self, save: Future[None] | None, step: int, scores: Mapping[str, float]) -> None:
        if save:
            save.result()
        write_scores(step_folder(self.run, step), scores)
        if self._config.best_metric:
            prune(self.run, self._config)

    def _wait_for_count(self, count: Callable[[], int], deed: str) -> None:
        ranks, deadline = self._world.group.size, time.monotonic() + self._timeout_seconds
        while (done := count()) < ranks:
            require(
                time.monotonic() < deadline and not self._is_closed,
                f"Only {done} of {ranks} ranks {deed} within --distributed-timeout-minutes, so nothing more is saved "
                f"to {self.run}. Earlier checkpoints are untouched.",
            )
            time.sleep(_POLL_SECONDS)

    def _require_shared_folder(self) -> None:
        # The ranks that do see it are waiting for us meanwhile.
        deadline = time.monotonic() + min(_SHARED_FOLDER_PATIENCE_SECONDS, self._timeout_seconds / 2)
        while lock_holder(self.run)[0] != self._job and time.monotonic() < deadline:
            time.sleep(poll_seconds(self._world.group.size, 0.1))
        blind = self._world.group.first_value(None if lock_holder(self.run)[0] == self._job else self._world.rank)
        require(
            blind is None,
            f"--save {self.run} is not one folder for all machines: rank {blind} does not see what rank 0 wrote "
            "there. Choose a folder on a shared file system.",
        )


def _only_finite(step: int, manifest: Manifest, values: Iterable[Tensor]) -> Iterator[Tensor]:
    for (state_name, name, *_), tensor in zip(manifest.pieces, values, strict=True):
        require(
            all(extreme.isfinite() for extreme in tensor.aminmax()),
            f"Step {step} is not saved, as the {state_name} of {name} is no longer finite. "
            "Earlier checkpoints are untouched. Resume with a lower --lr and --override-lr-scheduler.",
        )
        yield tensor
