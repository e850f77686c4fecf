"""Recording how far an unfinished preprocessing run came, so that the same command can go on from there."""

import hashlib
import json
import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from megatron_lite.config.preprocess import PreprocessConfig
from megatron_lite.data.readers.files import InputFile
from megatron_lite.data.readers.reader import Cursor
from megatron_lite.data.tokenizers.tokenizer import Tokenizer
from megatron_lite.utils.files import write_atomically

# They change neither which records are read nor their tokens. Inputs are compared file by file.
_FREE_OPTIONS = ("workers", "skip_bad_records", "input", "output_prefix")


@dataclass
class Output:
    """The counts of what was written for one key."""

    prefix: str
    documents: int = 0
    tokens: int = 0
    skipped: int = 0  # empty texts


class ResumePoint:
    """A stored cursor, with the counts of what had been written by then.

    It is valid while the settings, the tokenizer and the files up to the cursor's are unchanged. Later files may
    change. Each key's folder has a copy, as a run for other keys may take over any one of them.
    """

    def __init__(
        self, folders: Sequence[Path], config: PreprocessConfig, tokenizer: Tokenizer, files: Sequence[InputFile]
    ) -> None:
        self._paths = [folder / "bookmark.json" for folder in folders]
        self._config = config
        self.is_possible = all(file.size is not None for file in files)
        settings = {name: value for name, value in asdict(config).items() if name not in _FREE_OPTIONS}
        self._settings = [settings, [hashlib.sha256(path.read_bytes()).hexdigest() for path in tokenizer.files]]
        self._stamps = [file_stamp(file) for file in files] if self.is_possible else []

    def exists(self) -> bool:
        return any(path.exists() for path in self._paths)

    def save(self, cursor: Cursor, outputs: Sequence[Output]) -> None:
        """Stores the cursor and the outputs' counts. The outputs must be on disk by now."""
        counts = [[output.documents, output.tokens, output.skipped] for output in outputs]
        content = json.dumps({"identity": self._identity(cursor), "cursor": asdict(cursor), "counts": counts})
        for path in self._paths:
            write_atomically(path, content.encode(), fsync=False)

    def load(self) -> tuple[Cursor, list[Output]] | None:
        try:
            (content,) = {path.read_bytes() for path in self._paths}  # a ValueError if the copies differ
            stored = json.loads(content)
            cursor = Cursor(**stored["cursor"])
            if stored["identity"] != self._identity(cursor) or (cursor.bad and not self._config.skip_bad_records):
                return None
            prefixes = self._config.output_prefixes()
            return cursor, [Output(prefix, *counts) for prefix, counts in zip(prefixes, stored["counts"], strict=True)]
        except (OSError, ValueError, LookupError, TypeError):
            return None

    def remove(self) -> None:
        for path in self._paths:
            path.unlink(missing_ok=True)

    def _identity(self, cursor: Cursor) -> str:
        return hashlib.sha256(repr([self._settings, self._stamps[: cursor.file + 1]]).encode()).hexdigest()


def file_stamp(file: InputFile) -> tuple[str, int, int]:
    status = os.stat(file.path)
    return os.path.abspath(file.path), status.st_size, status.st_mtime_ns
