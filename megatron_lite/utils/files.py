"""Reading the user's small text and JSON files, publishing files atomically, and file locks."""

import errno
import fcntl
import json
import os
import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from megatron_lite.utils.errors import UserError, require

UNFINISHED = ".unfinished-"  # starts the name of a folder that is being written or being deleted


def read_text(path: Path) -> str:
    try:
        stored = path.expanduser().read_bytes()
        return stored.decode(json.detect_encoding(stored)).replace("\r\n", "\n")
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeError:
        raise UserError(f"{path} is not text in UTF-8. Save it as that.") from None


def read_json(path: Path, expected_type: type = dict, parse: Callable[[str], Any] = json.loads) -> Any:
    """Returns a JSON file's content, whose `expected_type` is `dict`, `list`, or `object` for either."""
    try:
        content = parse(read_text(path))
    except (ValueError, IndexError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON: {error}.") from None
    require(
        isinstance(content, expected_type), f"{path} must hold a JSON {'object' if expected_type is dict else 'array'}."
    )
    return content


def write_lines(path: Path, rows: Iterable[Mapping[str, Any]], append: bool = False) -> None:
    """Writes the rows as JSON Lines."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("a" if append else "w", encoding="utf-8") as file:
            file.writelines(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}.") from None


def write_atomically(path: Path, content: bytes, *, fsync: bool) -> None:
    """Writes a file under a temporary name and renames it, so that no reader sees a part of it."""
    draft = path.with_suffix(".new")
    with draft.open("wb") as file:
        file.write(content)
        if fsync:
            file.flush()
            os.fsync(file)
    draft.replace(path)


@contextmanager
def draft_folder(parent: Path) -> Iterator[Path]:
    """Yields an empty folder, hidden inside `parent`, to fill and then rename. It is deleted if it is still there."""
    with tempfile.TemporaryDirectory(prefix=UNFINISHED, dir=parent) as scratch:
        folder = Path(scratch, "draft")  # the temporary folder itself can be read only by its owner
        folder.mkdir()
        yield folder


def rename_durably(source: Path, destination: Path) -> None:
    """Renames a file or a folder, and returns once the new name is on the disk."""
    source.rename(destination)
    sync_folder(destination.parent)


def sync_folder(folder: Path) -> None:
    """Flushes a folder's entries to the disk. A new or renamed entry survives a power cut only after this."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def try_lock(file: int | IO[str], *, busy_errors: Collection[int] = (errno.EAGAIN,)) -> bool:
    """Locks an open file until it is closed. Returns False if another process has the lock.

    Any error but the `busy_errors` counts as success, as some cluster file systems have no locks.
    """
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return error.errno not in busy_errors
    return True
