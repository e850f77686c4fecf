"""Writing a pair of token files so that it appears whole or not at all."""

import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Self

from numpy.typing import ArrayLike

from megatron_lite.data._native import DatasetBuilder
from megatron_lite.data.indexed.dataset import HEADER
from megatron_lite.data.indexed.meta import DatasetMeta, meta_path, write_meta
from megatron_lite.utils.errors import UserError, require
from megatron_lite.utils.files import try_lock

_NARROW_BELOW = 65_500  # Megatron's threshold for uint16, a little below 2^16


class DatasetWriter:
    """Builds `prefix`.bin and .idx in a hidden folder beside them. Older ones stay untouched until `publish`."""

    def __init__(self, prefix: str | Path, vocab_size: int, narrow: bool | None = None) -> None:
        self.prefix = Path(prefix)
        self.folder = self.prefix.with_name(f".{self.prefix.name}.partial")
        self.keep_unfinished = False
        self._draft = self.folder / "draft"
        self._vocab_size = vocab_size
        self._narrow = vocab_size < _NARROW_BELOW if narrow is None else narrow

    def __enter__(self) -> Self:
        self.folder.mkdir(parents=True, exist_ok=True)
        with ExitStack() as stack:
            self._bin, self._idx = (self._open(extension, stack) for extension in ("bin", "idx"))
            require(try_lock(self._idx), f"Another run is writing {self.prefix}.bin. Wait, or choose another name.")
            self._closing = stack.pop_all()
        return self

    def __exit__(self, *error: object) -> None:
        if not self.keep_unfinished:
            shutil.rmtree(self.folder, ignore_errors=True)
        self._closing.close()
        if not self.keep_unfinished:
            with suppress(OSError):  # NFS keeps a folder while one of its files is open
                self.folder.rmdir()

    def holds(self, documents: int, tokens: int) -> bool:
        """Returns whether an earlier run left at least this many documents and tokens."""
        return all(os.fstat(file).st_size >= size for file, size in self._sizes(documents, tokens))

    def start(self, documents: int = 0, tokens: int = 0) -> DatasetBuilder:
        """Returns a builder that appends after this many of the documents and tokens that an earlier run left."""
        for file, size in self._sizes(documents, tokens):
            os.ftruncate(file, size)
        self.builder = DatasetBuilder(self._bin, self._idx, self._narrow, self._vocab_size, documents, tokens)
        return self.builder

    def sync(self) -> None:
        self.builder.flush()
        os.fsync(self._bin)
        os.fsync(self._idx)

    def finish(self, meta: DatasetMeta | None = None, boundaries: ArrayLike = ()) -> None:
        self.builder.finish(boundaries)
        self.sync()
        meta_path(self._draft).unlink(missing_ok=True)
        if meta:
            write_meta(self._draft, meta)

    def publish(self) -> None:
        """Moves the files into place.

        The renames are not one step, so their order keeps an index from ever standing beside another run's tokens.
        """
        self.keep_unfinished = True  # for the moment, the folder holds the only index
        Path(f"{self.prefix}.idx").unlink(missing_ok=True)
        meta_path(self.prefix).unlink(missing_ok=True)
        os.replace(f"{self._draft}.bin", f"{self.prefix}.bin")
        if meta_path(self._draft).exists():
            meta_path(self._draft).replace(meta_path(self.prefix))
        os.replace(f"{self._draft}.idx", f"{self.prefix}.idx")
        self.keep_unfinished = False

    def _open(self, extension: str, stack: ExitStack) -> int:
        descriptor = os.open(f"{self._draft}.{extension}", os.O_RDWR | os.O_CREAT, 0o666)
        stack.callback(os.close, descriptor)
        return descriptor

    def _sizes(self, documents: int, tokens: int) -> list[tuple[int, int]]:
        lengths_end = HEADER.size + 4 * documents if documents else 0
        return [(self._bin, tokens * (2 if self._narrow else 4)), (self._idx, lengths_end)]


@contextmanager
def explain_write_errors(prefix: str | Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(f"Cannot write {prefix}: {error}. Choose a folder that is writable and has room.") from None
