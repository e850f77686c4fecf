"""The tokenizer travels with the weights, through checkpoints and into exports."""

import json
from collections.abc import Mapping
from dataclasses import replace

from megatron_lite.checkpoint.stored_model import ModelRecord
from megatron_lite.data.tokenizer import Tokenizer


def with_tokenizer(
    record: ModelRecord, companions: Mapping[str, bytes], tokenizer: Tokenizer | None
) -> tuple[ModelRecord, Mapping[str, bytes]]:
    """Puts this tokenizer in place of the one that the model came with, unless it is that one."""
    if tokenizer is None:
        return record, companions
    main, *others = tokenizer.files
    files = {path.name: path.read_bytes() for path in others}
    is_same, defaults = main.read_bytes() in companions.values(), {}
    if main.suffix.lower() != ".json":
        files["tokenizer.model"] = main.read_bytes()
        # transformers would otherwise pick the class, and with it the special tokens, by the model's type.
        defaults["tokenizer_config.json"] = _SENTENCEPIECE_SETTINGS
    elif others and others[0].suffix == ".txt":
        files |= {"vocab.json": main.read_bytes(), "merges.txt": files.pop(others[0].name)}
    else:
        files["tokenizer.json"] = main.read_bytes()
    if is_same and all(companions.get(name) == content for name, content in files.items()):
        return record, companions
    special = {"bos_token_id": tokenizer.bos_id, "eos_token_id": tokenizer.eos_id, "pad_token_id": None}
    # The old generation settings would name the old special tokens.
    kept = {name: content for name, content in companions.items() if is_same and name != "generation_config.json"}
    return replace(record, huggingface=dict(record.huggingface) | special), defaults | kept | files


_SENTENCEPIECE_SETTINGS = json.dumps(
    {"tokenizer_class": "LlamaTokenizer", "add_bos_token": False, "add_eos_token": False}
).encode()
