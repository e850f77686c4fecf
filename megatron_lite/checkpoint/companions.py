"""The tokenizer travels with the weights, through checkpoints and into exports."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from megatron_lite.checkpoint.stored_model import ModelRecord, StoredModel
from megatron_lite.data.span_corruption import SENTINELS, named_sentinels
from megatron_lite.data.tokenizer import Tokenizer, load_tokenizer
from megatron_lite.errors import UserError


def own_tokenizer(stored: StoredModel) -> Tokenizer | None:
    """The one that the model came with, if it can be read and fits."""
    with suppress(UserError):
        tokenizer = load_tokenizer(stored.folder) if stored.companions else None
        return tokenizer if tokenizer and tokenizer.vocab_size <= stored.record.config["vocab_size"] else None
    return None


def stop_ids(record: ModelRecord, companions: Mapping[str, bytes], tokenizer: Tokenizer) -> frozenset[int]:
    """The tokens that end an answer. A chat model's settings can name several."""
    named = [tokenizer.eos_id, record.huggingface.get("eos_token_id")]
    with suppress(ValueError, AttributeError):
        named.append(json.loads(companions.get("generation_config.json", b"{}")).get("eos_token_id"))
    flat = (token for each in named for token in (each if isinstance(each, list) else [each]))
    return frozenset(token for token in flat if isinstance(token, int))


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
        name, settings = _as_transformers_reads_it(tokenizer, record)
        files[name], defaults["tokenizer_config.json"] = main.read_bytes(), json.dumps(settings).encode()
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


def _as_transformers_reads_it(tokenizer: Tokenizer, record: ModelRecord) -> tuple[str, dict[str, Any]]:
    """A SentencePiece model's file name and settings. Without those, the model's type would choose the class."""
    if [tokenizer.vocabulary.get(token) for token in ("<pad>", "</s>", "<unk>")] != [0, 1, 2]:
        return "tokenizer.model", {"tokenizer_class": "LlamaTokenizer", "add_bos_token": False, "add_eos_token": False}
    has_room = tokenizer.vocab_size + SENTINELS <= record.config["vocab_size"] and not named_sentinels(tokenizer)
    settings: dict[str, Any] = {"tokenizer_class": "T5Tokenizer", "extra_ids": SENTINELS * has_room}
    if pieces := [token for token in tokenizer.vocabulary if token.startswith("<extra_id_")]:
        settings["additional_special_tokens"] = pieces
    return "spiece.model", settings
