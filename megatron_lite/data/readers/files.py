"""Expanding the names that the user gave into a list of files, each with its format."""

import glob
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from megatron_lite.utils.errors import require

STANDARD_INPUT = "-"
_FORMATS = {
    **dict.fromkeys((".jsonl", ".json", ".ndjson"), "json"),
    **dict.fromkeys((".txt", ".text"), "text"),
    **dict.fromkeys((".tsv", ".tab"), "tsv"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    ".csv": "csv",
}
# Text when they are named. In a folder they are more often its README.
_NOTES = (".md", ".rst")
_COMPRESSED = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz")
_UNREADABLE = (".zip", ".tar", ".tgz", ".7z", ".lz4", ".arrow", ".xlsx", ".xls")


@dataclass(frozen=True)
class InputFile:
    path: str
    format: str

    def __str__(self) -> str:
        return "standard input" if self.path == STANDARD_INPUT else self.path

    @property
    def size(self) -> int | None:
        """Returns the size in bytes, or None for a pipe, which can be read only once."""
        is_stream = self.path in (STANDARD_INPUT, "/dev/stdin") or not os.path.isfile(self.path)
        return None if is_stream else os.path.getsize(self.path)


def find_input_files(names: Sequence[str], flag: str, chosen_format: str | None = None) -> list[InputFile]:
    """Returns the files in the order given, and sorted by name within a folder or a glob."""
    paths = [path for name in names for path in _expand(name, flag, chosen_format)]
    for path in paths:  # now, and not after hours of work on the files before it
        require(
            _suffix(path) not in _UNREADABLE,
            f"{path} is a {_suffix(path)} file, which cannot be read. Unpack it, or convert it to JSON Lines, CSV, "
            "Parquet or plain text.",
        )
    return [InputFile(path, chosen_format or _format_of(path)) for path in paths]


def _expand(name: str, flag: str, chosen_format: str | None) -> list[str]:
    path = os.path.expanduser(name)
    matches = [path] if path == STANDARD_INPUT or os.path.exists(path) else sorted(glob.glob(path, recursive=True))
    require(matches, f"{flag} {name}: there is no such file or folder, and no file matches it as a pattern.")
    found: list[str] = []
    for match in matches:
        found += _files_in(match, flag, chosen_format) if os.path.isdir(match) else [match]
    wanted = ", ".join(suffix for suffix, file_format in _FORMATS.items() if chosen_format in (None, file_format))
    require(found, f"{flag} {name} holds no file that ends in {wanted}. Name the files, or use a glob.")
    return list(dict.fromkeys(found))  # ** matches a folder and also its files


def _files_in(folder: str, flag: str, chosen_format: str | None) -> list[str]:
    """Returns a folder's data files, without the hidden files and folders that editors and archivers leave behind."""
    paths = [os.path.join(folder, name) for name in sorted(glob.glob("**", root_dir=folder, recursive=True))]
    paths = [path for path in paths if _looks_like_data(path) and not os.path.isdir(path)]
    if chosen_format:
        return [path for path in paths if _FORMATS.get(_suffix(path), chosen_format) == chosen_format]
    examples = {_format_of(path): os.path.basename(path) for path in paths if _suffix(path) not in _UNREADABLE}
    require(
        len(examples) <= 1,
        f"{flag} {folder} mixes formats ({', '.join(examples.values())}), and some of them may be notes and not data. "
        f"Choose with --input-format {' or '.join(examples)}, or name the files with globs.",
    )
    return paths


def _looks_like_data(path: str) -> bool:
    # Archives count, so that they are refused and not passed over in silence.
    suffix = _suffix(path)
    return suffix in _FORMATS or suffix in _UNREADABLE or (not suffix and path.lower().endswith(_COMPRESSED))


def _format_of(path: str) -> str:
    return _FORMATS.get(_suffix(path), "text" if _suffix(path) in _NOTES else "json")


def _suffix(path: str) -> str:
    """Returns the file's extension, ignoring that of any compression."""
    name = Path(path.lower())
    return Path(name.stem).suffix if name.suffix in _COMPRESSED else name.suffix
