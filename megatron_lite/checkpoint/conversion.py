"""Rewrites a stored model in either format, in one process and a few rows at a time."""

import os
import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from megatron_lite.checkpoint.adapters import changed_options
from megatron_lite.checkpoint.carried import ADVICE, carried_notices, carried_settings, checked_tensors
from megatron_lite.checkpoint.files import safetensors_chunks, write_file
from megatron_lite.checkpoint.generation_config import eos_ids
from megatron_lite.checkpoint.huggingface_reader import download, open_huggingface
from megatron_lite.checkpoint.huggingface_tensors import FileTensors, shapes_of
from megatron_lite.checkpoint.native import write_index, write_shard
from megatron_lite.checkpoint.peft_config import ADAPTER_CONFIG, ADAPTER_WEIGHTS, BASE_CONFIG, TENSOR_PREFIX, to_peft
from megatron_lite.checkpoint.peft_tensors import JoinedAdapters
from megatron_lite.checkpoint.piece_table import Manifest, PieceTable
from megatron_lite.checkpoint.plain_norms import with_plain_norms
from megatron_lite.checkpoint.stored_model import ModelRecord, StoredModel
from megatron_lite.checkpoint.stored_tensors import ELEMENTS_AT_A_TIME, StoredTensors, runs_of_rows
from megatron_lite.checkpoint.tokenizer_export import write_tokenizer_files
from megatron_lite.checkpoint.tokenizer_files import json_bytes, stop_ids
from megatron_lite.distributed.device import DTYPES
from megatron_lite.models.huggingface_wrappers import text_model_prefix
from megatron_lite.models.registry import family_named, huggingface_form, needs_plain_norms
from megatron_lite.models.tensor_map import FileTensor, matches, substituted
from megatron_lite.sharding.parameters import WEIGHT, LogicalTensor, Slice
from megatron_lite.utils.errors import UserError, require
from megatron_lite.utils.files import draft_folder, read_json, sync_folder


@dataclass(frozen=True)
class _Output:
    """A tensor to write, where its values come from, and the type that they get."""

    name: str
    source: StoredTensors
    dtype: torch.dtype

    @property
    def tensor(self) -> LogicalTensor:
        return LogicalTensor(self.name, self.source.tensors[self.name].shape)

    @property
    def byte_count(self) -> int:
        return self.tensor.whole().box.numel * self.dtype.itemsize


def export_huggingface(stored: StoredModel, destination: Path, precision: str, shard_bytes: int) -> list[str]:
    """Writes a folder that transformers opens. Like the other exports, it returns notices."""
    record = stored.record
    family = family_named(record.family)
    architecture = family.stored_config(record.config)
    if needs_plain_norms(family, architecture):
        notices = export_huggingface(with_plain_norms(stored), destination, precision, shard_bytes)
        rounding = "" if precision == "fp32" else f" {precision} rounds a small w away; --dtype fp32 keeps it."
        return [*notices, f"No family has this model with norms of 1 + w, so the export's hold that sum.{rounding}"]
    dtype = DTYPES[precision]
    dtype_name = str(dtype).removeprefix("torch.")
    config = _huggingface_config(record) | {"dtype": dtype_name, "torch_dtype": dtype_name}
    exported_family = family_named(config["model_type"])
    tensor_map = exported_family.tensor_map(architecture)
    shapes = {tensor.name: tensor.shape for tensor in _model_tensors(stored)}
    forms = tensor_map.file_tensors(shapes)
    if record.config["tie_embeddings"] and not config["tie_word_embeddings"]:  # config.json cannot always say so
        embedding, head = family.model.embedding_name, substituted(tensor_map.renamed, family.model.head_name)
        forms[head] = FileTensor.plain(embedding, shapes[embedding])
    carried = carried_tensors(record, config["model_type"])
    config |= carried_settings(record, tensor_map, carried.tensors)
    tensors = [
        _Output(name, source, torch.float32 if matches(tensor_map.in_fp32, name) else dtype)
        for source in (FileTensors.of(stored.weights, forms), carried)
        for name in source.tensors
    ]
    shards = _split(tensors, shard_bytes)
    names = [f"model-{number + 1:05d}-of-{len(shards):05d}.safetensors" for number in range(len(shards))]
    with _appearing_whole(destination) as folder:
        for name, shard in zip(names if len(shards) > 1 else ["model.safetensors"], shards, strict=True):
            _write_safetensors(folder / name, shard)
        notices = write_tokenizer_files(folder, stored, config)
        files = {"config.json": json_bytes(config)}
        if len(shards) > 1:
            size = sum(tensor.byte_count for tensor in tensors)
            places = {tensor.name: name for name, shard in zip(names, shards, strict=True) for tensor in shard}
            files["model.safetensors.index.json"] = json_bytes({"metadata": {"total_size": size}, "weight_map": places})
        for name, content in files.items():
            write_file(folder / name, [content])
    if carried.tensors:
        notices.append(
            f"The heads for multi-token prediction are copied from {carried.folder}. They are not trained, so they "
            "are stale if the model was."
        )
    if lacking := exported_family.lacking_in_transformers_4(architecture):
        notices.append(f"transformers 4 cannot {lacking}, so open this with transformers 5.")
    return notices


