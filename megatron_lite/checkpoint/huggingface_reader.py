"""Opens a Hugging Face folder. Its tensors are simply pieces that each cover a whole logical tensor."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

from safetensors import safe_open

from megatron_lite.checkpoint.stored_model import ModelRecord, StoredModel, file_in, read_json
from megatron_lite.checkpoint.stored_tensors import Piece, StoredTensor, StoredTensors, load_pickled, reading
from megatron_lite.config.huggingface import from_huggingface
from megatron_lite.errors import UserError, require
from megatron_lite.hub import resolve_folder
from megatron_lite.models.llama import EMBEDDING, OUTPUT_LAYER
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


def download(name: str, flag: str) -> Path:
    """Fetches the configuration first, so that an unsupported model is refused before its weights are."""
    folder = resolve_folder(name, ("config.json", *COMPANIONS), flag)
    _read_record(folder)
    for patterns in (("model*.safetensors", "model.safetensors.index.json"), ("pytorch_model*.bin*",)):
        folder = resolve_folder(name, patterns, flag)
        if any(folder.glob(patterns[0])):
            break
    return folder


def open_huggingface(folder: Path) -> StoredModel:
    record = _read_record(folder)
    tensors, dtypes = {}, Counter[str]()
    for file in _weight_files(folder):
        for name, shape, dtype in _list_tensors(file):
            if name.endswith("rotary_emb.inv_freq"):  # old versions stored this table
                continue
            require(dtype in _DTYPES, f"{name} in {file} has the type {dtype}. Quantised weights are not supported.")
            box = Box.whole(shape)
            tensors[name] = StoredTensor(shape, (Piece(box, file, name),))
            dtypes[_DTYPES[dtype]] += box.numel
    require(tensors, f"The weight files in {folder} hold no tensors.")
    if record.config["tie_embeddings"] and OUTPUT_LAYER in tensors:
        tensors.setdefault(EMBEDDING, tensors.pop(OUTPUT_LAYER))
    record = ModelRecord(record.family, record.config, dtypes.most_common(1)[0][0], record.huggingface)
    companions = {name: (folder / name).read_bytes() for name in COMPANIONS if (folder / name).is_file()}
    return StoredModel(folder, record, {WEIGHT: StoredTensors(folder, tensors)}, companions)


def _read_record(folder: Path) -> ModelRecord:
    path = folder / "config.json"
    stored = read_json(path)
    try:
        config = from_huggingface(stored)
    except UserError as error:
        raise UserError(f"In {path}: {error}") from None
    except (TypeError, ValueError, AttributeError, IndexError) as error:
        raise UserError(f"In {path}: a setting has the wrong type ({error}).") from None
    return ModelRecord("llama", asdict(config), huggingface={key: stored[key] for key in _KEPT_KEYS if key in stored})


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
