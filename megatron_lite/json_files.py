"""Reading a small text or JSON file that the user named, or that lies in a folder of theirs."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from megatron_lite.errors import UserError, require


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
