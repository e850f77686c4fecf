"""The native format: safetensors files of boxes, and a JSON index. docs/checkpoints.md describes it."""

import hashlib
import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from megatron_lite.checkpoint.files import measure_file, safetensors_chunks, write_file
from megatron_lite.checkpoint.stored_model import FileRecord, ModelRecord, StoredModel, file_in
from megatron_lite.checkpoint.stored_tensors import Piece, StoredTensor, StoredTensors
from megatron_lite.sharding.boxes import Box
from megatron_lite.sharding.parameters import WEIGHT, Slice
from megatron_lite.utils.errors import UserError, require
from megatron_lite.utils.files import read_json, sync_folder

FORMAT, VERSION = "megatron_lite", 1
INDEX = "index.json"

Manifest = dict[str, Any]  # the "files" and "tensors" of the index, for one file


class DamagedCheckpoint(UserError):
    pass


def write_shard(path: Path, parts: Sequence[tuple[str, Slice]], values: Iterable[Tensor]) -> Manifest:
    """Writes one file. `parts` are state names and slices, and `values` their elements in that order."""
    tensors: dict[str, dict[str, Any]] = {}
    shapes = {}
    for state_name, part in parts:
        key = f"{state_name}/{part.tensor.name}@{','.join(map(str, part.box.starts))}"
        shapes[key] = part.box.shape
        entries = tensors.setdefault(state_name, {})
        entry = entries.setdefault(part.tensor.name, {"shape": part.tensor.shape, "pieces": []})
        entry["pieces"].append({"file": path.name, "key": key, "starts": part.box.starts, "shape": part.box.shape})
    written = write_file(path, safetensors_chunks(shapes, torch.float32, values))
    return {"files": {path.name: written.to_stored()}, "tensors": tensors}


def write_index(
    folder: Path,
    manifests: Iterable[Manifest],
    record: ModelRecord,
    tokenizer_files: Mapping[str, bytes],
    state: Mapping[str, Any] | None,
) -> None:
    files = {name: write_file(folder / name, [content]).to_stored() for name, content in tokenizer_files.items()}
    tensors: dict[str, dict[str, Any]] = {}
    for manifest in manifests:
        files |= manifest["files"]
        for state_name, entries in manifest["tensors"].items():
            for name, entry in entries.items():
                merged = tensors.setdefault(state_name, {}).setdefault(name, entry | {"pieces": []})
                merged["pieces"] += entry["pieces"]
    for entries in tensors.values():
        for name, entry in entries.items():
            require(
                Box.whole(entry["shape"]).is_tiled_by([_box_of(piece) for piece in entry["pieces"]]),
                f"Nothing is saved, as the ranks do not hold {name} just once.",
            )
    index = {
        "format": FORMAT,
        "version": VERSION,
        "model": record.to_stored(),
        "state": state,
        "companions": sorted(tokenizer_files),
        "files": files,
        "tensors": tensors,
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
        index.get("format") == FORMAT and index.get("version") == VERSION,
        f"{path} has version {index.get('version')} of the format {index.get('format')}, and this release reads "
        f"version {VERSION} of {FORMAT}. Upgrade megatron_lite.",
    )
    return index


def open_native(folder: Path) -> StoredModel:
    """Opens a checkpoint, and checks its index and its files' sizes. `find_damage` checks their content."""
    index = read_index(folder)
    try:
        files = {
            file_in(folder, name, folder / INDEX).relative_to(folder).as_posix(): FileRecord.from_stored(stored_file)
            for name, stored_file in index["files"].items()
        }
        for name, expected in files.items():
            _check_size(folder / name, expected)
        tensors = {}
        for state_name, entries in index["tensors"].items():
            by_name = {name: _stored_tensor(folder, name, entry, files) for name, entry in entries.items()}
            tensors[state_name] = StoredTensors(folder, by_name)
        require(WEIGHT in tensors, f"{folder / INDEX} lists no weights.")
        tokenizer_files = {name: _listed(folder, name, files).read_bytes() for name in index["companions"]}
        return StoredModel(
            folder, ModelRecord.from_stored(index["model"]), tensors, tokenizer_files, index["state"], files
        )
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise DamagedCheckpoint(f"{folder / INDEX} is malformed: {error!r}.") from None


def find_damage(stored: StoredModel, rank: int = 0, ranks: int = 1) -> list[str]:
    """Checks this rank's part of the files against their checksums, and returns a message for each fault."""
    faults = []
    for name in sorted(stored.files)[rank::ranks]:
        path = stored.folder / name
        try:
            if measure_file(path) != stored.files[name]:
                faults.append(f"{path} does not match its checksum: its content has changed since it was saved.")
        except OSError as error:
            faults.append(f"Cannot read {path}: {error.strerror}.")
    return faults


def _check_size(path: Path, expected: FileRecord) -> None:
    if not path.is_file():
        raise DamagedCheckpoint(f"{path} is missing.")
    if (size := path.stat().st_size) != expected.size:
        fault = "truncated" if size < expected.size else "damaged"
        raise DamagedCheckpoint(f"{path} is {fault}: it has {size:,} bytes, and was saved with {expected.size:,}.")


def _listed(folder: Path, name: str, files: Mapping[str, FileRecord]) -> Path:
    require(name in files, f"{folder / INDEX} names the file {name!r}, which is not among its own files.")
    return folder / name


def _stored_tensor(folder: Path, name: str, entry: Mapping[str, Any], files: Mapping[str, FileRecord]) -> StoredTensor:
    whole = Box.whole(entry["shape"])
    pieces = tuple(
        Piece(_box_of(piece), _listed(folder, piece["file"], files), piece["key"]) for piece in entry["pieces"]
    )
    if not whole.is_tiled_by([piece.box for piece in pieces]):
        raise DamagedCheckpoint(f"In {folder / INDEX}, the pieces of {name} do not cover it exactly once.")
    return StoredTensor(whole.shape, pieces)


def _box_of(piece: Mapping[str, Any]) -> Box:
    return Box(tuple(piece["starts"]), tuple(piece["shape"]))


def _digest(index: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(index, sort_keys=True).encode()).hexdigest()
