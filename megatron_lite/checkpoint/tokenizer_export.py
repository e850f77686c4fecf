"""Writes a model's tokenizer and generation settings so that transformers 4 and 5 use the ids of training."""

import json
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from megatron_lite.checkpoint.files import write_file
from megatron_lite.checkpoint.generation_config import GENERATION_FILE, SPECIAL_ID_KEYS, eos_ids
from megatron_lite.checkpoint.stored_model import StoredModel
from megatron_lite.checkpoint.tokenizer_files import generation_settings, has_tokenizer, json_bytes, stop_ids
from megatron_lite.data.tokenizers import tokenizer_json
from megatron_lite.data.tokenizers.files import QWEN_CLASS
from megatron_lite.data.tokenizers.tokenizer import Tokenizer, load_tokenizer, standalone_pipeline
from megatron_lite.data.tokenizers.tokenizer_json import Pipeline
from megatron_lite.utils.errors import UserError

# The only class that both versions know and that takes tokenizer.json as it is. The others rebuild it, or need files.
_PLAIN_CLASS = "PreTrainedTokenizerFast"
# tokenizer.json and tokenizer_config.json take over what these say.
_ABSORBED_FILES = ("special_tokens_map.json", "added_tokens.json")
_ABSORBED_KEYS = (
    *("auto_map", "fix_mistral_regex", "from_slow", "backend"),
    *("tokenizer_file", "vocab_file", "merges_file", "special_tokens_map_file"),
    *("additional_special_tokens", "extra_special_tokens", "model_specific_special_tokens"),
)
_LISTED_TOKENS = 4
_QWEN_SPLIT = r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|"  # part of the pattern, which tells it from Llama 3's


def write_tokenizer_files(folder: Path, stored: StoredModel, config: Mapping[str, Any]) -> list[str]:
    """Writes the tokenizer and generation_config.json of the model whose config.json is `config`. Returns notices."""
    for name, content in stored.tokenizer_files.items():
        write_file(folder / name, [content])
    tokenizer, notices = None, []
    try:
        if has_tokenizer(stored.tokenizer_files):
            tokenizer = load_tokenizer(folder)
            notices = _rewrite_tokenizer(folder, tokenizer, config)
    except UserError as error:
        reason = str(error).replace(f"{folder}/", "").removesuffix(".")
        notices = [f"The tokenizer is copied as it is, and transformers may give other ids with it: {reason}."]
    # transformers takes the stop tokens from this file alone.
    settings = {key: config[key] for key in SPECIAL_ID_KEYS if config.get(key) is not None}
    settings |= {key: value for key, value in generation_settings(stored.tokenizer_files).items() if value is not None}
    if missing := stop_ids(stored.record, stored.tokenizer_files, tokenizer) - set(eos_ids(settings)):
        stops = [*eos_ids(settings), *sorted(missing)]
        settings["eos_token_id"] = stops if len(stops) > 1 else stops[0]
    if "decoder_start_token_id" in config:
        settings["decoder_start_token_id"] = config["decoder_start_token_id"]
    _update(folder / GENERATION_FILE, settings, json_bytes(settings))
    return notices


