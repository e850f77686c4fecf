"""What is derived from token files: in a file that all ranks map if it is large, and in private memory otherwise."""

import hashlib
import io
import os
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import numpy as np

from megatron_lite.data import _native
from megatron_lite.data.indexed.cache import build_once, cache_folder
from megatron_lite.data.indexed.mapping import map_file
from megatron_lite.utils.console import warn

Write = Callable[[bytes], object]
# Passes an entry's bytes to its first argument. The second is a folder for scratch files, if there is one.
Build = Callable[[Write, Path | None], None]
_Result = TypeVar("_Result")

_FORMAT = 1  # raise it when the same key would give other bytes
_PRIVATE_BYTES = 8 << 20  # for one index of each source, together
_PAGE_BYTES = 4096  # a file saves nothing below this


class IndexCache:
    """The folder in which one job's sources keep their entries."""

    def __init__(self, data_cache_path: str | None, sources: int) -> None:
        self.folder = cache_folder(data_cache_path)
        self.largest_private = max(_PRIVATE_BYTES // sources, _PAGE_BYTES)
        self._has_warned = False

    def warn_unusable(self, reason: str) -> None:
        if not self._has_warned:
            warn(
                f"Cannot use the cache {self.folder} ({reason}), so each rank keeps the sample index in its own "
                "memory. Give --data-cache-path a folder that is writable and has room."
            )
        self._has_warned = True


class CacheEntry:
    """`size` bytes that `key` decides, which are built when they are first read.

    They go into a file if they are large, or if building them reads a large `cost` in bytes.
    """

    def __init__(
        self, cache: IndexCache | None, kind: str, key: object, size: int, build: Build, cost: int = 0
    ) -> None:
        self._cache = cache if cache and max(size, cost) > cache.largest_private else None
        self._name = f"{kind}-{hashlib.sha256(repr([_FORMAT, key]).encode()).hexdigest()[:32]}"
        self._size, self._build = size, build
        self._private: np.ndarray | None = None
        self._mapped: tuple[np.ndarray, os.stat_result] | None = None

    def read(self, reader: Callable[[np.ndarray], _Result]) -> _Result:
        """Returns what `reader` makes of the bytes. If it raises `DamagedIndex`, they are built again."""
        if self._cache and self._private is None:
            try:
                return self._read_file(self._cache.folder / self._name, reader)
            except (OSError, _native.DamagedIndex) as error:
                self._mapped = None
                self._cache.warn_unusable(getattr(error, "strerror", None) or str(error))
        if self._private is None:
            content = io.BytesIO()
            self._build(content.write, None)
            self._private = np.frombuffer(content.getbuffer(), np.uint8)
        return reader(self._private)

    def _read_file(self, path: Path, reader: Callable[[np.ndarray], _Result]) -> _Result:
        try:
            return reader(self._map(path))
        except _native.DamagedIndex as error:
            warn(f"{path} is damaged ({error}), so it is built again.")
            if self._is_mapped(path):  # or else another rank has replaced it already
                path.unlink(missing_ok=True)
            self._mapped = None
            return reader(self._map(path))

    def _map(self, path: Path) -> np.ndarray:
        # Reading a map gives SIGBUS once its file is truncated, or deleted by another client of a network file system.
        if self._mapped is None or not self._is_mapped(path):
            build_once(path, self._write_file)
            try:
                content, status = map_file(path)
            except FileNotFoundError:  # another rank has just found it damaged
                build_once(path, self._write_file)
                content, status = map_file(path)
            self._mapped = np.frombuffer(content, np.uint8), status
        if len(self._mapped[0]) != self._size:
            raise _native.DamagedIndex(f"it has {len(self._mapped[0]):,} bytes, not {self._size:,}")
        return self._mapped[0]

    def _is_mapped(self, path: Path) -> bool:
        if self._mapped is None:
            return False
        try:
            (_, before), now = self._mapped, path.stat()
        except OSError:
            return False
        return (now.st_ino, now.st_size) == (before.st_ino, before.st_size)

    def _write_file(self, path: Path) -> None:
        with path.open("wb") as file:
            # On a full disk each waiting rank tries in turn, so it must fail before the work and not after.
            os.posix_fallocate(file.fileno(), 0, self._size)
            self._build(file.write, path.parent)
            file.flush()
            os.fsync(file)
