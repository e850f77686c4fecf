"""The folder that --save names: one checkpoint for each saved step, and which of them to keep."""

import errno
import json
import math
import os
import re
import secrets
import shutil
import socket
import time
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import IO, Any

from megatron_lite.checkpoint.native import INDEX, find_damage, open_native, read_index
from megatron_lite.config.checkpoint import CheckpointConfig
from megatron_lite.utils.console import warn
from megatron_lite.utils.errors import UserError, require
from megatron_lite.utils.files import UNFINISHED, read_json, rename_durably, try_lock, write_atomically
from megatron_lite.utils.lease import Lease, LeaseWatcher

_LOCK = ".lock"
_SCORES = "scores.json"
_LOCK_PATIENCE_SECONDS = 5  # a job that was just killed may still be on its way out


def step_folder(run: Path, step: int) -> Path:
    return run / f"step-{step:08d}"


def unfinished_folder(run: Path, step: int, job: str) -> Path:
    return run / f"{UNFINISHED}{job}-{step}"


def saved_steps(run: Path) -> list[int]:
    """Returns the run's saved steps, oldest first. A folder gets a step's name only once it is complete."""
    names = os.listdir(run) if run.is_dir() else []
    return sorted(int(match[1]) for name in names if (match := re.fullmatch(r"step-(\d{8,})", name)))


def advice_on_damage(damaged: Path) -> str:
    """Returns what to do about a damaged checkpoint, which names the newest intact one before it if there is one."""
    run = damaged.parent
    steps = [step for step in saved_steps(run) if step_folder(run, step).name < damaged.name]
    if not damaged.name.startswith("step-"):
        steps = []
    for step in reversed(steps):
        with suppress(UserError):
            if not find_damage(open_native(step_folder(run, step))):
                later = " ".join(str(step_folder(run, newer)) for newer in saved_steps(run) if newer > step)
                return (
                    f"The newest intact checkpoint before it is step {step}. To resume from that, move {later} out of "
                    f"that folder and launch again, or give --load {step_folder(run, step)} with a new --save."
                )
    return "There is no intact checkpoint before it. Restore the file from a copy, or start again with a new --save."


class RunLock:
    """A lock that lets one job at a time save to a folder.

    The kernel drops it when its holder dies. One that is frozen or cut off loses it to a restart of the same torchrun
    job, and finds that out before it could publish a checkpoint.
    """

    def __init__(self, run: Path) -> None:
        self.job = secrets.token_hex(4)
        self._run = run
        try:
            self._acquire()
        except OSError as error:
            raise UserError(f"Cannot write to --save {run}: {error.strerror}.") from None
        for leftover in run.glob(f"{UNFINISHED}*"):
            shutil.rmtree(leftover, ignore_errors=True)

    def require_held(self) -> None:
        """Fails if another job has taken the folder, which it can where locks do not reach other machines.

        A lock file that was removed is made again.
        """
        job, holder = lock_holder(self._run)
        require(job in (self.job, ""), f"Another job ({holder}) has started saving to {self._run}, so this one stops.")
        if not job:
            with suppress(OSError):
                self.release()
                self._acquire()

    def _acquire(self) -> None:
        self._run.mkdir(parents=True, exist_ok=True)
        path = self._run / _LOCK
        self._file = self._wait_for_lock(path)
        self._lease = Lease(path)
        self._file.truncate(0)
        print(
            self.job, f"process {os.getpid()} on {socket.gethostname()}{_launcher_job()}", file=self._file, flush=True
        )
        os.fsync(self._file)

    def release(self) -> None:
        self._lease.release()
        self._file.close()

    def _wait_for_lock(self, path: Path) -> IO[str]:
        file, watcher = path.open("a+"), LeaseWatcher(path)
        deadline = time.monotonic() + _LOCK_PATIENCE_SECONDS
        while time.monotonic() < deadline:
            if try_lock(file, busy_errors=(errno.EAGAIN, errno.EACCES)):
                return file
            watcher.idle_seconds()
            time.sleep(0.1)
        file.close()
        is_ours = _launcher_job() and lock_holder(self._run)[1].endswith(_launcher_job())
        if is_ours and watcher.idle_seconds() > 0.8 * _LOCK_PATIENCE_SECONDS:
            path.unlink(missing_ok=True)
            return self._wait_for_lock(path)
        raise UserError(
            f"Another job ({lock_holder(self._run)[1]}) is saving to {self._run}. Stop it, or choose another --save."
        )


def _launcher_job() -> str:
    name = os.environ.get("TORCHELASTIC_RUN_ID", "none")  # which is also torchrun's default
    return "" if name == "none" else f", of --rdzv-id {name}"


def lock_holder(run: Path) -> tuple[str, str]:
    """Returns the token of the job that has the lock, and a description that helps a person find that job."""
    with suppress(OSError):
        job, _, holder = (run / _LOCK).read_text().strip().partition(" ")
        return job, holder
    return "", "unknown"


def write_scores(checkpoint: Path, scores: Mapping[str, float]) -> None:
    """Adds scores to a checkpoint, which marks its evaluation as done. A step is saved before it is evaluated."""
    path = checkpoint / _SCORES
    try:
        write_atomically(path, json.dumps(scores).encode(), fsync=True)
    except OSError as error:
        warn(f"Cannot write {path} ({error.strerror}), so this checkpoint counts as not evaluated.")


def read_scores(checkpoint: Path) -> dict[str, float] | None:
    with suppress(UserError):
        return read_json(checkpoint / _SCORES)
    return None


def prune(run: Path, config: CheckpointConfig) -> None:
    """Deletes the checkpoints beyond --save-total-limit. Milestones are neither counted nor deleted."""
    if config.save_total_limit <= 0:
        return
    states = {}
    for step in saved_steps(run):
        folder = step_folder(run, step)
        with suppress(UserError, OSError):  # what we cannot read, we neither count nor delete
            states[step] = _saved_state(folder, (folder / INDEX).stat().st_mtime_ns) or {"milestone": True}
    if not (states and states[max(states)].get("prunes", True)):
        return  # the run has learnt nothing since the checkpoint before
    scores = {
        step: state["scores"] | (read_scores(step_folder(run, step)) or {})
        for step, state in states.items()
        if not state.get("milestone")
    }
    if not scores:
        return
    for step in set(scores) - steps_to_keep(scores, config):
        _delete(run, step)


@lru_cache(maxsize=4096)
def _saved_state(checkpoint: Path, modified: int) -> dict[str, Any] | None:
    """Parses each index once, and not at every save."""
    return read_index(checkpoint)["state"]


def _delete(run: Path, step: int) -> None:
    discarded = unfinished_folder(run, step, "pruned")
    try:
        rename_durably(step_folder(run, step), discarded)
    except OSError as error:
        warn(f"Cannot prune {step_folder(run, step)} ({error.strerror}). The run goes on.")
    shutil.rmtree(discarded, ignore_errors=True)


def steps_to_keep(scores: Mapping[int, Mapping[str, float]], config: CheckpointConfig) -> set[int]:
    """Returns the newest step and then the best. A step without the score ranks last, and the newer wins a tie."""
    metric = config.best_metric or ""
    sign = 1 if "loss" in metric else -1
    ranked = sorted(scores, key=lambda step: (sign * scores[step].get(metric, sign * math.inf), -step))
    newest = max(scores)
    older = [step for step in ranked if step != newest]
    return {newest, ranked[0], *older[: config.save_total_limit - 1]}
