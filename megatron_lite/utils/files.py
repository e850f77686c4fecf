"""Reading a small text or JSON file that the user named, or that lies in a folder of theirs."""

import json
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from megatron_lite.utils.errors import UserError, require


def read_text(path: Path) -> str:
    try:
        stored = path.expanduser().read_bytes()
        return stored.decode(json.detect_encoding(stored)).replace("\r\n", "\n")
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeError:
        raise UserError(f"{path} is not text in UTF-8. Save it as that.") from None


def read_json(path: Path, kind: type = dict, parse: Callable[[str], Any] = json.loads) -> Any:
    """`kind` is `dict`, `list`, or `object` for either."""
    try:
        content = parse(read_text(path))
    except (ValueError, IndexError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON: {error}.") from None
    require(isinstance(content, kind), f"{path} must hold a JSON {'object' if kind is dict else 'array'}.")
    return content


def write_lines(path: Path, rows: Iterable[Mapping[str, Any]], keep: bool = False) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("a" if keep else "w", encoding="utf-8") as file:
            file.writelines(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}.") from None
