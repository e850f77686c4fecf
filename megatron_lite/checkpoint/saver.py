"""Saving a run: each rank writes its shard, and rank 0 publishes the checkpoint once all shards are on disk.

The ranks meet through the folder itself, so a save in the background needs no collective beside those of training.
"""

import json
import os
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from megatron_lite.checkpoint.native import Manifest, write_index, write_shard
from megatron_lite.checkpoint.run_folder import (
    RunLock,
    lock_holder,
    prune,
    saved_steps,
    step_folder,
    unfinished_folder,
    write_scores,
)
from megatron_lite.checkpoint.stored_model import ModelRecord
from megatron_lite.config.checkpoint import CheckpointConfig
from megatron_lite.distributed.device import host_zeros
from megatron_lite.distributed.mesh import World
from megatron_lite.sharding.parameters import Slice
from megatron_lite.utils.errors import UserError, require
from megatron_lite.utils.files import read_json, rename_durably, write_atomically

_POLL_SECONDS = 0.01
_SHARED_FOLDER_PATIENCE_SECONDS = 70  # NFS remembers for up to a minute that a folder was missing
_SETTLING_SECONDS = 60


class Saver:
    """Saves one rank's shard of each checkpoint, in the background under --async-save. Every rank creates one."""

    def __init__(
        self, config: CheckpointConfig, world: World, record: ModelRecord, tokenizer_files: Mapping[str, bytes]
    ) -> None:
        assert config.save_folder is not None
        self.run = config.save_folder
        self._config, self._world = config, world
        self._record, self._tokenizer_files = record, tokenizer_files
        self._lock = RunLock(self.run) if world.rank == 0 else None
        self._job = world.group.gather_objects(self._lock and self._lock.job)[0]
        self._timeout_seconds = world.timeout.total_seconds() if world.timeout else 0
        self._require_shared_folder()
        self._thread = ThreadPoolExecutor(1, "save")
        self._saving: Future[None] | None = None
        self._snapshot: Tensor | None = None
        self._step = -1  # the newest whose save has begun
        self._is_closed = False

    def save(self, step: int, pieces: Sequence[tuple[str, Slice, Tensor]], state: Mapping[str, Any]) -> None:
        """Saves this rank's `pieces`: state names, slices and values. The values may change as soon as this returns."""
        self.wait()
        self._step = step
        self.reserve(pieces)
        parts = [(state_name, part) for state_name, part, _ in pieces]
        values = [tensor for _, _, tensor in pieces]
        if self._config.async_save:
            self._saving = self._thread.submit(self._write, step, parts, self._copy_to_host(values), state)
        else:
            self._step = -1  # a failure leaves nothing to wait for
            self._write(step, parts, values, state)
            self._step = step

    def add_scores(self, step: int, scores: Mapping[str, float]) -> None:
        """Records the evaluation of the step that was saved last, as soon as that save has ended."""
        if self._lock:
            self._saving = self._thread.submit(self._write_scores, self._saving, step, scores)

    @property
    def is_saving(self) -> bool:
        return self._saving is not None and not self._saving.done()

    def reserve(self, pieces: Sequence[tuple[str, Slice, Tensor]]) -> None:
        """Allocates the host's copy for saves in the background."""
        size = sum(tensor.numel() for _, _, tensor in pieces)
        if self._config.async_save and (self._snapshot is None or len(self._snapshot) != size):
            self._snapshot = host_zeros(size, torch.float32, self._world.device)

    def wait(self) -> None:
        """Ends the save in flight, and raises its error if it has failed."""
        saving, self._saving = self._saving, None
        if saving is not None:
            saving.result()

    def wait_for_all_ranks(self) -> None:
        """Waits until the last save is published, by watching the folder and without a collective."""
        self.wait()
        deadline = time.monotonic() + self._timeout_seconds
        while max(saved_steps(self.run), default=-1) < self._step:
            require(time.monotonic() < deadline, f"Not all ranks wrote their share of step {self._step} in time.")
            time.sleep(_POLL_SECONDS)

    def settle(self) -> bool:
        """Gives a failing job's save in flight some time to finish, and returns whether no save was lost."""
        deadline = time.monotonic() + _SETTLING_SECONDS
        while max(saved_steps(self.run), default=-1) < self._step:
            if time.monotonic() > deadline or (self._saving and self._saving.done() and self._saving.exception()):
                return False
            time.sleep(_POLL_SECONDS)
        return True

    def close(self) -> None:
        self._is_closed = True
        self._thread.shutdown(wait=False)
        if self._lock:
            self._lock.release()

    def _copy_to_host(self, values: Sequence[Tensor]) -> list[Tensor]:
        sizes = [tensor.numel() for tensor in values]
        assert self._snapshot is not None
        host_tensors = list(self._snapshot.split(sizes)) if sizes else []
        for host_tensor, tensor in zip(host_tensors, values, strict=True):
            host_tensor.copy_(tensor.view(-1), non_blocking=True)
        if self._world.device.type == "cuda":
            torch.cuda.current_stream().synchronize()
        return host_tensors

    def _write(
        self, step: int, parts: Sequence[tuple[str, Slice]], values: Sequence[Tensor], state: Mapping[str, Any]
    ) -> None:
        folder = unfinished_folder(self.run, step, self._job)
        shard = folder / f"rank-{self._world.rank:05d}.safetensors"
        try:
            folder.mkdir(exist_ok=True)
            manifest = write_shard(shard, parts, _only_finite(step, parts, values))
            write_atomically(shard.with_suffix(".done"), json.dumps(manifest).encode(), fsync=True)
            if self._lock:
                self._commit(step, folder, state, self._lock)
        except OSError as error:
            with suppress(OSError):
                shard.unlink()
            if self._lock:
                self._lock.require_held()
            raise UserError(
                f"Cannot save step {step} to {self.run}: {error.strerror}. Earlier checkpoints are untouched. "
                "Make room or mend the folder, then launch the same command to resume."
            ) from None

    def _commit(self, step: int, folder: Path, state: Mapping[str, Any], lock: RunLock) -> None:
        write_index(folder, self._collect_manifests(step, folder), self._record, self._tokenizer_files, state)
        lock.require_held()
        rename_durably(folder, step_folder(self.run, step))
        prune(self.run, self._config)

    def _write_scores(self, save: Future[None] | None, step: int, scores: Mapping[str, float]) -> None:
        if save:
            save.result()
        write_scores(step_folder(self.run, step), scores)
        if self._config.best_metric:
            prune(self.run, self._config)

    def _collect_manifests(self, step: int, folder: Path) -> Iterator[Manifest]:
        ranks = self._world.group.size
        deadline = time.monotonic() + self._timeout_seconds
        while len(done := [name for name in os.listdir(folder) if name.endswith(".done")]) < ranks:
            require(
                time.monotonic() < deadline and not self._is_closed,
                f"Only {len(done)} of {ranks} ranks wrote their share of step {step} to {self.run} within "
                "--distributed-timeout-minutes. Earlier checkpoints are untouched.",
            )
            time.sleep(_POLL_SECONDS)
        for name in sorted(done):
            yield read_json(folder / name)
            (folder / name).unlink()

    def _require_shared_folder(self) -> None:
        # The ranks that do see it are waiting for us meanwhile.
        deadline = time.monotonic() + min(_SHARED_FOLDER_PATIENCE_SECONDS, self._timeout_seconds / 2)
        while lock_holder(self.run)[0] != self._job and time.monotonic() < deadline:
            time.sleep(0.1)
        sees = self._world.group.gather_objects(lock_holder(self.run)[0] == self._job)
        require(
            all(sees),
            f"--save {self.run} is not one folder for all machines: {sees.count(False)} of {len(sees)} ranks do not "
            "see what rank 0 wrote there. Choose a folder on a shared file system.",
        )


def _only_finite(step: int, parts: Sequence[tuple[str, Slice]], values: Iterable[Tensor]) -> Iterator[Tensor]:
    for (state_name, part), tensor in zip(parts, values, strict=True):
        require(
            all(extreme.isfinite() for extreme in tensor.aminmax()),
            f"Step {step} is not saved, as the {state_name} of {part.tensor.name} is no longer finite. "
            "Earlier checkpoints are untouched. Resume with a lower --lr and --override-lr-scheduler.",
        )
        yield tensor
