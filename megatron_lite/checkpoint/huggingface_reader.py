"""Opens a Hugging Face folder. Its tensors are simply pieces that each cover a whole logical tensor."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path

from safetensors import safe_open

from megatron_lite.checkpoint.carried import carried_notices, carried_record
from megatron_lite.checkpoint.generation_config import GENERATION_FILE, GENERATION_KEYS, eos_ids
from megatron_lite.checkpoint.huggingface_tensors import FileNames
from megatron_lite.checkpoint.peft_config import ADAPTER_CONFIG, ADAPTER_WEIGHTS, BASE_CONFIG
from megatron_lite.checkpoint.quantised import Quantisation, read_quantisation
from megatron_lite.checkpoint.stored_model import ModelRecord, StoredModel, file_in
from megatron_lite.checkpoint.stored_tensors import (
    ROWS_AT_A_TIME,
    Piece,
    StoredTensor,
    StoredTensors,
    load_pickled,
    reading,
)
from megatron_lite.checkpoint.tokenizer_files import TOKENIZER_FILES, json_bytes, with_settings_of
from megatron_lite.models.config_json.keys import KEPT_KEYS, check_keys
from megatron_lite.models.family import Family
from megatron_lite.models.huggingface_wrappers import is_multimodal, is_vision, unwrapped
from megatron_lite.sharding.boxes import Box
from megatron_lite.sharding.parameters import WEIGHT
from megatron_lite.utils.errors import UserError, require
from megatron_lite.utils.files import read_json
from megatron_lite.utils.hub import resolve_folder

_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
_DTYPES = {
    **{"F32": "fp32", "BF16": "bf16", "F16": "fp16", "F64": "fp32", "F8_E4M3": "e4m3", "U8": "bytes"},
    **{"torch.float32": "fp32", "torch.bfloat16": "bf16", "torch.float16": "fp16", "torch.float64": "fp32"},
    **{"torch.float8_e4m3fn": "e4m3", "torch.uint8": "bytes"},
}
_UNQUANTISED = ("fp32", "bf16", "fp16")


def download(name: str, flag: str, needs_weights: bool = True) -> Path:
    """Fetches the configuration first, so that an unsupported model is refused before its weights are."""
    folder = resolve_folder(name, ("config.json", ADAPTER_CONFIG, BASE_CONFIG, *TOKENIZER_FILES), flag)
    if has_adapters := (folder / ADAPTER_CONFIG).exists():
        folder = resolve_folder(name, ADAPTER_WEIGHTS, flag, beside=folder)
        if not (folder / "config.json").exists():
            return folder
    else:
        read_record(folder / "config.json")
    if not needs_weights:
        return folder
    for patterns in (("model*.safetensors", "model.safetensors.index.json"), ("pytorch_model*.bin*",)):
        folder = resolve_folder(name, patterns, flag, beside=folder)
        if any(folder.glob(patterns[0])):
            return folder
    require(has_adapters, f"{flag} {name} has no weights, or the hub cannot be reached and they are not in {folder}.")
    return folder


def has_weights(folder: Path) -> bool:
    return any(folder.glob("model*.safetensors")) or any(folder.glob("pytorch_model*.bin"))


def open_huggingface(folder: Path, needs_weights: bool = True) -> StoredModel:
    """Opens the folder's model. Unless it `needs_weights`, a folder that has none gives one without tensors."""
    record, notices = read_record(folder / "config.json")
    stored, tokenizer_files = read_json(folder / "config.json"), read_tokenizer_files(folder)
    family, settings, _ = unwrapped(stored)
    if GENERATION_FILE not in tokenizer_files:  # transformers then takes these settings from config.json
        given = stored | settings
        tokenizer_files[GENERATION_FILE] = json_bytes({key: given[key] for key in GENERATION_KEYS if key in given})
    if not (needs_weights or has_weights(folder)):
        return StoredModel(folder, record, {WEIGHT: StoredTensors(folder, {})}, tokenizer_files, notices=notices)
    tensors, dtype = read_tensors(_weight_files(folder), family.spare_tensors, read_quantisation(settings))
    if is_multimodal(stored):
        tensors = {name: tensor for name, tensor in tensors.items() if not is_vision(name)}
    names, carried = FileNames(family, record.config), None
    if heads := {names.usual_name(name): tensors.pop(name) for name in list(tensors) if names.is_carried(name)}:
        carried = StoredTensors(folder, heads)
        with naming_file(folder / "config.json"):
            record = replace(record, carried=carried_record(carried, settings))
        notices += carried_notices(record)
    tensors = names.in_our_names(tensors)
    for alias in sorted(set(family.embedding_aliases) & set(tensors)):
        tensors.setdefault(family.model.embedding_name, tensors.pop(alias))
    is_tied = _is_tied(record, family, StoredTensors(folder, tensors))
    if is_tied and family.model.head_name in tensors:
        tensors.setdefault(family.model.embedding_name, tensors.pop(family.model.head_name))
    record = replace(record, config={**record.config, "tie_embeddings": is_tied}, dtype=dtype)
    weights = {WEIGHT: StoredTensors(folder, tensors)}
    return StoredModel(folder, record, weights, tokenizer_files, notices=notices, carried=carried)