def export_native(stored: StoredModel, destination: Path, precision: str, shard_bytes: int) -> list[str]:
    """Writes a checkpoint of the weights alone, in fp32. `precision` is what a later export defaults to."""
    with _appearing_whole(destination) as folder:
        manifests, extents = [], []
        tensors = [_Output(tensor.name, stored.weights, torch.float32) for tensor in _model_tensors(stored)]
        for number, shard in enumerate(_split(tensors, shard_bytes)):
            manifests.append(manifest := Manifest.of([(WEIGHT, each.tensor.whole()) for each in shard], number))
            extents.append((number, write_shard(folder, manifest, _rows(shard))))
        record = replace(stored.record, dtype=precision, adapter=None)
        write_index(folder, PieceTable.of(manifests), extents, record, stored.tokenizer_files, state=None)
    return list(carried_notices(record))


def export_peft(stored: StoredModel, destination: Path, precision: str, shard_bytes: int) -> list[str]:
    """Writes a run's LoRA adapters as PEFT's folder. They are small, so they stay in one file."""
    record, base, dtype = stored.record, stored.base, DTYPES[precision]
    if not (record.lora and record.adapter and base):
        held = "PEFT's already" if base else "a whole model"
        raise UserError(f"--to peft writes a run's LoRA adapters, and {stored.folder} holds {held}. Use --to hf.")
    base_name = os.path.abspath(base.folder) if os.path.isabs(record.adapter["base"]) else record.adapter["base"]
    config = _huggingface_config(record)
    is_huggingface = not (base.files or base.base) and (base.folder / "config.json").exists()
    prefix = text_model_prefix(read_json(base.folder / "config.json")) if is_huggingface else "model."
    forms = _file_tensors(record, config["model_type"])
    forms = {re.sub(r"^model\.", prefix, name): form for name, form in forms.items()}
    source = JoinedAdapters.of(stored.tensors[WEIGHT], forms, record.lora.lora_rank)
    # PEFT would take a short name such as up_proj to mean the experts' or the vision tower's too.
    targets = source.targets(forms, in_full=bool(record.config.get("num_experts")) or prefix != "model.")
    is_transposed = any(forms[f"{module}.weight"].is_transposed for module in source.modules)
    files = {ADAPTER_CONFIG: to_peft(record.lora, base_name, targets, "is_encoder_decoder" in config, is_transposed)}
    changes = changed_options(base.record, record)
    if (context := record.config.get("max_position_embeddings")) != base.record.config.get("max_position_embeddings"):
        changes.append(f"--max-position-embeddings {context}")
    if changes:
        require(
            not is_huggingface or forms.keys() == _file_tensors(record, base.record.family).keys(),
            f"The adapters were trained with {' '.join(changes)}, which makes the model a {config['model_type']}, and "
            f"transformers cannot open {base.folder} as one. Merge them with --to hf.",
        )
        files[BASE_CONFIG] = config
    # As PEFT saves a resized embedding: whole.
    tables = {
        TENSOR_PREFIX + name: form for name, form in forms.items() if form.parts[0][0].name in record.lora.trained_rows
    }
    sources = (source, FileTensors.of(stored.weights, tables))
    outputs = [_Output(name, each, dtype) for each in sources for name in each.tensors]
    with _appearing_whole(destination) as folder:
        _write_safetensors(folder / ADAPTER_WEIGHTS[0], outputs)
        notices = write_tokenizer_files(folder, stored, config)
        for name, content in files.items():
            write_file(folder / name, [json_bytes(content)])
    if changes:
        notices.append(
            f"The adapters were trained with {' '.join(changes)}, which PEFT does not apply by itself. Give "
            f'PeftModel a model opened with config=AutoConfig.from_pretrained("{destination / BASE_CONFIG}"), or use '
            "--to hf."
        )
    if tables:
        notices.append(
            "The run trained new tokens, so the adapters come with the whole embedding and head. Give PeftModel a "
            f"model after resize_token_embeddings({record.config['vocab_size']})."
        )
    if extra := stop_ids(record, stored.tokenizer_files, None) - stop_ids(base.record, base.tokenizer_files, None):
        notices.append(
            f"PEFT generates with the model's settings, which lack the stop tokens {sorted(extra)}. Pass "
            f'generation_config=GenerationConfig.from_pretrained("{destination}").'
        )
    if not is_huggingface:
        notices.append(f"PEFT cannot open their model, {base.folder}, until that is converted with --to hf.")
    return notices


