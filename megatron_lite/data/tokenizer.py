"""One interface to Hugging Face and SentencePiece tokenizers, and finding their files."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

import sentencepiece
import tokenizers

from megatron_lite.config.data import GPT2_TYPE, SENTENCEPIECE_TYPES, TokenizerConfig
from megatron_lite.errors import UserError, require
from megatron_lite.hub import resolve_folder

# Files that describe a tokenizer beside them. Where two disagree, the later one counts.
_SETTINGS_FILES = ("special_tokens_map.json", "tokenizer_config.json")
_COMPANION_FILES = (*_SETTINGS_FILES, "added_tokens.json", "chat_template.jinja")
# The file that holds the tokenizer in a folder, in order of preference.
_MAIN_FILES = ("tokenizer.json", "tokenizer.model", "*.model", "vocab.json")
# For a tokenizer.json that comes without settings.
_USUAL_SPELLINGS = {
    "bos_token": ("<s>", "<|begin_of_text|>", "<bos>"),
    "eos_token": ("</s>", "<|endoftext|>", "<|end_of_text|>", "<eos>"),
}


class Tokenizer(Protocol):
    vocab_size: int  # one more than the largest id, added tokens included
    bos_id: int | None
    eos_id: int | None
    files: list[Path]  # copied into one folder, they load as the same tokenizer

    def encode_batch(self, texts: Sequence[str]) -> list[list[int]]:
        """The ids of each text, with the special tokens that the tokenizer adds, neither cut nor padded."""

    def decode(self, ids: Sequence[int]) -> str:
        """The text, without special tokens."""


def load_tokenizer(name_or_path: str | Path) -> Tokenizer:
    """From a hub name, a folder, a tokenizer.json or a SentencePiece model."""
    return load_configured_tokenizer(TokenizerConfig(tokenizer=str(name_or_path)))


def load_configured_tokenizer(config: TokenizerConfig) -> Tokenizer:
    assert config.tokenizer is not None
    path = _find_main_file(config.tokenizer, config.tokenizer_type)
    if config.merge_file or config.tokenizer_type == GPT2_TYPE or path.name == "vocab.json":
        merges = Path(config.merge_file).expanduser() if config.merge_file else path.with_name("merges.txt")
        require(merges.is_file(), f"The vocabulary {path} needs its merges, but {merges} is missing. See --merge-file.")
        return _HuggingFaceTokenizer(path, merges)
    if path.suffix.lower() == ".json" and config.tokenizer_type not in SENTENCEPIECE_TYPES:
        return _HuggingFaceTokenizer(path)
    return _SentencePieceTokenizer(path)


class _HuggingFaceTokenizer:
    def __init__(self, path: Path, merges: Path | None = None) -> None:
        try:
            self._backend = _gpt2_backend(path, merges) if merges else tokenizers.Tokenizer.from_file(str(path))
        except Exception as error:  # the library raises no narrower kind
            kind = "GPT-2 vocabulary" if merges else "tokenizer.json"
            raise UserError(f"Cannot read {path} as a {kind}: {error}. Check --tokenizer.") from None
        self._backend.no_truncation()
        self._backend.no_padding()
        vocabulary = self._backend.get_vocab(with_added_tokens=True)
        settings = _read_settings(path.parent)
        self.vocab_size = max(vocabulary.values(), default=-1) + 1
        self.bos_id = _special_id("bos_token", settings, vocabulary)
        self.eos_id = _special_id("eos_token", settings, vocabulary)
        self.files = [path, *([merges] if merges else []), *_companions(path)]

    def encode_batch(self, texts: Sequence[str]) -> list[list[int]]:
        return [encoding.ids for encoding in self._backend.encode_batch_fast(list(texts))]

    def decode(self, ids: Sequence[int]) -> str:
        return self._backend.decode([int(token) for token in ids])


class _SentencePieceTokenizer:
    def __init__(self, path: Path) -> None:
        try:
            # One thread: callers that want more run several batches at once.
            self._backend = sentencepiece.SentencePieceProcessor(model_file=str(path), num_threads=1)
        except (OSError, RuntimeError):
            raise UserError(
                f"Cannot read {path} as a SentencePiece model. --tokenizer takes one of those, a tokenizer.json, "
                "a folder or a hub name."
            ) from None
        settings = _read_settings(path.parent)
        self._piece_count = self._backend.get_piece_size()
        vocabulary = {self._backend.id_to_piece(piece): piece for piece in range(self._piece_count)}
        vocabulary |= _added_tokens(path.parent, settings)
        self.vocab_size = max(vocabulary.values()) + 1
        self.bos_id = self._special_id("bos_token", settings, vocabulary, self._backend.bos_id())
        self.eos_id = self._special_id("eos_token", settings, vocabulary, self._backend.eos_id())
        self.files = [path, *_companions(path)]
        self._before = [self.bos_id] if settings.get("add_bos_token") and self.bos_id is not None else []
        self._after = [self.eos_id] if settings.get("add_eos_token") and self.eos_id is not None else []

    def encode_batch(self, texts: Sequence[str]) -> list[list[int]]:
        return [self._before + ids + self._after for ids in self._backend.encode(list(texts))]

    def decode(self, ids: Sequence[int]) -> str:
        return self._backend.decode([int(token) for token in ids if token < self._piece_count]) or ""

    @staticmethod
    def _special_id(role: str, settings: dict[str, Any], vocabulary: dict[str, int], own_id: int) -> int | None:
        if settings.get(role):
            return _special_id(role, settings, vocabulary)
        return own_id if own_id >= 0 else None


def _find_main_file(name_or_path: str, tokenizer_type: str | None) -> Path:
    path = Path(os.path.expanduser(name_or_path))
    if os.path.isfile(path):
        return path
    require(
        path.suffix not in (".json", ".model") or os.path.isdir(path),
        f"--tokenizer {name_or_path}: there is no such file (looked for {os.path.abspath(path)}).",
    )
    folder = resolve_folder(name_or_path, (*_MAIN_FILES, "merges.txt", *_COMPANION_FILES), "--tokenizer")
    wanted = [pattern for pattern in _MAIN_FILES if _suits(pattern, tokenizer_type)]
    for pattern in wanted:
        if found := sorted(folder.glob(pattern)):
            names = ", ".join(file.name for file in found)
            require(len(found) == 1, f"--tokenizer {name_or_path} holds {names}. Give the path of the one to use.")
            return found[0]
    raise UserError(f"--tokenizer {name_or_path} holds no tokenizer: it has none of {', '.join(wanted)}.")


def _suits(file_name: str, tokenizer_type: str | None) -> bool:
    if tokenizer_type in SENTENCEPIECE_TYPES:
        return file_name.endswith(".model")
    return tokenizer_type != GPT2_TYPE or file_name == "vocab.json"


def _gpt2_backend(vocabulary: Path, merges: Path) -> Any:
    backend = tokenizers.Tokenizer(tokenizers.models.BPE.from_file(str(vocabulary), str(merges)))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    return backend


def _companions(path: Path) -> list[Path]:
    return [path.with_name(name) for name in _COMPANION_FILES if path.with_name(name).is_file()]


def _read_settings(folder: Path) -> dict[str, Any]:
    return {key: value for name in _SETTINGS_FILES for key, value in _read_json(folder / name).items()}


def _read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes()) if path.exists() else {}
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read the tokenizer's {path}: {error}. Mend the file or copy it again.") from None
    require(isinstance(content, dict), f"The tokenizer's {path} must hold a JSON object.")
    return content


def _added_tokens(folder: Path, settings: dict[str, Any]) -> dict[str, int]:
    listed = {token["content"]: int(number) for number, token in settings.get("added_tokens_decoder", {}).items()}
    return _read_json(folder / "added_tokens.json") | listed


def _special_id(role: str, settings: dict[str, Any], vocabulary: dict[str, int]) -> int | None:
    if role in settings:
        token = settings[role]
        return vocabulary.get(token.get("content", "") if isinstance(token, dict) else token)
    # With two of the usual spellings in the vocabulary, a guess could be wrong.
    candidates = [vocabulary[token] for token in _USUAL_SPELLINGS[role] if token in vocabulary]
    return candidates[0] if len(candidates) == 1 else None