def read_tokenizer_files(folder: Path) -> dict[str, bytes]:
    if (path := folder / GENERATION_FILE).is_file():
        settings = read_json(path)
        with naming_file(path):
            eos_ids(settings)
    paths = (path for pattern in TOKENIZER_FILES for path in sorted(folder.glob(pattern)) if path.is_file())
    files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
    if "vocab.json" in files and "tokenizer.json" not in files:  # config.json may say how it splits a text
        return with_settings_of(files, folder)
    return files


def read_tensors(
    files: Sequence[Path], spare: tuple[str, ...] = (), quantisation: Quantisation | None = None
) -> tuple[dict[str, StoredTensor], str]:
    """Returns the tensors whose names end with none of `spare`, and the precision of most unquantised elements."""
    tensors, dtypes = {}, {}
    for file in files:
        for name, shape, dtype in _list_tensors(file):
            if not name.endswith(spare):
                tensors[name] = StoredTensor(shape, (Piece(Box.whole(shape), file, name),))
                dtypes[name] = _DTYPES.get(dtype, dtype)
    require(tensors, f"The weight files hold no tensors: {', '.join(map(str, files))}.")
    for name, tensor, keys in list(quantisation.dequantised(tensors, dtypes)) if quantisation else ():
        for key in keys:
            del tensors[key], dtypes[key]
        tensors[name] = tensor
    elements = Counter[str]()
    for name, dtype in dtypes.items():
        (piece,) = tensors[name].pieces
        require(
            dtype in _UNQUANTISED,
            f"{name} in {piece.file} has the type {dtype}. Quantised weights are supported only as FP8 or MXFP4, with "
            "their quantization_config.",
        )
        elements[dtype] += piece.box.numel
    return tensors, elements.most_common(1)[0][0] if elements else "bf16"


def read_record(path: Path) -> tuple[ModelRecord, tuple[str, ...]]:
    """Returns what a config.json says, and notices about its keys that are not applied."""
    stored = read_json(path)
    with naming_file(path):
        family, stored, notices = unwrapped(stored)
        if quantisation := read_quantisation(stored):
            notices.append(f"The {quantisation.title} weights are dequantised. Training and exports are unquantised.")
        notices += check_keys(stored, [key for key in family.unread_keys(stored) if key not in GENERATION_KEYS])
        config = family.read_config(stored)
        eos_ids(stored)
    kept = {key: stored[key] for key in KEPT_KEYS if key in stored}
    return ModelRecord(family.name, asdict(config), huggingface=kept), tuple(notices)


@contextmanager
def naming_file(path: Path) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"In {path}: {error}") from None
    except (TypeError, ValueError, AttributeError, IndexError, ZeroDivisionError, re.error) as error:
        raise UserError(f"In {path}: a setting has the wrong type ({error}).") from None


def _is_tied(record: ModelRecord, family: Family, stored: StoredTensors) -> bool:
    """Returns whether the head is the embedding. As in transformers, a stored head that differs from it is not."""
    names, may_be_tied = (
        (family.model.embedding_name, family.model.head_name),
        record.config["tie_embeddings"] or family.ties_by_default,
    )
    if not all(name in stored.tensors for name in names):
        return may_be_tied if family.model.embedding_name in stored.tensors else record.config["tie_embeddings"]
    if not may_be_tied or len({stored.tensors[name].shape for name in names}) > 1:
        return False
    rows = range(stored.tensors[family.model.embedding_name].shape[0])
    chunks = (rows[start : start + ROWS_AT_A_TIME] for start in rows[::ROWS_AT_A_TIME])
    return all(stored.read(names[0], chunk).equal(stored.read(names[1], chunk)) for chunk in chunks)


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
