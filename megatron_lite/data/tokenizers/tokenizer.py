"""The interface of tokenizers, and the choice of the library that reads one's files."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Protocol

import numpy as np

from megatron_lite.config.data import GPT2_TYPE, SENTENCEPIECE_TYPES, TokenizerConfig
from megatron_lite.data.tokenizers.files import QWEN_CLASS, TokenizerSettings, find_main_file
from megatron_lite.data.tokenizers.huggingface import HuggingFaceTokenizer
from megatron_lite.data.tokenizers.sentencepiece_model import SentencePieceTokenizer
from megatron_lite.data.tokenizers.tokenizer_json import Pipeline
from megatron_lite.utils.errors import require

Ids = list[int] | np.ndarray


class Tokenizer(Protocol):
    name: str  # by which it can be loaded again
    vocabulary: Mapping[str, int]
    vocab_size: int  # one more than the largest id, added tokens included
    bos_id: int | None
    eos_id: int | None
    files: list[Path]  # all that a checkpoint needs to carry
    settings: TokenizerSettings
    notices: list[str]  # about settings that conflict, or are not applied

    def encode_batch(self, texts: Sequence[str], add_special_tokens: bool = True) -> list[list[int]]:
        """Returns the ids of each text, with the special tokens that the tokenizer adds, neither cut nor padded."""

    def encode_bulk(self, texts: Sequence[str], add_special_tokens: bool = True) -> Sequence[Ids]:
        """Returns the ids of `encode_batch`, as arrays if the library has them, since its lists are slow to build."""

    def encode_chat(self, texts: Sequence[str]) -> list[list[int]]:
        """Returns the ids of rendered chats. The special tokens that they spell are kept, and none is added."""

    def decode(self, ids: Sequence[int], keep_special: bool = False) -> str:
        """Returns the text of the ids, leaving out any that the tokenizer does not have."""


def load_tokenizer(name_or_path: str | Path, *overrides: Path) -> Tokenizer:
    """Loads a hub name, a folder, a tokenizer.json or a SentencePiece model.

    `overrides` are folders whose settings win over those beside the tokenizer.
    """
    return load_configured_tokenizer(TokenizerConfig(tokenizer=str(name_or_path)), *overrides)


def load_configured_tokenizer(config: TokenizerConfig, *overrides: Path) -> Tokenizer:
    assert config.tokenizer is not None
    path = find_main_file(config.tokenizer, config.tokenizer_type)
    name = os.path.abspath(path) if os.path.exists(os.path.expanduser(config.tokenizer)) else config.tokenizer
    settings = TokenizerSettings(path.parent, *overrides)
    if config.merge_file or config.tokenizer_type == GPT2_TYPE or path.name == "vocab.json":
        merges = Path(config.merge_file).expanduser() if config.merge_file else path.with_name("merges.txt")
        require(merges.is_file(), f"The vocabulary {path} needs its merges, but {merges} is missing. See --merge-file.")
        require(
            config.tokenizer_type != GPT2_TYPE or settings.class_name != QWEN_CLASS,
            f"{path} is of a {QWEN_CLASS}, which splits text in another way than {GPT2_TYPE}. Drop --tokenizer-type.",
        )
        return HuggingFaceTokenizer(name, path, settings, merges)
    if path.suffix.lower() == ".json" and config.tokenizer_type not in SENTENCEPIECE_TYPES:
        return HuggingFaceTokenizer(name, path, settings)
    return SentencePieceTokenizer(name, path, settings)


def standalone_pipeline(tokenizer: Tokenizer) -> Pipeline:
    """Returns the content of a tokenizer.json that gives this tokenizer's ids, with no settings beside it."""
    assert isinstance(tokenizer, HuggingFaceTokenizer | SentencePieceTokenizer)
    return tokenizer.pipeline()
