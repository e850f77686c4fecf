"""The folder that --save names: one checkpoint for each saved step, and which of them to keep."""

import errno
import fcntl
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
from pathlib import Path
from typing import IO

from megatron_lite.checkpoint.files import sync_folder, write_file
from megatron_lite.checkpoint.native import find_damage, open_native, read_index
from megatron_lite.config.checkpoint import CheckpointConfig
from megatron_lite.utils.console import warn
from megatron_lite.utils.errors import UserError, require
from megatron_lite.utils.files import read_json

_LOCK = ".lock"
_SCORES = "scores.json"
_UNFINISHED = ".unfinished-"  # being written or being deleted
_LOCK_PATIENCE_SECONDS = 5  # a job that was just killed may still be on its way out


def step_folder(run: Path, step: int) -> Path:
    return run / f"step-{step:08d}"


def unfinished_folder(run: Path, step: int, job: str) -> Path:
    return run / f"{_UNFINISHED}{job}-{step}"


def saved_steps(run: Path) -> list[int]:
    """Oldest first. A folder gets a step's name only once it is complete."""
    names = os.listdir(run) if run.is_dir() else []
    return sorted(int(match[1]) for name in names if (match := re.fullmatch(r"step-(\d{8,})", name)))


def advice_on_damage(damaged: Path) -> str:
    run = damaged.parent
    steps = [step for step in saved_steps(run) if step_folder(run, step).name < damaged.name]
    for step in reversed(steps if damaged.name.startswith("step-") else []):
        with suppress(UserError):
            if not find_damage(open_native(step_folder(run, step))):
                later = " ".join(str(step_folder(run, newer)) for newer in saved_steps(run) if newer > step)
                return (
                    f"The newest intact checkpoint before it is step {step}. To resume from that, move {later} out of "
                    f"that folder and launch again, or give --load {step_folder(run, step)} with a new --save."
                )
    return "There is no intact checkpoint before it. Restore the file from a copy, or start again with a new --save."


class RunLock:
    """One job at a time saves to a folder. The kernel drops the lock when its holder dies, so none is ever stale."""

    def __init__(self, run: Path) -> None:
        self.job = secrets.token_hex(4)
        self._run = run
        try:
            self._acquire()
        except OSError as error:
            raise UserError(f"Cannot write to --save {run}: {error.strerror}.") from None
        for leftover in run.glob(f"{_UNFINISHED}*"):
            shutil.rmtree(leftover, ignore_errors=True)

    def require_held(self) -> None:
        """For file systems whose locks do not reach other machines. A lock file that was removed is made again."""
        job, holder = lock_holder(self._run)
        require(job in (self.job, ""), f"Another job ({holder}) has started saving to {self._run}, so this one stops.")
        if not job:
            with suppress(OSError):
                self.release()
                self._acquire()

    def _acquire(self) -> None:
        self._run.mkdir(parents=True, exist_ok=True)
        self._file = (self._run / _LOCK).open("a+")
        self._take(self._file)
        self._file.truncate(0)
        print(self.job, f"process {os.getpid()} on {socket.gethostname()}", file=self._file, flush=True)
        os.fsync(self._file)

    def release(self) -> None:
        self._file.close()

    def _take(self, file: IO[str]) -> None:
        deadline = time.monotonic() + _LOCK_PATIENCE_SECONDS
        while time.monotonic() < deadline:
            try:
                return fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:
                if error.errno not in (errno.EAGAIN, errno.EACCES):
                    return None  # this file system has no locks
            time.sleep(0.1)
        raise UserError(
            f"Another job ({lock_holder(self._run)[1]}) is saving to {self._run}. Stop it, or choose another --save."
        )


def lock_holder(run: Path) -> tuple[str, str]:
    """The job's token, and words that help a person find it."""
    with suppress(OSError):
        job, _, holder = (run / _LOCK).read_text().strip().partition(" ")
        return job, holder
    return "", "unknown"


def write_scores(checkpoint: Path, scores: Mapping[str, float]) -> None:
    """A step is saved before it is evaluated, so its scores join it later. That marks the evaluation as done."""
    path = checkpoint / _SCORES
    try:
        write_file(path.with_suffix(".new"), [json.dumps(scores).encode()])
        path.with_suffix(".new").rename(path)
    except OSError as error:
        warn(f"Cannot write {path} ({error.strerror}), so this checkpoint counts as not evaluated.")


def read_scores(checkpoint: Path) -> dict[str, float] | None:
    with suppress(UserError):
        return read_json(checkpoint / _SCORES)
    return None


def prune(run: Path, config: CheckpointConfig) -> None:
    if config.save_total_limit <= 0:
        return
    states = {}
    for step in saved_steps(run):
        with suppress(UserError):  # what we cannot read, we neither count nor delete
            states[step] = read_index(step_folder(run, step))["state"] or {"milestone": True}
    if not (states and states[max(states)].get("prunes", True)):
        return  # the run has learnt nothing since the checkpoint before
    scores = {
        step: state["scores"] | (read_scores(step_folder(run, step)) or {})
        for step, state in states.items()
        if not state.get("milestone")
    }
    for step in set(scores) - steps_to_keep(scores, config) if scores else ():
        _delete(run, step)


def _delete(run: Path, step: int) -> None:
    doomed = unfinished_folder(run, step, "pruned")
    try:
        step_folder(run, step).rename(doomed)
        sync_folder(run)
    except OSError as error:
        warn(f"Cannot prune {step_folder(run, step)} ({error.strerror}). The run goes on.")
    shutil.rmtree(doomed, ignore_errors=True)


def steps_to_keep(scores: Mapping[int, Mapping[str, float]], config: CheckpointConfig) -> set[int]:
    """The newest, and then the best. A checkpoint without the score ranks last, and the newer wins a tie."""
    metric = config.best_metric or ""
    sign = 1 if "loss" in metric else -1
    ranked = sorted(scores, key=lambda step: (sign * scores[step].get(metric, sign * math.inf), -step))
    newest = max(scores)
    return {newest, ranked[0], *[step for step in ranked if step != newest][: config.save_total_limit - 1]}
