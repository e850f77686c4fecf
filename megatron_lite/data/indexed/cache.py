"""The folder of --data-cache-path, whose entries one process builds for all that share it."""

import os
import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from megatron_lite.utils.errors import UserError
from megatron_lite.utils.files import draft_folder
from megatron_lite.utils.lease import Lease, LeaseWatcher

_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.01, 2.0
_ABANDONED_S = 15  # without a renewal of the lease


def cache_folder(data_cache_path: str | None) -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "megatron_lite")
    return Path(os.path.expanduser(data_cache_path or default))


def build_once(path: Path, build: Callable[[Path], None]) -> None:
    """Returns when the file or folder `path` exists. If it is missing, one process has `build` make it elsewhere.

    The lease only saves work: if several processes build, the first publishes.
    """
    if path.exists():
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    if claim := _claim_or_wait(path):
        lease = Lease(claim)
        try:
            if not path.exists():
                _publish(path, build)
        finally:
            lease.release()
            for each in path.parent.glob(f"{path.name}.lease-*") if path.exists() else [claim]:
                each.unlink(missing_ok=True)


def _claim_or_wait(path: Path) -> Path | None:
    """Returns the lease that this process has won, or None once another has built the entry.

    Leases are numbered, so that only one of thousands of ranks succeeds a builder that was killed or is frozen.
    """
    pause, number = _FIRST_PAUSE_S, 0
    while True:
        watcher = LeaseWatcher(path.with_name(f"{path.name}.lease-{number}"))
        while watcher.idle_seconds() < _ABANDONED_S:
            if path.exists():
                return None
            with suppress(FileExistsError):
                watcher.path.touch(exist_ok=False)
                return watcher.path
            time.sleep(pause)
            pause = min(1.25 * pause, _LONGEST_PAUSE_S)
        number += 1


def _publish(path: Path, build: Callable[[Path], None]) -> None:
    drafts = path.with_suffix(".drafts")
    try:
        drafts.mkdir(exist_ok=True)
        with draft_folder(drafts) as folder:
            build(folder / path.name)
            if not path.exists():
                (folder / path.name).rename(path)
    except (OSError, UserError):
        if not path.exists():  # or else another process has published first, and has removed this one's draft
            with suppress(OSError):
                drafts.rmdir()
            raise
    shutil.rmtree(drafts, ignore_errors=True)  # with what killed builds have left
