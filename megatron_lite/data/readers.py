"""Finding input files and reading records of text from them."""

import glob
import io
import json
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

import orjson

from megatron_lite.errors import UserError, require

# What is read when a folder is given. A file that is named directly may have any extension.
_FOLDER_SUFFIXES = (".jsonl", ".json", ".ndjson")
_PACKED_SUFFIXES = (".gz", ".zst", ".zstd", ".bz2", ".xz", ".zip", ".parquet", ".arrow")
_JSON_LINES = 'The input must be JSON Lines: one object a line, such as {"text": "..."}.'


@dataclass(slots=True)
class Record:
    path: Path
    line: int
    fields: dict[str, Any]

    def text(self, key: str, flag: str) -> str:
        """The text under a key, which the user chose with `flag`."""
        value = self.fields.get(key)
        if isinstance(value, str):
            return value
        where = f"{self.path}, line {self.line}"
        if key not in self.fields:
            found = ", ".join(map(repr, list(self.fields)[:20])) or "none"
            raise UserError(f"{where} has no key {key!r}. Keys found: {found}. Choose one with {flag}.")
        raise UserError(f"{where}: {key!r} holds {json.dumps(value)[:60]}, not text. Mend the line, or see {flag}.")


def find_input_files(names: Sequence[str], flag: str) -> list[Path]:
    """Files, folders and globs as a list of files: in the order given, and by name within a folder or a glob."""
    files: list[Path] = []
    for name in names:
        path = os.path.expanduser(name)
        matches = [path] if os.path.exists(path) else sorted(glob.glob(path, recursive=True))
        require(matches, f"{flag} {name}: there is no such file or folder, and no file matches it as a pattern.")
        found = [file for match in map(Path, matches) for file in (_files_in(match) if match.is_dir() else [match])]
        require(found, f"{flag} {name} holds no file that ends in {', '.join(_FOLDER_SUFFIXES)}. Name the files.")
        files += dict.fromkeys(found)  # ** matches a folder and also its files
    for file in files:  # now, and not after hours of work on the files before it
        require(
            file.suffix.lower() not in _PACKED_SUFFIXES,
            f"{file} is a {file.suffix} file, which cannot be read. Unpack or convert it first. {_JSON_LINES}",
        )
    return files


def read_records(path: Path, on_bytes_read: Callable[[int], object] = lambda count: None) -> Iterator[Record]:
    try:
        with io.BufferedReader(_CountingFile(path, on_bytes_read), 1 << 16) as raw:
            # Bytes that are not UTF-8 get through, so that the parser can name their line.
            text = io.TextIOWrapper(raw, json.detect_encoding(raw.peek(4)[:4]), errors="surrogateescape")
            yield from _read_json_lines(path, text)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeError as error:
        raise UserError(f"{path} is not valid text: {error}. Save it as UTF-8.") from None


def _read_json_lines(path: Path, text: TextIO) -> Iterator[Record]:
    for number, line in enumerate(text, start=1):
        try:
            fields = orjson.loads(line)
        except orjson.JSONDecodeError:
            line = line.lstrip("\ufeff").strip()  # joining files leaves their byte-order marks inside
            if not line:
                continue
            fields = _parse_leniently(line, f"{path}, line {number}")
        if not isinstance(fields, dict):
            raise UserError(f"{path}, line {number} is not a JSON object: it starts {line[:30]!r}. {_JSON_LINES}")
        yield Record(path, number, fields)


def _parse_leniently(line: str, where: str) -> Any:
    """For what the fast parser refuses: Python writes NaN, which is harmless beside the text."""
    try:
        fields = json.loads(line)
        json.dumps(fields, ensure_ascii=False).encode()
    except UnicodeError:
        raise UserError(
            f"{where} is not valid UTF-8, or holds half of a surrogate pair. Save the file as UTF-8, or mend the line."
        ) from None
    except (ValueError, RecursionError) as error:
        reason = f"{error.msg}: column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
        raise UserError(f"{where} is not valid JSON ({reason}); it starts {line[:30]!r}. {_JSON_LINES}") from None
    return fields


def _files_in(folder: Path) -> list[Path]:
    """Leaves out hidden files and folders, which editors and archivers leave behind."""
    names = sorted(glob.glob("**", root_dir=folder, recursive=True))
    # Packed files are kept so that they are refused, not passed over in silence.
    wanted = _FOLDER_SUFFIXES + _PACKED_SUFFIXES
    return [folder / name for name in names if name.lower().endswith(wanted) and not (folder / name).is_dir()]


class _CountingFile(io.FileIO):
    """Reports progress without seeking, so that pipes work too."""

    def __init__(self, path: Path, on_bytes_read: Callable[[int], object]) -> None:
        super().__init__(path)
        self._on_bytes_read = on_bytes_read

    def readinto(self, buffer: Any) -> int | None:
        count = super().readinto(buffer)
        self._on_bytes_read(count or 0)
        return count
