"""Rewrites a stored model in either format, in one process and a few rows at a time."""

import json
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from megatron_lite.checkpoint.files import safetensors_chunks, sync_folder, write_file
from megatron_lite.checkpoint.native import write_index, write_share
from megatron_lite.checkpoint.stored_model import StoredModel
from megatron_lite.checkpoint.stored_tensors import StoredTensors
from megatron_lite.distributed.device import DTYPES
from megatron_lite.errors import UserError, require
from megatron_lite.models.families import family_named
from megatron_lite.models.lora import DOWN
from megatron_lite.tensor_parallel.sharding import WEIGHT, LogicalTensor

_ELEMENTS_AT_A_TIME = 1 << 22


def export_huggingface(stored: StoredModel, destination: Path, precision: str, shard_bytes: int) -> None:
    record, dtype = stored.record, DTYPES[precision]
    dtype_name = str(dtype).removeprefix("torch.")
    family = family_named(record.family)
    config = family.export_config(family.config.from_stored(record.config), record.huggingface.get("model_type"))
    config = dict(record.huggingface) | config | {"dtype": dtype_name, "torch_dtype": dtype_name}
    if config.get("pad_token_id") is None and "decoder_start_token_id" in config:  # transformers needs one for a T5
        config["pad_token_id"] = config["decoder_start_token_id"]
    tensors, copies = _model_tensors(stored), {}
    if record.config["tie_embeddings"] and not config["tie_word_embeddings"]:  # config.json cannot always say so
        copies[family.output_layer] = family.embedding
        tensors.append(LogicalTensor(family.output_layer, stored.weights.tensors[family.embedding].shape))
    shards = _split(tensors, shard_bytes // dtype.itemsize)
    names = [f"model-{number + 1:05d}-of-{len(shards):05d}.safetensors" for number in range(len(shards))]
    with _appearing_whole(destination) as folder:
        for name, shard in zip(names if len(shards) > 1 else ["model.safetensors"], shards, strict=True):
            shapes = {tensor.name: tensor.shape for tensor in shard}
            read = [replace(tensor, name=copies.get(tensor.name, tensor.name)) for tensor in shard]
            write_file(folder / name, safetensors_chunks(shapes, dtype, _rows(stored.weights, read, dtype)))
        files = dict(stored.companions) | {"config.json": _pretty(config)}
        if len(shards) > 1:
            size = sum(tensor.whole().box.numel for tensor in tensors) * dtype.itemsize
            places = {tensor.name: name for name, shard in zip(names, shards, strict=True) for tensor in shard}
            files["model.safetensors.index.json"] = _pretty({"metadata": {"total_size": size}, "weight_map": places})
        for name, content in files.items():
            write_file(folder / name, [content])


def export_native(stored: StoredModel, destination: Path, precision: str, shard_bytes: int) -> None:
    """The weights alone. They are stored as fp32 masters; `precision` is what a later export defaults to."""
    with _appearing_whole(destination) as folder:
        manifests = [
            write_share(
                folder / f"rank-{number:05d}.safetensors",
                [(WEIGHT, tensor.whole()) for tensor in shard],
                _rows(stored.weights, shard, torch.float32),
            )
            for number, shard in enumerate(_split(_model_tensors(stored), shard_bytes // 4))
        ]
        record = replace(stored.record, dtype=precision, adapter=None)
        write_index(folder, manifests, record, stored.companions, state=None)


def export_peft(stored: StoredModel, destination: Path, precision: str, shard_bytes: int) -> None:
    """The adapters alone. They are small, so they stay in one file."""
    config, record, dtype = stored.record.lora, stored.record, DTYPES[precision]
    if not (config and record.adapter):
        raise UserError(f"--to peft writes LoRA adapters, and {stored.folder} holds a whole model. Use --to hf.")
    assert stored.base
    base = os.path.abspath(stored.base.folder) if os.path.isabs(record.adapter["base"]) else record.adapter["base"]
    adapters = stored.tensors[WEIGHT]
    tensors = [LogicalTensor(name, tensor.shape) for name, tensor in adapters.tensors.items()]
    targets = {name.partition(DOWN)[0].rpartition(".")[2] for name in adapters.tensors if DOWN in name}
    settings = {
        "peft_type": "LORA",
        "task_type": "SEQ_2_SEQ_LM" if record.family == "t5" else "CAUSAL_LM",
        "base_model_name_or_path": base,
        "r": config.lora_rank,
        "lora_alpha": config.lora_alpha,
        "lora_dropout": config.lora_dropout,
        "target_modules": sorted(config.lora_targets or targets),
    }
    with _appearing_whole(destination) as folder:
        shapes = {f"base_model.model.{tensor.name}": tensor.shape for tensor in tensors}
        write_file(
            folder / "adapter_model.safetensors", safetensors_chunks(shapes, dtype, _rows(adapters, tensors, dtype))
        )
        for name, content in {**stored.companions, "adapter_config.json": _pretty(settings)}.items():
            write_file(folder / name, [content])


def _model_tensors(stored: StoredModel) -> list[LogicalTensor]:
    tensors = family_named(stored.record.family).from_stored(stored.record.config).logical_tensors()
    stored.weights.require_match(tensors)
    return list(tensors.values())


def _split(tensors: Sequence[LogicalTensor], most_elements: int) -> list[list[LogicalTensor]]:
    shards: list[list[LogicalTensor]] = []
    room = -1
    for tensor in tensors:
        if tensor.whole().box.numel > room:
            shards.append([])
            room = most_elements
        shards[-1].append(tensor)
        room -= tensor.whole().box.numel
    return shards


def _rows(source: StoredTensors, tensors: Sequence[LogicalTensor], dtype: torch.dtype) -> Iterator[Tensor]:
    for tensor in tensors:
        height = tensor.shape[0]
        step = max(1, _ELEMENTS_AT_A_TIME * height // tensor.whole().box.numel)
        for start in range(0, height, step):
            part = tensor.slice(0, range(start, min(start + step, height)))
            rows = torch.empty(part.box.shape, dtype=dtype)
            source.read_into(rows, part)
            require(
                all(extreme.isfinite() for extreme in rows.aminmax()),
                f"{tensor.name} in {source.folder} has values that are not finite in {dtype}. See --dtype.",
            )
            yield rows


@contextmanager
def _appearing_whole(destination: Path) -> Iterator[Path]:
    destination = destination.resolve()
    is_free = not destination.exists() or (destination.is_dir() and not os.listdir(destination))
    require(is_free, f"--save {destination} already exists and is not an empty folder. Nothing is overwritten.")
    try:
        destination.parent.mkdir(parents=True, exist_ok=True)
        home = destination if destination.exists() else destination.parent  # it may be a mount point
        with tempfile.TemporaryDirectory(prefix=".unfinished-", dir=home) as scratch:
            (folder := Path(scratch, "model")).mkdir()
            yield folder
            if home == destination:
                for file in sorted(folder.iterdir(), key=lambda file: file.name in ("config.json", "index.json")):
                    shutil.move(file, destination)
            else:
                folder.rename(destination)
        sync_folder(destination)
        sync_folder(destination.parent)
    except OSError as error:
        raise UserError(f"Cannot write to --save {destination}: {error.strerror}.") from None


def _pretty(content: Mapping[str, object]) -> bytes:
    return json.dumps(content, indent=2, sort_keys=True).encode() + b"\n"
