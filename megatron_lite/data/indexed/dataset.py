"""Reading Megatron's .bin and .idx token files through memory maps. docs/data.md describes the format."""

import glob
import hashlib
import os
import struct
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np

from megatron_lite.data import _native
from megatron_lite.data.indexed.index_cache import CacheEntry, IndexCache, Write
from megatron_lite.data.indexed.mapping import map_file
from megatron_lite.utils.errors import UserError, require

_MAGIC = b"MMIDIDX\0\0"
HEADER = struct.Struct("<9sQBQQ")
# Codes 6 and 7 are floating-point types, which hold no token ids.
_TOKEN_TYPES = {1: np.uint8, 2: np.int8, 3: np.int16, 4: np.int32, 5: np.int64, 8: np.uint16}
_REMAKE = "Copy both files again, or run the preprocessing again."
# The checks at start-up read this much of a file, however large it is.
SCAN_WINDOWS = 64
_SCAN_WINDOW_ITEMS = 1 << 17
_CHUNK_TOKENS = 1 << 20
_DIGEST_BYTES = 32


class IndexedDataset:
    """A checked pair of token files. A "document" is what the format calls a sequence, as in Megatron's GPT."""

    def __init__(self, prefix: str | Path, cache: IndexCache | None = None) -> None:
        """With a `cache`, a large .idx is read in full only by the first process that opens it."""
        self.prefix = str(prefix)
        self.bin_path, self.idx_path = Path(f"{prefix}.bin"), Path(f"{prefix}.idx")
        self.cache = cache
        index, idx_status = _map_file(self.idx_path)
        token_type, self.lengths, self.byte_offsets, self._boundaries = _parse_index(self.idx_path, index)
        self._token_bytes = token_type.itemsize
        self.lengths_digest = self._check_once(idx_status)
        content, bin_status = _map_file(self.bin_path)
        expected = self.tokens_before(len(self)) * token_type.itemsize
        require(
            len(content) == expected,
            f"{self.bin_path} has {len(content):,} bytes, but {self.idx_path.name} describes {expected:,}: "
            f"it is {'truncated or ' if len(content) < expected else ''}from another run. {_REMAKE}",
        )
        self.tokens = np.frombuffer(content, token_type)
        self._mapped = {self.bin_path: bin_status, self.idx_path: idx_status}

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, document: int) -> np.ndarray:
        start = int(self.byte_offsets[document]) // self._token_bytes
        return self.tokens[start : start + int(self.lengths[document])]

    def boundaries(self) -> np.ndarray:
        """Returns how sequences group into the format's own documents.

        Training ignores that, so only this method checks it.
        """
        require(
            np.all(self._boundaries[:-1] <= self._boundaries[1:]),
            f"{self.idx_path} is corrupt: its document boundaries are out of order. {_REMAKE}",
        )
        is_closed = self._boundaries[-1] == len(self)  # older writers could leave the last document open
        return self._boundaries if is_closed else np.append(self._boundaries, len(self))

    def require_not_truncated(self) -> None:
        """Fails if a file has shrunk, as reading a mapped file past its new end would kill the process with SIGBUS."""
        for path, before in self._mapped.items():
            with suppress(OSError):  # the map outlives a file that is deleted or replaced
                now = path.stat()
                require(
                    now.st_ino != before.st_ino or now.st_size >= before.st_size,
                    f"{path} was truncated from {before.st_size:,} to {now.st_size:,} bytes while it was being read. "
                    "Restore it, and launch again.",
                )

    def token_chunks(self) -> Iterator[np.ndarray]:
        return (self.tokens[start : start + _CHUNK_TOKENS] for start in range(0, len(self.tokens), _CHUNK_TOKENS))

    def tokens_before(self, document: int) -> int:
        """Counts the tokens of all earlier documents. `document` may be one past the last."""
        if document == 0:
            return 0
        return int(self.byte_offsets[document - 1]) // self._token_bytes + int(self.lengths[document - 1])

    def count_tokens(self, documents: range) -> int:
        return self.tokens_before(documents.stop) - self.tokens_before(documents.start)

    def require_same_lengths(self) -> None:
        """Fails if the lengths are no longer those that `lengths_digest` stands for. It reads them all."""
        require(
            hashlib.sha256(self.lengths.data).digest() == self.lengths_digest,
            f"{self.idx_path} was overwritten while it was being read. Restore it, and launch again.",
        )

    def check_ids(self, ids: np.ndarray, vocab_size: int) -> None:
        """Refuses ids, read from this file, that the model has no embedding for."""
        for extreme in (int(ids.max(initial=0)), int(ids.min(initial=0))):
            if not 0 <= extreme < vocab_size:
                raise UserError(
                    f"{self.bin_path} holds the token id {extreme}, but the model's vocabulary size is {vocab_size} "
                    f"(ids 0 to {vocab_size - 1}). Preprocess the text with the model's tokenizer, or choose a model "
                    "or --vocab-size that fits the data."
                )

    def scan_ids(self, vocab_size: int, windows: int = SCAN_WINDOWS) -> None:
        """Checks the ids in a few windows of the file against the vocabulary size."""
        extremes = [(window.min(initial=0), window.max(initial=0)) for window in _scan_windows(self.tokens, windows)]
        self.check_ids(np.array(extremes), vocab_size)

    def fingerprint(self, windows: int = SCAN_WINDOWS) -> str:
        digest = hashlib.sha256(b"%d %d" % (len(self), len(self.tokens)))
        for window in (*_scan_windows(self.lengths, windows), *_scan_windows(self.tokens, windows)):
            digest.update(window.data)
        return digest.hexdigest()

    def _check_once(self, status: os.stat_result) -> bytes:
        """Checks that each document follows on from the one before, and returns a digest of their lengths."""
        # No program can set the time of the last change, so a file that is rewritten never keeps its key.
        stamp = (os.path.realpath(self.idx_path), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        entry = CacheEntry(self.cache, "checked", stamp, 2 * _DIGEST_BYTES, self._check, cost=self.lengths.nbytes)
        return entry.read(_verified_digest)

    def _check(self, write: Write, scratch: Path | None) -> None:
        bad = _native.first_misplaced_document(self.lengths, self.byte_offsets, self._token_bytes)
        if bad >= 0:
            raise UserError(
                f"{self.idx_path} is corrupt: document {bad:,}, of {self.lengths[bad]:,} tokens at byte "
                f"{self.byte_offsets[bad]:,}, does not follow on from those before it. {_REMAKE}"
            )
        digest = hashlib.sha256(self.lengths.data).digest()
        write(digest + hashlib.sha256(digest).digest())


def _verified_digest(content: np.ndarray) -> bytes:
    digest, checksum = content[:_DIGEST_BYTES].tobytes(), content[_DIGEST_BYTES:].tobytes()
    if hashlib.sha256(digest).digest() != checksum:
        raise _native.DamagedIndex("a checksum is wrong")
    return digest


def find_prefix(given: str, flag: str = "--data-path") -> str:
    """Returns the prefix that the user means, who may have added an extension or left out `_text_document`."""
    path = os.path.expanduser(given)
    stem = path[:-4] if path.endswith((".bin", ".idx")) else path
    for prefix in (path, stem, f"{stem}_text_document"):
        if os.path.exists(f"{prefix}.idx") or os.path.exists(f"{prefix}.bin"):
            return prefix
    if os.path.isfile(path):
        raise UserError(f"{flag} {given} is not a token file. Run tools/preprocess_data.py on text first.")
    folder = path if os.path.isdir(path) else os.path.dirname(path)
    nearby = [name.removesuffix(".idx") for name in sorted(glob.glob(os.path.join(glob.escape(folder), "*.idx")))]
    hint = f"That folder has {', '.join(nearby[:5])}." if nearby else "tools/preprocess_data.py makes them from text."
    raise UserError(f"{flag} {given}: the files {stem}.bin and {stem}.idx do not exist. {hint}")


def _parse_index(path: Path, content: memoryview) -> tuple[np.dtype, np.ndarray, np.ndarray, np.ndarray]:
    """Returns the token type, each document's length and offset, and the boundaries."""
    token_type, count, boundary_count = _parse_header(path, content)
    boundaries_at = HEADER.size + 12 * count
    expected = boundaries_at + 8 * boundary_count
    require(
        len(content) in (expected, expected + count),  # multimodal data ends in one more byte a document
        f"{path} is truncated or corrupt: it has {len(content):,} bytes, but its header describes {expected:,}. "
        + _REMAKE,
    )
    lengths = np.frombuffer(content, np.int32, count, HEADER.size)
    byte_offsets = np.frombuffer(content, np.int64, count, HEADER.size + 4 * count)
    boundaries = np.frombuffer(content, np.int64, boundary_count, boundaries_at)
    require(
        boundary_count and boundaries[0] == 0 and 0 <= boundaries[-1] <= count,
        f"{path} is corrupt: its document boundaries do not run from 0 to {count:,}. {_REMAKE}",
    )
    return token_type, lengths, byte_offsets, boundaries


def _parse_header(path: Path, content: memoryview) -> tuple[np.dtype, int, int]:
    start = bytes(content[: len(_MAGIC)])
    require(
        _MAGIC.startswith(start),
        f"{path} is corrupt or not an index in Megatron's mmap format: it starts with {start!r}, "
        f"not {_MAGIC!r}. {_REMAKE}",
    )
    require(
        len(content) >= HEADER.size,
        f"{path} is truncated: it has {len(content)} bytes, and the header alone takes {HEADER.size}. {_REMAKE}",
    )
    _, version, type_code, count, boundary_count = HEADER.unpack_from(content)
    require(version == 1, f"{path} has format version {version}, but only version 1 is known. {_REMAKE}")
    require(type_code in _TOKEN_TYPES, f"{path} has the type code {type_code}, which is no integer type. {_REMAKE}")
    return np.dtype(_TOKEN_TYPES[type_code]), count, boundary_count


def _map_file(path: Path) -> tuple[memoryview, os.stat_result]:
    try:
        return map_file(path)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. A corpus needs both the .bin and the .idx.") from None


def _scan_windows(array: np.ndarray, windows: int) -> Iterator[np.ndarray]:
    """Yields all of a small array, or evenly spread parts of a large one that include both ends."""
    if len(array) <= windows * _SCAN_WINDOW_ITEMS:
        yield array
        return
    for window in range(windows):
        start = window * (len(array) - _SCAN_WINDOW_ITEMS) // (windows - 1)
        yield array[start : start + _SCAN_WINDOW_ITEMS]
