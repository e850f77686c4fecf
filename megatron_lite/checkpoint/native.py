"""The native format: files of fp32 boxes, a table of those, and a JSON index. docs/checkpoints.md describes it."""

import hashlib
import json
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from megatron_lite.checkpoint.carried import carried_notices
from megatron_lite.checkpoint.files import DamagedCheckpoint, measure_extent, tensor_chunks, write_extent, write_file
from megatron_lite.checkpoint.piece_table import TABLE, Manifest, PieceTable, TabledTensor, shard_name
from megatron_lite.checkpoint.stored_model import Extent, Files, ModelRecord, StoredModel, file_in
from megatron_lite.checkpoint.stored_tensors import Piece, StoredTensor, StoredTensors
from megatron_lite.distributed.rank_info import is_first_rank
from megatron_lite.sharding.boxes import Box
from megatron_lite.sharding.parameters import WEIGHT
from megatron_lite.utils.errors import UserError, require
from megatron_lite.utils.files import read_json, sync_folder

FORMAT, VERSION = "megatron_lite", 2
INDEX = "index.json"


def holds_native(folder: Path) -> bool:
    """Returns whether the folder is a checkpoint of any version, even one that has lost its index."""
    return (folder / INDEX).exists() or (folder / TABLE).exists() or any(folder.glob("rank-*.safetensors"))


def write_shard(folder: Path, manifest: Manifest, values: Iterable[Tensor]) -> Extent:
    """Writes one writer's extent. `values` are the elements of its pieces, in order."""
    return write_extent(folder / shard_name(manifest.file), manifest.offset, tensor_chunks(torch.float32, values))


def write_index(
    folder: Path,
    table: PieceTable,
    shards: Iterable[tuple[int, Extent]],
    record: ModelRecord,
    tokenizer_files: Mapping[str, bytes],
    state: Mapping[str, Any] | None,
    state_files: Mapping[str, bytes] | None = None,
) -> None:
    """Completes a checkpoint. `shards` has the file's number and the extent of each writer.

    `state_files` hold what is too large for `state`. Unlike the tokenizer's, they go into no export.
    """
    whole_files = {**tokenizer_files, **(state_files or {}), TABLE: table.content}
    files = {name: [write_file(folder / name, [content])] for name, content in whole_files.items()}
    for number, extent in sorted(shards):
        files.setdefault(shard_name(number), []).append(extent)
    try:
        for name, extents in files.items():
            _check_size(folder / name, extents)
    except DamagedCheckpoint as error:
        raise UserError(f"Nothing is saved, as {error} Earlier checkpoints are untouched.") from None
    index = {
        "format": FORMAT,
        "version": VERSION,
        "model": record.to_stored(),
        "state": state,
        "companions": sorted(tokenizer_files),
        "files": files,
        "tensors": table.entries,
    }
    write_file(folder / INDEX, [json.dumps(index | {"sha256": _digest(index)}).encode()])
    sync_folder(folder)


def read_index(folder: Path) -> dict[str, Any]:
    path = folder / INDEX
    try:
        index = read_json(path)
    except UserError as error:
        raise DamagedCheckpoint(str(error)) from None
    if index.pop("sha256", None) != _digest(index):
        raise DamagedCheckpoint(f"{path} does not match its checksum: it is damaged, or was edited.")
    require(
        index.get("format") == FORMAT and index.get("version") in range(1, VERSION + 1),
        f"{path} has version {index.get('version')} of the format {index.get('format')}, and this release reads "
        f"versions 1 to {VERSION} of {FORMAT}. Upgrade megatron_lite.",
    )
    return index


def open_native(folder: Path) -> StoredModel:
    """Opens a checkpoint, and checks its index and its files' sizes. `find_damage` checks their content."""
    index = read_index(folder)
    extents_of, tensor_of = (_extents, _tensor) if index["version"] > 1 else (_version_1_extents, _version_1_tensor)
    try:
        files = {
            file_in(folder, name, folder / INDEX).relative_to(folder).as_posix(): extents_of(entry)
            for name, entry in index["files"].items()
        }
        # The other ranks check only what they read here, as all of them together would swamp the file system.
        for name in files if is_first_rank() else index["companions"]:
            _check_size(_listed(folder, name, files), files[name])
        tensors = {}
        for state_name, entries in index["tensors"].items():
            by_name = {name: tensor_of(folder, name, entry, files) for name, entry in entries.items()}
            tensors[state_name] = StoredTensors(folder, by_name)
        require(WEIGHT in tensors, f"{folder / INDEX} lists no weights.")
        tokenizer_files = {name: _listed(folder, name, files).read_bytes() for name in index["companions"]}
        record = ModelRecord.from_stored(index["model"])
        notices = carried_notices(record)
        return StoredModel(folder, record, tensors, tokenizer_files, index["state"], files, notices=notices)
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise DamagedCheckpoint(f"{folder / INDEX} is malformed: {error!r}.") from None


def find_damage(stored: StoredModel, rank: int = 0, ranks: int = 1) -> list[str]:
    """Checks this rank's part of the extents against their checksums, and returns a message for each fault."""
    faults = []
    extents = [(name, extent) for name in sorted(stored.files) for extent in stored.files[name]]
    for name, extent in extents[rank::ranks]:
        path = stored.folder / name
        try:
            if measure_extent(path, extent.offset, extent.size) != extent:
                faults.append(f"{path} does not match its checksum: its content has changed since it was saved.")
        except OSError as error:
            faults.append(f"Cannot read {path}: {error.strerror}.")
    return list(dict.fromkeys(faults))


def _check_size(path: Path, extents: Sequence[Extent]) -> None:
    try:
        with path.open("rb") as file:  # on NFS, only opening gives the size that other machines have written
            size, expected = os.fstat(file.fileno()).st_size, max(extent.offset + extent.size for extent in extents)
    except FileNotFoundError:
        raise DamagedCheckpoint(f"{path} is missing.") from None
    except OSError as error:
        raise DamagedCheckpoint(f"{path} cannot be read: {error.strerror}.") from None
    if size != expected:
        fault = "truncated" if size < expected else "damaged"
        raise DamagedCheckpoint(f"{path} is {fault}: it has {size:,} bytes, and was saved with {expected:,}.")


def _listed(folder: Path, name: str, files: Files) -> Path:
    require(name in files, f"{folder / INDEX} names the file {name!r}, which is not among its own files.")
    return folder / name


def _extents(entry: Iterable[Sequence[int]]) -> list[Extent]:
    return [Extent(*numbers) for numbers in entry]


def _tensor(folder: Path, name: str, entry: Mapping[str, Any], files: Files) -> StoredTensor:
    return TabledTensor(tuple(entry["shape"]), (), name, folder, Extent(*entry["rows"]), files)


def _version_1_extents(entry: Mapping[str, int]) -> list[Extent]:
    return [Extent(0, entry["size"], entry["crc32"])]


def _version_1_tensor(folder: Path, name: str, entry: Mapping[str, Any], files: Files) -> StoredTensor:
    """Version 1 lists the pieces in the index, and keeps them in safetensors files."""
    whole = Box.whole(entry["shape"])
    pieces = tuple(
        Piece(Box(tuple(piece["starts"]), tuple(piece["shape"])), _listed(folder, piece["file"], files), piece["key"])
        for piece in entry["pieces"]
    )
    if not whole.is_tiled_by([piece.box for piece in pieces]):
        raise DamagedCheckpoint(f"In {folder / INDEX}, the pieces of {name} do not cover it exactly once.")
    return StoredTensor(whole.shape, pieces)


def _digest(index: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(index, sort_keys=True).encode()).hexdigest()
