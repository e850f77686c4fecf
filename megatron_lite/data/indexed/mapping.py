"""Mapping a file into memory, read-only and without keeping it open."""

import os
from pathlib import Path

from megatron_lite.data import _native


def map_file(path: Path) -> tuple[memoryview, os.stat_result]:
    """Returns a file's content, and the status of that very file, even if another takes its name meanwhile."""
    with path.open("rb") as file:
        status = os.fstat(file.fileno())
        content = _native.MappedFile(file.fileno(), status.st_size) if status.st_size else b""  # no map is empty
        return memoryview(content), status
