"""Reading text from a file or a pipe: counting bytes, decompressing and decoding."""

import bz2
import gzip
import importlib
import io
import json
import lzma
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TextIO

from megatron_lite.data.readers.files import STANDARD_INPUT, InputFile
from megatron_lite.data.readers.record import MAX_RECORD_CHARACTERS
from megatron_lite.utils.errors import UserError, require

_BUFFER_BYTES = 1 << 18


def _zstd() -> Any:
    """Imports the zstd module on first use, so that a job that reads no text runs without the backport."""
    return importlib.import_module("compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd")


def _open_zstd(file: Any) -> Any:
    long_window = {_zstd().DecompressionParameter.window_log_max: 31}  # large dumps are made with zstd --long
    return _zstd().open(file, options=long_window)


# By content and not by name, so that pipes work too.
_DECOMPRESSORS: dict[bytes, Callable[[Any], Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": _open_zstd,
    rb"BZh[1-9](1AY&SY|\x17rE8P)": bz2.open,
    rb"\xfd7zXZ\x00": lzma.open,
}


@contextmanager
def open_text(file: InputFile, encoding: str | None, on_bytes_read: Callable[[int], object]) -> Iterator[TextIO]:
    """Opens a file or a pipe as text, decompressed, in which every style of line end reads as \\n."""
    is_piped = file.path == STANDARD_INPUT
    try:
        with ExitStack() as stack:
            raw = stack.enter_context(open(0 if is_piped else file.path, "rb", closefd=not is_piped))
            stream: io.BufferedReader[Any] = io.BufferedReader(_Counting(raw, on_bytes_read), _BUFFER_BYTES)
            for magic, decompress in _DECOMPRESSORS.items():
                if re.match(magic, stream.peek()):
                    stream = io.BufferedReader(stack.enter_context(decompress(stream)), _BUFFER_BYTES)
                    break
            head = stream.peek()[:5]
            require(head != b"PAR1\x15", f"{file} is Parquet. Name it, uncompressed, with --input-format parquet.")
            # Bytes that do not decode get through, so that their record can be named.
            yield io.TextIOWrapper(stream, encoding or json.detect_encoding(head), errors="surrogateescape")
    except UnicodeError as error:
        raise UserError(f"{file} is not valid text: {error}. Save it as UTF-8, or see --input-encoding.") from None
    except (OSError, EOFError, zlib.error, lzma.LZMAError, _zstd().ZstdError) as error:
        if reason := getattr(error, "strerror", None):
            raise UserError(f"Cannot read {file}: {reason}.") from None
        raise UserError(f"Cannot decompress {file}, which is cut short or damaged: {error}. Copy it again.") from None


def bounded_lines(text: TextIO, start: str = "") -> Iterator[str]:
    """Yields the lines, of which the first has been read as far as `start`.

    A line that is longer than the limit is cut to one character beyond it.
    """
    size = MAX_RECORD_CHARACTERS + 1
    line = start if start.endswith("\n") else start + text.readline(max(size - len(start), 0))
    while line:
        yield line.removeprefix("\ufeff")  # joining files leaves their byte-order marks inside
        while len(line) >= size and not line.endswith("\n"):
            line = text.readline(size)
        line = text.readline(size)


class _Counting(io.RawIOBase):
    """A stream that reports the bytes read from it, which shows progress without seeking."""

    def __init__(self, file: Any, on_bytes_read: Callable[[int], object]) -> None:
        self._file, self._on_bytes_read = file, on_bytes_read

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        count = self._file.readinto(buffer)
        self._on_bytes_read(count)
        return count