def _file_tensors(record: ModelRecord, model_type: str) -> dict[str, FileTensor]:
    model = family_named(record.family).stored_model(record.config)
    return family_named(model_type).tensor_map(model.config).file_tensors(shapes_of(model.logical_tensors()))


def carried_tensors(record: ModelRecord, model_type: str) -> StoredTensors:
    """Opens the tensors that an export of that type copies from the folder that the model came from."""
    if record.carried is None:
        return StoredTensors(Path(), {})
    name = record.carried["source"]
    try:
        folder = Path(name) if os.path.isdir(name) else download(name, "--mtp-source")
        source = open_huggingface(folder)
    except UserError as error:
        raise UserError(f"The model's heads for multi-token prediction cannot be opened. {error} {ADVICE}") from None
    return checked_tensors(record, model_type, source)


def _huggingface_config(record: ModelRecord) -> dict[str, Any]:
    family = family_named(record.family)
    _, own = huggingface_form(family, family.stored_config(record.config), record.huggingface.get("model_type"))
    # A family's default padding token may lie beyond this vocabulary.
    config = {"pad_token_id": None, **record.huggingface, **own}
    if own.get("eos_token_id") in eos_ids(record.huggingface)[:1]:  # a T5's own option is only the first of them
        config["eos_token_id"] = record.huggingface["eos_token_id"]
    if config.get("pad_token_id") is None and "decoder_start_token_id" in config:  # transformers needs one for a T5
        config["pad_token_id"] = config["decoder_start_token_id"]
    return config


def _model_tensors(stored: StoredModel) -> list[LogicalTensor]:
    tensors = family_named(stored.record.family).stored_model(stored.record.config).logical_tensors()
    stored.weights.require_match(tensors)
    return list(tensors.values())


def _split(tensors: Sequence[_Output], most_bytes: int) -> list[list[_Output]]:
    shards: list[list[_Output]] = []
    room = -1
    for tensor in tensors:
        if tensor.byte_count > room:
            shards.append([])
            room = most_bytes
        shards[-1].append(tensor)
        room -= tensor.byte_count
    return shards


def _write_safetensors(file: Path, tensors: Sequence[_Output]) -> None:
    tensors = sorted(tensors, key=lambda each: -each.dtype.itemsize)  # so that each is aligned
    header = {each.name: (each.tensor.shape, each.dtype) for each in tensors}
    write_file(file, safetensors_chunks(header, _rows(tensors)))


def _rows(outputs: Sequence[_Output]) -> Iterator[Tensor]:
    """Yields runs of rows, each valid until the next. A new buffer for each would fragment the heap by a gigabyte."""
    buffer = torch.empty(0)
    for output in outputs:
        tensor, source, dtype = output.tensor, output.source, output.dtype
        for box in runs_of_rows(tensor.whole().box):
            part = Slice(tensor, box)
            if len(buffer) < part.box.numel or buffer.dtype != dtype:
                buffer = torch.empty(max(part.box.numel, ELEMENTS_AT_A_TIME), dtype=dtype)
            rows = buffer[: part.box.numel].view(part.box.shape)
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
        with draft_folder(home) as folder:
            yield folder
            if home == destination:
                for file in sorted(
                    folder.iterdir(), key=lambda file: file.name in ("config.json", "index.json", ADAPTER_CONFIG)
                ):
                    shutil.move(file, destination)
            else:
                folder.rename(destination)
        sync_folder(destination)
        sync_folder(destination.parent)
    except OSError as error:
        raise UserError(f"Cannot write to --save {destination}: {error.strerror}.") from None