def _rewrite_tokenizer(folder: Path, tokenizer: Tokenizer, config: Mapping[str, Any]) -> list[str]:
    settings, pipeline = tokenizer.settings, standalone_pipeline(tokenizer)
    before, after = tokenizer_json.surrounding_ids(pipeline)
    if config.get("is_encoder_decoder") and not after and tokenizer.eos_id is not None:  # a T5's source ends with it
        tokenizer_json.surround(pipeline, before, after := [tokenizer.eos_id])
    spellings: dict[int | None, str] = {number: token for token, number in tokenizer.vocabulary.items()}
    roles: dict[str, str | None] = dict.fromkeys(settings.special_tokens())
    roles |= {key: token for key, token in settings.special_tokens().items() if token in tokenizer.vocabulary}
    roles |= {"bos_token": spellings.get(tokenizer.bos_id), "eos_token": spellings.get(tokenizer.eos_id)}
    if "pad_token" not in roles and (config.get("is_encoder_decoder") or config.get("pad_token_id") is not None):
        roles["pad_token"] = spellings.get(config.get("pad_token_id"))
    # transformers finds every token that the settings name in a text. In training, only these were.
    found = {token["content"] for token in pipeline.get("added_tokens") or ()}
    found |= {roles["bos_token"], roles["eos_token"]}
    chat_only = _chat_only_tokens(tokenizer, found)  # before the files that the tokenizer reads are rewritten
    dropped = [key for key, token in settings.special_tokens().items() if token not in found]
    values = {key: value for key, value in settings.values.items() if key not in _ABSORBED_KEYS}
    values |= {key: token if token in found else None for key, token in roles.items()}
    values["added_tokens_decoder"] = {
        str(token["id"]): {key: value for key, value in token.items() if key != "id"}
        for token in pipeline.get("added_tokens") or ()
    }
    if listed := [token for token in settings.listed_special_tokens() if token in found]:
        values["additional_special_tokens"] = listed
    if extra := {key: values[key] for key in settings.values.get("extra_special_tokens") or () if key in roles}:
        values["extra_special_tokens"] = extra
    pre_tokenizer, is_qwen = pipeline.get("pre_tokenizer") or {}, _is_qwen(pipeline)
    values |= {
        "tokenizer_class": QWEN_CLASS if is_qwen and settings.class_name == QWEN_CLASS else _PLAIN_CLASS,
        "add_bos_token": tokenizer.bos_id in before,
        "add_eos_token": tokenizer.eos_id in after,
        "model_input_names": ["input_ids", "attention_mask"],  # or it makes token_type_ids, which generate refuses
    }
    if "add_prefix_space" in pre_tokenizer:  # transformers 4 overwrites it with this setting, or with false
        values["add_prefix_space"] = pre_tokenizer["add_prefix_space"]
    if settings.class_name == "LlamaTokenizer":
        values.setdefault("padding_side", "left")
    _update(
        folder / "tokenizer.json", pipeline, json.dumps(pipeline, ensure_ascii=False, separators=(",", ":")).encode()
    )
    _update(folder / "tokenizer_config.json", values, json_bytes(values))
    for name in _ABSORBED_FILES:
        (folder / name).unlink(missing_ok=True)
    notices = []
    if dropped:
        notices.append(f"The tokenizer has no {' or '.join(dropped)} any more, as training took it for plain text.")
    if chat_only:
        more = f" and {len(chat_only) - _LISTED_TOKENS:,} more" if len(chat_only) > _LISTED_TOKENS else ""
        notices.append(
            f"Outside chats, training took {', '.join(map(repr, chat_only[:_LISTED_TOKENS]))}{more} for plain text. "
            "The export takes them for special tokens in any text, so a text that spells one gets other ids."
        )
    if config["model_type"] == "qwen2" and not is_qwen:
        notices.append(
            "For a qwen2 model, AutoTokenizer of transformers 5 splits text in Qwen's way, which gives other ids than "
            f"this tokenizer. Open it with {_PLAIN_CLASS}.from_pretrained."
        )
    return notices


def _chat_only_tokens(tokenizer: Tokenizer, exported: Collection[str | None]) -> list[str]:
    """Returns the `exported` special tokens that training finds only in chats, which tokenizer.json cannot express."""
    tokens = [token for token in tokenizer.vocabulary if token in exported]
    tokens.sort(key=tokenizer.vocabulary.__getitem__)
    in_text, in_chats = tokenizer.encode_batch(tokens, add_special_tokens=False), tokenizer.encode_chat(tokens)
    return [token for token, plain, chat in zip(tokens, in_text, in_chats, strict=True) if plain != chat]


def _is_qwen(pipeline: Pipeline) -> bool:
    patterns = (
        step.get("pattern", {}).get("Regex", "") for step in tokenizer_json.steps(pipeline.get("pre_tokenizer"))
    )
    return pipeline.get("normalizer") == {"type": "NFC"} and any(_QWEN_SPLIT in pattern for pattern in patterns)


def _update(path: Path, values: Mapping[str, Any], content: bytes) -> None:
    """Writes `content`, unless the file holds these `values` already in UTF-8, which transformers needs."""
    try:
        is_current = json.loads(path.read_text("utf-8")) == values
    except (FileNotFoundError, ValueError):
        is_current = False
    if not is_current:
        write_file(path, [content])
