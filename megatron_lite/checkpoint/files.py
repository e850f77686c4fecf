"""Writing files durably, with checksums."""

import json
import os
import zlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import torch
from torch import Tensor

from megatron_lite.checkpoint.stored_model import FileRecord
from megatron_lite.data.tokenizers.files import NAMED_TEMPLATES
from megatron_lite.sharding.boxes import Box

_TYPE_NAMES = {torch.float32: "F32", torch.bfloat16: "BF16", torch.float16: "F16"}
_CHUNK_BYTES = 1 << 22


def write_file(path: Path, chunks: Iterable[bytes | memoryview]) -> FileRecord:
    """Writes a file and returns its size and checksum, once the content is on the disk."""
    size = crc = 0
    if path.parent.name == NAMED_TEMPLATES:  # the only folder inside a model's
        path.parent.mkdir(exist_ok=True)
    with path.open("wb") as file:
        for chunk in chunks:
            size += file.write(chunk)
            crc = zlib.crc32(chunk, crc)
            del chunk  # before the next one is made
        file.flush()
        os.fsync(file)
    return FileRecord(size, crc)


def measure_file(path: Path) -> FileRecord:
    size = crc = 0
    with path.open("rb") as file:
        while chunk := file.read(_CHUNK_BYTES):
            size += len(chunk)
            crc = zlib.crc32(chunk, crc)
    return FileRecord(size, crc)


def safetensors_chunks(
    shapes: Mapping[str, tuple[int, ...]], dtype: torch.dtype, values: Iterable[Tensor]
) -> Iterator[bytes | memoryview]:
    """Yields the bytes of a safetensors file. The library's own writer needs all tensors in memory at once.

    `values` are the tensors' elements in order, in runs of any length.
    """
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for key, shape in shapes.items():
        start, end = end, end + Box.whole(shape).numel * dtype.itemsize
        header[key] = {"dtype": _TYPE_NAMES[dtype], "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    yield len(text).to_bytes(8, "little") + text
    for run in values:
        yield run.to("cpu", dtype).reshape(-1).view(torch.uint8).numpy().data
