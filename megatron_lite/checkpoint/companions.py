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
    if main.suffix.lower() != ".json":
        files["tokenizer.model"] = main.read_bytes()
        # transformers would otherwise pick the class, and with it the special tokens, by the model's type.
        files.setdefault("tokenizer_config.json", _SENTENCEPIECE_SETTINGS)
    elif others and others[0].suffix == ".txt":
        files |= {"vocab.json": main.read_bytes(), "merges.txt": files.pop(others[0].name)}
    else:
        files["tokenizer.json"] = main.read_bytes()
    if main.read_bytes() in companions.values():
        return record, files | dict(companions)
    special = {"bos_token_id": tokenizer.bos_id, "eos_token_id": tokenizer.eos_id, "pad_token_id": None}
    return replace(record, huggingface=dict(record.huggingface) | special), files


_SENTENCEPIECE_SETTINGS = json.dumps(
    {"tokenizer_class": "LlamaTokenizer", "add_bos_token": False, "add_eos_token": False}
).encode()
