"""Opens a Hugging Face folder. Its tensors are simply pieces that each cover a whole logical tensor."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path

from safetensors import safe_open

from megatron_lite.checkpoint.stored_model import ModelRecord, StoredModel, file_in
from megatron_lite.checkpoint.stored_tensors import (
    ROWS_AT_A_TIME,
    Piece,
    StoredTensor,
    StoredTensors,
    load_pickled,
    reading,
)
from megatron_lite.errors import UserError, require
from megatron_lite.hub import resolve_folder
from megatron_lite.json_files import read_json
from megatron_lite.models.families import FAMILIES, Family
from megatron_lite.tensor_parallel.boxes import Box
from megatron_lite.tensor_parallel.sharding import WEIGHT

COMPANIONS = (
    "tokenizer.json",
    "tokenizer.model",
    "spiece.model",
    "vocab.json",
    "merges.txt",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "generation_config.json",
)
_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
_KEPT_KEYS = ("model_type", "bos_token_id", "eos_token_id", "pad_token_id")
_DTYPES = {
    **{"F32": "fp32", "BF16": "bf16", "F16": "fp16", "F64": "fp32"},
    **{"torch.float32": "fp32", "torch.bfloat16": "bf16", "torch.float16": "fp16", "torch.float64": "fp32"},
}


def download(name: str, flag: str, needs_weights: bool = True) -> Path:
    """Fetches the configuration first, so that an unsupported model is refused before its weights are."""
    folder = resolve_folder(name, ("config.json", *COMPANIONS), flag)
    _read_record(folder)
    if not needs_weights:
        return folder
    for patterns in (("model*.safetensors", "model.safetensors.index.json"), ("pytorch_model*.bin*",)):
        folder = resolve_folder(name, patterns, flag, beside=folder)
        if any(folder.glob(patterns[0])):
            return folder
    raise UserError(f"{flag} {name} has no weights, or the hub cannot be reached and they are not in {folder}.")


def open_huggingface(folder: Path, needs_weights: bool = True) -> StoredModel:
    """Unless it `needs_weights`, a folder that has none gives a model without tensors."""
    record = _read_record(folder)
    companions = {name: (folder / name).read_bytes() for name in COMPANIONS if (folder / name).is_file()}
    if not (needs_weights or any(folder.glob("model*.safetensors")) or any(folder.glob("pytorch_model*.bin"))):
        return StoredModel(folder, record, {WEIGHT: StoredTensors(folder, {})}, companions)
    family, tensors, dtypes = FAMILIES[record.family], {}, Counter[str]()
    for file in _weight_files(folder):
        for name, shape, dtype in _list_tensors(file):
            if name.endswith(family.spare_tensors):
                continue
            require(dtype in _DTYPES, f"{name} in {file} has the type {dtype}. Quantised weights are not supported.")
            box = Box.whole(shape)
            tensors[name] = StoredTensor(shape, (Piece(box, file, name),))
            dtypes[_DTYPES[dtype]] += box.numel
    require(tensors, f"The weight files in {folder} hold no tensors.")
    for alias in sorted(set(family.embedding_aliases) & set(tensors)):
        tensors.setdefault(family.embedding, tensors.pop(alias))
    is_tied = _is_tied(record, family, StoredTensors(folder, tensors))
    if is_tied and family.output_layer in tensors:
        tensors.setdefault(family.embedding, tensors.pop(family.output_layer))
    record = replace(record, config={**record.config, "tie_embeddings": is_tied}, dtype=dtypes.most_common(1)[0][0])
    return StoredModel(folder, record, {WEIGHT: StoredTensors(folder, tensors)}, companions)


def _is_tied(record: ModelRecord, family: Family, stored: StoredTensors) -> bool:
    """As in transformers, a head that the files hold and that differs from the embedding stays a head of its own."""
    names, may_be_tied = (
        (family.embedding, family.output_layer),
        record.config["tie_embeddings"] or family.ties_by_default,
    )
    if not all(name in stored.tensors for name in names):
        return may_be_tied if family.embedding in stored.tensors else record.config["tie_embeddings"]
    if not may_be_tied or len({stored.tensors[name].shape for name in names}) > 1:
        return False
    rows = range(stored.tensors[family.embedding].shape[0])
    chunks = (rows[start : start + ROWS_AT_A_TIME] for start in rows[::ROWS_AT_A_TIME])
    return all(stored.read(names[0], chunk).equal(stored.read(names[1], chunk)) for chunk in chunks)


def _read_record(folder: Path) -> ModelRecord:
    path = folder / "config.json"
    stored = read_json(path)
    families, kind = {name: each for each in FAMILIES.values() for name in each.model_types}, stored.get("model_type")
    try:
        require(kind in families, f"model_type {kind!r} is not supported. These are: {', '.join(families)}.")
        require(not stored.get("quantization_config"), "quantization_config is not supported. Use unquantised weights.")
        config = families[str(kind)].import_config(stored)
    except UserError as error:
        raise UserError(f"In {path}: {error}") from None
    except (TypeError, ValueError, AttributeError, IndexError) as error:
        raise UserError(f"In {path}: a setting has the wrong type ({error}).") from None
    return ModelRecord(
        config.family, asdict(config), huggingface={key: stored[key] for key in _KEPT_KEYS if key in stored}
    )


def _weight_files(folder: Path) -> list[Path]:
    for name in _WEIGHT_FILES:
        if (folder / name).exists():
            return [folder / name]
        if (index := folder / f"{name}.index.json").exists():
            files = read_json(index).get("weight_map")
            if not isinstance(files, dict):
                raise UserError(f"{index} has no weight_map.")
            return sorted({file_in(folder, file, index) for file in files.values()})
    raise UserError(f"{folder} has no weights: it holds neither {' nor '.join(_WEIGHT_FILES)}, whole or in shards.")


def _list_tensors(file: Path) -> Iterator[tuple[str, tuple[int, ...], str]]:
    if file.suffix == ".safetensors":
        with reading(file), safe_open(file, "pt") as opened:
            for name in opened.keys():  # noqa: SIM118 (not a dict)
                stored = opened.get_slice(name)
                yield name, tuple(stored.get_shape()), stored.get_dtype()
        return
    content = load_pickled(file)
    is_flat = isinstance(content, dict) and all(hasattr(tensor, "dtype") for tensor in content.values())
    require(is_flat, f"{file} is not a dictionary of tensors.")
    yield from ((name, tuple(tensor.shape), str(tensor.dtype)) for name, tensor in content.items())
