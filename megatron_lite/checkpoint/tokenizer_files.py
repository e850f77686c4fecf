"""The tokenizer and the generation settings travel with the weights, through checkpoints and into exports."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from megatron_lite.checkpoint.generation_config import GENERATION_FILE, TOKEN_KEYS, eos_ids
from megatron_lite.checkpoint.stored_model import ModelRecord, StoredModel
from megatron_lite.data.indexed.meta import TokenizerIdentity
from megatron_lite.data.pretrain.span_corruption import SENTINELS, named_sentinels
from megatron_lite.data.tokenizers.files import SETTINGS_FILES, TokenizerSettings, template_file
from megatron_lite.data.tokenizers.tokenizer import Tokenizer, load_tokenizer
from megatron_lite.utils.errors import UserError, require

_MAIN_FILES = ("tokenizer.json", "tokenizer.model", "spiece.model", "vocab.json")
TOKENIZER_FILES = (*_MAIN_FILES, "merges.txt", *SETTINGS_FILES, GENERATION_FILE)


def has_tokenizer(tokenizer_files: Mapping[str, bytes]) -> bool:
    return any(name in tokenizer_files for name in _MAIN_FILES)


def tokenizer_folders(stored: StoredModel) -> list[Path]:
    """Returns the folder of the model's tokenizer, and then those of adapters that have at most settings for it."""
    if stored.base and not any((stored.folder / name).exists() for name in _MAIN_FILES):
        return [*tokenizer_folders(stored.base), stored.folder]
    return [stored.folder]


def with_settings_of(tokenizer_files: Mapping[str, bytes], *folders: Path) -> dict[str, bytes]:
    """Returns the files with the tokenizer's settings replaced by those that the `folders` give together."""
    others = {name: content for name, content in tokenizer_files.items() if not _is_settings_file(name)}
    return others | TokenizerSettings(*folders).portable_files()


def own_tokenizer(stored: StoredModel) -> Tokenizer | None:
    """Returns the tokenizer that the model came with, if it can be read and fits."""
    with suppress(UserError):
        return require_own_tokenizer(stored)
    return None


def require_own_tokenizer(stored: StoredModel) -> Tokenizer:
    tokenizer, rows = _stored_tokenizer(stored), stored.record.config["vocab_size"]
    require(tokenizer.vocab_size <= rows, f"Its own has {tokenizer.vocab_size:,} tokens, and it has {rows:,}.")
    return tokenizer


def check_tokenizer(stored: StoredModel, tokenizer: Tokenizer, resumes: bool) -> list[str]:
    """Compares --tokenizer with the model's own, and refuses an unrelated one if the run `resumes`. Returns notices."""
    is_bare_copy = len(tokenizer.files) == 1 and tokenizer.files[0].read_bytes() in stored.tokenizer_files.values()
    own = None if is_bare_copy or _is_carried(tokenizer, stored.tokenizer_files) else _readable_tokenizer(stored)
    if own is None:
        return []
    before, now = (TokenizerIdentity.of(each, probes_all=True) for each in (own, tokenizer))
    context = f"The model in {stored.folder} has another tokenizer than --tokenizer {tokenizer.name}"
    try:
        return list(filter(None, [before.compare(now, context)]))
    except UserError as error:
        require(not resumes, f"{error} To change the tokenizer, start anew with --load, --finetune and a new --save.")
        return [f"{context}. Most ids now mean other tokens, and its stop tokens are replaced."]


def first_added_token(stored: StoredModel, tokenizer: Tokenizer) -> int | None:
    """Returns the first id that the model's own tokenizer lacks, if this one is that with more tokens at its end."""
    own = _readable_tokenizer(stored)
    if own and own.vocab_size < tokenizer.vocab_size and own.vocabulary.items() <= tokenizer.vocabulary.items():
        return own.vocab_size
    return None


def generation_settings(tokenizer_files: Mapping[str, bytes]) -> dict[str, Any]:
    with suppress(ValueError, TypeError):  # release 0.1.0 carried the file without reading it
        return dict(json.loads(tokenizer_files.get(GENERATION_FILE, b"{}")))
    return {}


def stop_ids(record: ModelRecord, tokenizer_files: Mapping[str, bytes], tokenizer: Tokenizer | None) -> frozenset[int]:
    """Returns the tokens that end an answer. A chat model's settings can name several."""
    own = [] if tokenizer is None or tokenizer.eos_id is None else [tokenizer.eos_id]
    return frozenset([*own, *eos_ids(record.huggingface), *eos_ids(generation_settings(tokenizer_files))])


