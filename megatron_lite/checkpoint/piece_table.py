"""The table that says where each box of a checkpoint lies. A reader fetches only the rows of the tensors it wants.

A tensor has one row of little-endian int64 for each piece: its file's number, its offset there, its starts, its shape.
"""

import math
import zlib
from array import array
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from megatron_lite.checkpoint.files import DamagedCheckpoint, read_numbers
from megatron_lite.checkpoint.stored_model import Extent
from megatron_lite.checkpoint.stored_tensors import StoredTensor
from megatron_lite.sharding.boxes import Box, is_tiled
from megatron_lite.sharding.parameters import Slice
from megatron_lite.utils.errors import require

TABLE = "pieces.bin"
ELEMENT_BYTES = 4
_ELEMENTS_AT_A_TIME = 1 << 22

Shape = Sequence[int]


def shard_name(number: int) -> str:
    return f"shard-{number:05d}.bin"


class Manifest(NamedTuple):
    """The pieces that one writer puts end to end, and where they start."""

    file: int
    offset: int
    pieces: Sequence[tuple[str, str, Shape, Shape, Shape]]  # state name, tensor name and shape, starts, shape

    @staticmethod
    def of(parts: Iterable[tuple[str, Slice]], file: int, offset: int = 0) -> "Manifest":
        pieces = [(state, at.tensor.name, at.tensor.shape, at.box.starts, at.box.shape) for state, at in parts]
        return Manifest(file, offset, pieces)


class PieceTable(NamedTuple):
    content: bytes
    entries: dict[str, dict[str, Any]]  # the index's "tensors"

    @staticmethod
    def of(manifests: Iterable[Manifest]) -> "PieceTable":
        """Raises `UserError` unless the pieces cover each tensor once."""
        numbers: dict[tuple[str, str], array[int]] = defaultdict(lambda: array("q"))
        shapes = {}
        for file, offset, pieces in manifests:
            for state_name, name, whole_shape, starts, shape in pieces:
                numbers[state_name, name].extend((file, offset, *starts, *shape))
                shapes[name] = whole_shape
                offset += ELEMENT_BYTES * math.prod(shape)
        content = bytearray()
        entries: dict[str, dict[str, Any]] = defaultdict(dict)
        for (state_name, name), flat in numbers.items():
            rows = np.array(flat, "<i8").reshape(-1, _row_width(shapes[name]))
            require(
                is_tiled(shapes[name], *_boxes(rows)), f"Nothing is saved, as the ranks do not hold {name} just once."
            )
            extent = Extent(len(content), rows.nbytes, zlib.crc32(rows.data))
            entries[state_name][name] = {"shape": shapes[name], "rows": extent}
            content += rows.data
        return PieceTable(bytes(content), entries)


@dataclass(frozen=True)
class TabledTensor(StoredTensor):
    """A stored tensor whose rows of the table are read, and checked, when it is first read."""

    name: str
    folder: Path
    extent: Extent  # of its rows
    file_names: Collection[str]  # those that have checksums

    def read_box(self, box: Box) -> Iterator[tuple[Box, Tensor]]:
        for path, offset, piece in self.overlapping(box):
            if shared := piece.overlap(box):
                yield from _read_piece(path, offset, piece, shared)

    def overlapping(self, box: Box) -> list[tuple[Path, int, Box]]:
        """Returns the file, the offset and the box of each piece that has a part of `box`."""
        starts, shapes = _boxes(self._rows)
        rows = self._rows[((starts < box.stops) & (starts + shapes > box.starts)).all(axis=1)].tolist()
        middle = len(self.shape)
        return [
            (self.folder / shard_name(file), offset, Box(tuple(corners[:middle]), tuple(corners[middle:])))
            for file, offset, *corners in rows
        ]

    @cached_property
    def _rows(self) -> np.ndarray:
        path, width = self.folder / TABLE, _row_width(self.shape)
        rows = read_numbers(path, self.extent.offset, self.extent.size // (8 * width) * width, "<i8").reshape(-1, width)
        if zlib.crc32(rows.data) != self.extent.crc32:
            raise DamagedCheckpoint(f"{path} does not match its checksum: its content has changed since it was saved.")
        if not is_tiled(self.shape, *_boxes(rows)):
            raise DamagedCheckpoint(f"In {path}, the pieces of {self.name} do not cover it exactly once.")
        for name in map(shard_name, np.unique(rows[:, 0]).tolist()):
            require(name in self.file_names, f"{path} names the file {name!r}, which is not among its own files.")
        return rows


def _read_piece(path: Path, offset: int, piece: Box, shared: Box) -> Iterator[tuple[Box, Tensor]]:
    """Reads whole rows of the piece, a few at a time, and yields what they have of `shared`."""
    row_elements = math.prod(piece.shape[1:])
    rows_at_a_time = max(1, _ELEMENTS_AT_A_TIME // row_elements)
    for start in range(0, shared.shape[0], rows_at_a_time):
        part = shared.narrow(0, range(start, min(start + rows_at_a_time, shared.shape[0])))
        rows, *columns = part.within(piece)
        first_byte = offset + ELEMENT_BYTES * rows.start * row_elements
        values = read_numbers(path, first_byte, part.shape[0] * row_elements, "<f4")
        yield part, torch.from_numpy(values).view(-1, *piece.shape[1:])[(slice(None), *columns)]


def _row_width(shape: Shape) -> int:
    return 2 + 2 * len(shape)


def _boxes(rows: np.ndarray) -> list[np.ndarray]:
    """Returns the starts and the shapes, each [pieces, dimensions]."""
    return np.split(rows[:, 2:], 2, axis=1)
