"""The folder of --data-cache-path, whose entries one process builds for all that share it."""

import os
import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from megatron_lite.utils.errors import UserError
from megatron_lite.utils.files import draft_folder, try_lock

_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.01, 2.0


def cache_folder(data_cache_path: str | None) -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "megatron_lite")
    return Path(os.path.expanduser(data_cache_path or default))


def build_once(path: Path, build: Callable[[Path], None]) -> None:
    """Returns when the file or folder `path` exists. If it is missing, one process has `build` make it elsewhere.

    The lock only saves work: where a file system has none, several processes build, and the first publishes.
    """
    if path.exists():
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    lock_path, pause = path.with_suffix(".lock"), _FIRST_PAUSE_S
    with lock_path.open("w") as lock:
        # Thousands of ranks that blocked on the lock would get it one after another, long after the entry is there.
        while not (path.exists() or try_lock(lock)):
            time.sleep(pause)
            pause = min(1.25 * pause, _LONGEST_PAUSE_S)
        if not path.exists():
            _publish(path, build)
    with suppress(OSError):
        lock_path.unlink()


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
