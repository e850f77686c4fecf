"""Reads pickles without importing or calling anything that they name, and finds where their tensors lie."""

import io
import pickle
import struct
import zipfile
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import torch
from torch import Tensor

from megatron_lite.sharding.boxes import Box
from megatron_lite.utils.errors import UserError, require

_DTYPES = {
    "torch.FloatStorage": torch.float32,
    "torch.BFloat16Storage": torch.bfloat16,
    "torch.HalfStorage": torch.float16,
    "torch.DoubleStorage": torch.float64,
}
# The sizes of the other elements, which must be stepped over in files from before PyTorch 1.6.
_OTHER_SIZES = {"Long": 8, "Int": 4, "Short": 2, "Char": 1, "Byte": 1, "Bool": 1}
_OLD_FORMAT_MAGIC = 0x1950A86A20F9469CFC6C
_ZIP_HEADER = struct.Struct("<4s22xHH")  # before each member: a signature, and the lengths of two fields that follow


class Placeholder:
    """Stands for an object of a pickle. It records how the object would have been made, and does nothing."""

    name = ""  # of the class or function, with its module
    arguments: tuple[Any, ...] = ()
    state: Any = None

    def __new__(cls, *arguments: Any, **keywords: Any) -> "Placeholder":
        placeholder = super().__new__(cls)
        placeholder.arguments = arguments
        return placeholder

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __call__(self, *arguments: Any) -> "Placeholder":
        return Placeholder(*arguments)

    def _drop_items(self, *items: Any) -> None:
        """Takes the content of a subclass of dict, list or set."""

    __setitem__ = append = extend = add = _drop_items

    def __repr__(self) -> str:
        return f"an object of {self.name}"


class _InertUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        # A new class each time, so that a pickle has nothing shared to change.
        return type("Placeholder", (Placeholder,), {"name": f"{module}.{name}"})


class _TorchUnpickler(_InertUnpickler):
    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file, encoding="utf-8")
        self.storage_classes: dict[str, str] = {}  # by the storage's key

    def persistent_load(self, saved: Any) -> str:
        _, storage_class, key, *_ = saved
        self.storage_classes[key] = storage_class.name
        return key


@dataclass(frozen=True)
class StridedTensor:
    """A strided tensor in a file."""

    file: Path
    offset: int  # of its first element, in bytes
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def locate(self) -> "StridedTensor":
        return self

    def read(self, box: Box) -> Tensor:
        """Reads the bytes from the box's first element to its last, and no others."""
        first = sum(start * stride for start, stride in zip(box.starts, self.strides, strict=True))
        values = torch.empty(_span(box.shape, self.strides), dtype=self.dtype)
        with parsing(self.file), self.file.open("rb") as opened:
            opened.seek(self.offset + first * self.dtype.itemsize)
            size = opened.readinto(values.view(torch.uint8).numpy().data)
        require(size == values.nbytes, f"{self.file} is truncated.")
        return values.as_strided(box.shape, self.strides)


@dataclass(frozen=True)
class TorchFile:
    """What torch.save wrote, with placeholders for its tensors and other objects."""

    file: Path
    content: Any
    storages: dict[str, tuple[str, range]]  # by key: the class, and the bytes of the file

    @staticmethod
    def open(file: Path, extent: range | None = None) -> "TorchFile":
        """`extent` is the bytes that one torch.save wrote, if the file holds several."""
        with parsing(file), file.open("rb") as opened:
            size = file.stat().st_size
            extent = range(size) if extent is None else extent
            opened.seek(extent.start)
            read = _read_zip if opened.read(2) == b"PK" else _read_old_format
            content, storages = read(opened, extent)
        require(all(place.stop <= size for _, place in storages.values()), f"{file} is truncated.")
        return TorchFile(file, content, storages)

    def tensor(self, saved: Any, key: str) -> StridedTensor:
        """Returns the tensor that a part of the content stands for. `key` is its name in messages."""
        refusal = f"{key} in {self.file} is not a plain tensor of fp32, bf16 or fp16. Quantised weights are not read."
        with parsing(self.file):
            arguments = _tensor_arguments(saved)
            require(arguments and self.storages[arguments[0]][0] in _DTYPES, refusal)
            storage_key, first, shape, strides = arguments[:4]
            storage_class, place = self.storages[storage_key]
            dtype = _DTYPES[storage_class]
            is_valid = all(type(number) is int and number >= 0 for number in (first, *shape, *strides))
            fits = is_valid and (first + _span(shape, strides)) * dtype.itemsize <= len(place)
            require(fits, f"{self.file} is damaged: {key} is larger than its data.")
            return StridedTensor(self.file, place.start + first * dtype.itemsize, dtype, tuple(shape), tuple(strides))


