"""Reads any slice of a logical tensor from the boxes that files hold. One reader serves every format."""

import hashlib
import math
import pickle
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from megatron_lite.sharding.boxes import Box
from megatron_lite.sharding.parameters import LogicalTensor, Slice
from megatron_lite.utils.errors import UserError, require

ROWS_AT_A_TIME = 4096  # for going through a table without holding all of it
ELEMENTS_AT_A_TIME = 1 << 22
_MOST_OPEN_FILES, _MOST_MAPPED_ELEMENTS = 64, 1 << 24


@dataclass(frozen=True)
class Piece:
    box: Box  # of the logical tensor
    file: Path
    key: str
    first_row: int = 0  # where the box starts in a stored tensor that fuses several
    stacked_at: tuple[int, ...] = ()  # its index in a stored tensor that stacks several along a dimension more

    def read(self, part: Box) -> Tensor:
        rows, *rest = part.within(self.box)
        index = (*self.stacked_at, slice(rows.start + self.first_row, rows.stop + self.first_row), *rest)
        with open_stored(self.file, self.key, part.shape[0] * math.prod(self.box.shape[1:])) as stored:
            values = stored[index]
        require(values.shape == part.shape, f"{self.key} in {self.file} is smaller than its index says.")
        return values


@dataclass(frozen=True)
class StoredTensor:
    shape: tuple[int, ...]
    pieces: tuple[Piece, ...]

    def read_box(self, box: Box) -> Iterator[tuple[Box, Tensor]]:
        """Yields the parts of that box that are stored, each with its values."""
        for piece in self.pieces:
            if shared := piece.box.overlap(box):
                yield shared, piece.read(shared)

    def values(self, box: Box) -> Tensor:
        """Returns a box that the pieces cover, in the type that they have."""
        parts = list(self.read_box(box))
        if len(parts) == 1:
            return parts[0][1]
        out = parts[0][1].new_empty(box.shape)
        for shared, values in parts:
            out[shared.within(box)] = values
        return out


@dataclass(frozen=True)
class StoredTensors:
    folder: Path
    tensors: Mapping[str, StoredTensor]

    def read_into(self, out: Tensor, part: Slice) -> None:
        covered = 0
        for shared, values in self.tensors[part.tensor.name].read_box(part.box):
            out[shared.within(part.box)].copy_(values)
            del values  # it may keep a file mapped
            covered += shared.numel
        require(covered == part.box.numel, f"The pieces of {part.tensor.name} in {self.folder} do not cover it once.")

    def read(self, name: str, *spans: range | None) -> Tensor:
        """Returns a tensor in fp32 on the host. `spans` narrow the first dimensions."""
        tensor = LogicalTensor(name, self.tensors[name].shape)
        box = tensor.whole().box
        for dim, span in enumerate(spans):
            box = box if span is None else box.narrow(dim, span)
        self.read_into(out := torch.empty(box.shape), Slice(tensor, box))
        return out

    def fingerprint(self) -> str:
        """Tells trained models apart by one row of a few matrices, whatever their format."""
        names = sorted(name for name, tensor in self.tensors.items() if len(tensor.shape) > 1)
        # Not at a stride, which could meet the same projection of each layer.
        chosen = sorted(names, key=lambda name: hashlib.sha256(name.encode()).digest())[:32]
        rows = (self.read(name, range(1)).bfloat16().float() for name in chosen)
        return hashlib.sha256(b"".join(row.numpy().tobytes() for row in rows)).hexdigest()[:16]

    def require_match(self, wanted: Mapping[str, LogicalTensor]) -> None:
        if missing := [name for name in wanted if name not in self.tensors]:
            raise UserError(f"{self.folder} lacks {len(missing)} of the model's tensors, such as {missing[0]}.")
        if extra := [name for name in self.tensors if name not in wanted]:
            raise UserError(
                f"{self.folder} has {len(extra)} tensors that the model has no place for, such as {extra[0]}."
            )
        for name, tensor in wanted.items():
            shape = self.tensors[name].shape
            require(
                shape == tensor.shape,
                f"{name} in {self.folder} has the shape {list(shape)}, but the settings give {list(tensor.shape)}.",
            )


def runs_of_rows(box: Box, overhead: float = 1.0) -> Iterator[Box]:
    """Cuts a box along its first dimension into parts that are small enough to read, at `overhead` times their size."""
    step = max(1, int(ELEMENTS_AT_A_TIME / (math.prod(box.shape[1:]) * overhead)))
    for start in range(0, box.shape[0], step):
        yield box.narrow(0, range(start, min(start + step, box.shape[0])))


class _OpenFiles:
    """Keeps files open for small reads, as each opening parses a header that may list thousands of experts.

    An open file's pages stay in memory, so all are closed once much has been read.
    """

    def __init__(self) -> None:
        self._files: dict[Path, Any] = {}
        self._elements = 0

    def get(self, file: Path, elements: int) -> Any:
        if self._elements + elements > _MOST_MAPPED_ELEMENTS or len(self._files) > _MOST_OPEN_FILES:
            self._files, self._elements = {}, 0
        self._elements += elements
        if file not in self._files:
            self._files[file] = safe_open(file, "pt") if file.suffix == ".safetensors" else load_pickled(file)
        return self._files[file]


_open_files: ContextVar[_OpenFiles | None] = ContextVar("open_files", default=None)


@contextmanager
def keeping_files_open() -> Iterator[None]:
    """Encloses the reading of a whole model. Afterwards no file is open, so a checkpoint can be deleted."""
    token = _open_files.set(_OpenFiles())
    try:
        yield
    finally:
        _open_files.reset(token)


@contextmanager
def open_stored(file: Path, key: str, elements: int = 0) -> Iterator[Any]:
    """Yields something to index like a tensor, of which about that many elements will be touched."""
    with reading(file):
        opened = (_open_files.get() or _OpenFiles()).get(file, elements)
        yield opened.get_slice(key) if file.suffix == ".safetensors" else opened[key]


def load_pickled(file: Path) -> Any:
    """PyTorch's restricted unpickler builds tensors and plain containers, and runs no code from the file."""
    with reading(file), file.open("rb") as opened:
        is_mappable = opened.read(2) == b"PK"
    with reading(file):
        return torch.load(file, map_location="cpu", weights_only=True, mmap=is_mappable)


@contextmanager
def reading(file: Path) -> Iterator[None]:
    try:
        yield
    except pickle.UnpicklingError:
        raise UserError(f"{file} is damaged, or holds Python objects that only running its code could load.") from None
    except (OSError, SafetensorError, RuntimeError, EOFError, KeyError) as error:
        raise UserError(f"Cannot read {file}, which is missing, truncated or damaged: {error}") from None
