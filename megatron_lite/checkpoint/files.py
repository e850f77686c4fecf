"""Writing files durably, with checksums, and reading runs of them."""

import json
import os
import zlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from megatron_lite.checkpoint.stored_model import Extent
from megatron_lite.data.tokenizers.files import NAMED_TEMPLATES
from megatron_lite.sharding.boxes import Box
from megatron_lite.utils.errors import UserError

_TYPE_NAMES = {torch.float32: "F32", torch.bfloat16: "BF16", torch.float16: "F16"}
_CHUNK_BYTES = 1 << 22


class DamagedCheckpoint(UserError):
    pass


def write_file(path: Path, chunks: Iterable[bytes | memoryview]) -> Extent:
    """Writes a file and returns its size and checksum, once the content is on the disk."""
    if path.parent.name == NAMED_TEMPLATES:  # the only folder inside a model's
        path.parent.mkdir(exist_ok=True)
    path.unlink(missing_ok=True)
    return write_extent(path, 0, chunks)


def write_extent(path: Path, offset: int, chunks: Iterable[bytes | memoryview]) -> Extent:
    """Writes a run of a file whose other runs are other processes' to write."""
    size = crc = 0
    with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
        file.seek(offset)
        for chunk in chunks:
            size += file.write(chunk)
            crc = zlib.crc32(chunk, crc)
            del chunk  # before the next one is made
        file.flush()
        os.fsync(file)
    return Extent(offset, size, crc)


def measure_extent(path: Path, offset: int, most_bytes: int) -> Extent:
    size = crc = 0
    with path.open("rb") as file:
        file.seek(offset)
        while chunk := file.read(min(_CHUNK_BYTES, most_bytes - size)):
            size += len(chunk)
            crc = zlib.crc32(chunk, crc)
    return Extent(offset, size, crc)


def read_numbers(path: Path, offset: int, count: int, dtype: str) -> np.ndarray:
    try:
        numbers = np.fromfile(path, dtype, count, offset=offset)
    except OSError as error:
        raise DamagedCheckpoint(f"Cannot read {path}: {error.strerror}.") from None
    if len(numbers) != count:
        raise DamagedCheckpoint(f"{path} is truncated.")
    return numbers


def tensor_chunks(dtype: torch.dtype, values: Iterable[Tensor]) -> Iterator[memoryview]:
    for run in values:
        yield run.to("cpu", dtype).reshape(-1).view(torch.uint8).numpy().data


def safetensors_chunks(
    tensors: Mapping[str, tuple[tuple[int, ...], torch.dtype]], values: Iterable[Tensor]
) -> Iterator[bytes | memoryview]:
    """Yields the bytes of a safetensors file. The library's own writer needs all tensors in memory at once.

    `tensors` has each one's shape and type. `values` are their elements in order and in that type, in any runs.
    """
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for key, (shape, dtype) in tensors.items():
        start, end = end, end + Box.whole(shape).numel * dtype.itemsize
        header[key] = {"dtype": _TYPE_NAMES[dtype], "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    yield len(text).to_bytes(8, "little") + text
    for run in values:
        yield from tensor_chunks(run.dtype, [run])
