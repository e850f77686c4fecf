"""Reading a small JSON file that the user named, or that lies in a folder of theirs."""

import json
from pathlib import Path
from typing import Any

from megatron_lite.errors import UserError, require


def read_json(path: Path, kind: type = dict) -> Any:
    """`kind` is `dict`, `list`, or `object` for either."""
    try:
        content = json.loads(path.expanduser().read_bytes())
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON: {error}.") from None
    require(isinstance(content, kind), f"{path} must hold a JSON {'object' if kind is dict else 'array'}.")
    return content