def load_inert(file: Path) -> Any:
    """Reads a plain pickle. All but numbers, strings and built-in containers become placeholders."""
    with parsing(file), file.open("rb") as opened:
        return _InertUnpickler(opened).load()


@contextmanager
def parsing(file: Path) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except OSError as error:
        raise UserError(f"Cannot read {file}: {error.strerror}.") from None
    except Exception as error:  # a damaged pickle can raise any kind
        raise UserError(f"{file} is truncated or damaged ({type(error).__name__}: {error}).") from None


def _span(shape: tuple[int, ...], strides: tuple[int, ...]) -> int:
    """Returns how many elements lie from a tensor's first to its last."""
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def _tensor_arguments(saved: Any) -> tuple[Any, ...]:
    """Returns a tensor's storage, offset, shape and strides, or nothing if it is no plain tensor."""
    name = saved.name if isinstance(saved, Placeholder) else ""
    if name == "torch._utils._rebuild_tensor_v2":
        return saved.arguments
    if name.startswith("torch._utils._rebuild_parameter"):
        return _tensor_arguments(saved.arguments[0])
    if name == "torch._tensor._rebuild_from_type_v2":  # a tensor with attributes, or a subclass
        rebuild, tensor_class, arguments, _ = saved.arguments
        return _tensor_arguments(rebuild(*arguments)) if tensor_class.name == "torch.Tensor" else ()
    return ()


def _read_zip(opened: io.BufferedReader, extent: range) -> tuple[Any, dict[str, tuple[str, range]]]:
    with zipfile.ZipFile(_Prefix(opened, extent.stop)) as archive:
        members = {member.filename.partition("/")[2]: member for member in archive.infolist()}
        if any(member.compress_type != zipfile.ZIP_STORED for member in members.values()):
            raise ValueError("it was compressed again")
        if "byteorder" in members and archive.read(members["byteorder"]) != b"little":
            raise ValueError("it is not little-endian")
        unpickler = _TorchUnpickler(io.BytesIO(archive.read(members["data.pkl"])))
    content, storages = unpickler.load(), {}
    for key, storage_class in unpickler.storage_classes.items():
        member = members[f"data/{key}"]
        opened.seek(member.header_offset)
        signature, *lengths = _ZIP_HEADER.unpack(opened.read(_ZIP_HEADER.size))
        if signature != b"PK\x03\x04":
            raise ValueError(f"{member.filename} has no header")
        start = opened.tell() + sum(lengths)
        storages[key] = storage_class, range(start, start + member.file_size)
    return content, storages


def _read_old_format(opened: io.BufferedReader, extent: range) -> tuple[Any, dict[str, tuple[str, range]]]:
    """Reads three pickles of preamble, the content, the storages' keys, and then each storage after its length."""
    opened.seek(extent.start)
    magic, _, machine = (_InertUnpickler(opened).load() for _ in range(3))
    if magic != _OLD_FORMAT_MAGIC or not machine["little_endian"]:
        raise ValueError("torch.save did not write it")
    unpickler = _TorchUnpickler(opened)
    content, storages = unpickler.load(), {}
    for key in _InertUnpickler(opened).load():
        name, (count,) = unpickler.storage_classes[key], struct.unpack("<Q", opened.read(8))
        kind = name.removeprefix("torch.").removesuffix("Storage")
        start, size = opened.tell(), count * (_DTYPES[name].itemsize if name in _DTYPES else _OTHER_SIZES[kind])
        storages[key] = name, range(start, opened.seek(start + size))
    return content, storages


class _Prefix(io.RawIOBase):
    """A file that seems to end early. zipfile finds an archive from the end, and passes over what lies before it."""

    def __init__(self, opened: io.BufferedReader, size: int) -> None:
        self._opened, self._size = opened, size

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return self._opened.seek(self._size + offset) if whence == io.SEEK_END else self._opened.seek(offset, whence)

    def readinto(self, buffer: Any) -> int:
        return self._opened.readinto(memoryview(buffer)[: max(0, self._size - self._opened.tell())])