def with_tokenizer(
    record: ModelRecord, stored: StoredModel | None, tokenizer: Tokenizer | None
) -> tuple[ModelRecord, Mapping[str, bytes]]:
    """Puts this tokenizer in place of the one that the model came with, unless it is that one."""
    tokenizer_files = stored.tokenizer_files if stored else {}
    if tokenizer is None or _is_carried(tokenizer, tokenizer_files):
        return record, tokenizer_files
    own, files = _readable_tokenizer(stored) if stored else None, _files_of(tokenizer)
    if own:
        same = {number for token, number in own.vocabulary.items() if tokenizer.vocabulary.get(token) == number}
        is_same = len(same) == len(own.vocabulary)
        files = _inherited_files(own, tokenizer) | files if is_same else files
    else:  # only the model's stop tokens can tell whether it was made with this tokenizer
        is_same = tokenizer.eos_id in stop_ids(record, tokenizer_files, None)
        same = set(range(tokenizer.vocab_size)) if is_same else set()
    if "spiece.model" in files and "tokenizer_config.json" not in files:
        has_room = tokenizer.vocab_size + SENTINELS <= record.config["vocab_size"] and not named_sentinels(tokenizer)
        files["tokenizer_config.json"] = json.dumps({"extra_ids": SENTINELS if has_room else 0}).encode()
    settings = {
        key: value for key, value in generation_settings(tokenizer_files).items() if is_same or key not in TOKEN_KEYS
    }
    files[GENERATION_FILE] = json_bytes(_with_special_ids(settings, tokenizer, same))
    return replace(record, huggingface=_with_special_ids(record.huggingface, tokenizer, same)), files


def json_bytes(content: Mapping[str, object]) -> bytes:
    return json.dumps(content, indent=2, sort_keys=True).encode() + b"\n"


def _stored_tokenizer(stored: StoredModel) -> Tokenizer:
    require(has_tokenizer(stored.tokenizer_files), "It has no tokenizer's files.")
    return load_tokenizer(*tokenizer_folders(stored))


def _is_settings_file(name: str) -> bool:
    return any(fnmatch(name, pattern) for pattern in SETTINGS_FILES)


def _readable_tokenizer(stored: StoredModel) -> Tokenizer | None:
    with suppress(UserError):
        return _stored_tokenizer(stored)
    return None


def _is_carried(tokenizer: Tokenizer, tokenizer_files: Mapping[str, bytes]) -> bool:
    """Returns whether these files, read again, give just this tokenizer."""
    files = _files_of(tokenizer)
    main, first = (next((name for name in _MAIN_FILES if name in each), None) for each in (files, tokenizer_files))
    settings = {name for name in tokenizer_files if _is_settings_file(name)}
    return main == first and settings <= set(files) and files.items() <= tokenizer_files.items()


def _files_of(tokenizer: Tokenizer) -> dict[str, bytes]:
    """Returns the content of the tokenizer's files, under the names by which transformers finds them."""
    main, *others = tokenizer.files
    files = tokenizer.settings.portable_files()
    if merges := [path for path in others if path not in tokenizer.settings.files]:
        return files | {"vocab.json": main.read_bytes(), "merges.txt": merges[0].read_bytes()}
    if main.suffix.lower() == ".json":
        return files | {"tokenizer.json": main.read_bytes()}
    is_t5 = [tokenizer.vocabulary.get(token) for token in ("<pad>", "</s>", "<unk>")] == [0, 1, 2]
    return files | {"spiece.model" if is_t5 else "tokenizer.model": main.read_bytes()}


def _inherited_files(own: Tokenizer, new: Tokenizer) -> dict[str, bytes]:
    """Returns the files of the model's `own` tokenizer that the `new` one lacks, and that do not change its ids."""
    old_settings, new_settings = own.settings, new.settings
    is_alike = own.vocab_size == new.vocab_size and own.encode_batch(["a"]) == new.encode_batch(["a"])
    if is_alike and not new_settings.files and new.eos_id in (None, own.eos_id):
        return {name: data for name, data in _files_of(own).items() if name not in (*_MAIN_FILES, "merges.txt")}
    if new_settings.chat_templates():
        return {}
    return {template_file(name): text.encode() for name, text in old_settings.chat_templates().items()}


def _with_special_ids(settings: Mapping[str, Any], tokenizer: Tokenizer, same: set[int]) -> dict[str, Any]:
    """Returns the settings with the tokenizer's special ids, and the old ones that still mean the `same` token."""
    stops = [token for token in eos_ids(settings) if token in same]
    if tokenizer.eos_id is not None and tokenizer.eos_id not in stops:
        stops.insert(0, tokenizer.eos_id)
    bos, pad = (settings.get(key) if settings.get(key) in same else None for key in ("bos_token_id", "pad_token_id"))
    return dict(settings) | {
        "bos_token_id": bos if tokenizer.bos_id is None else tokenizer.bos_id,
        "eos_token_id": stops if len(stops) > 1 else next(iter(stops), None),
        "pad_token_id": pad,
    }
