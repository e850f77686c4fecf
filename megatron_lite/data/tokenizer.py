"""One interface to Hugging Face and SentencePiece tokenizers."""

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import sentencepiece
import tokenizers

from megatron_lite.config.data import GPT2_TYPE, SENTENCEPIECE_TYPES, TokenizerConfig
from megatron_lite.data.tokenizer_files import TokenizerSettings, find_main_file
from megatron_lite.errors import UserError, require

# Version 1 of the tokenizers library has another API than the 0.x that transformers installs.
_TOKENIZERS_1 = hasattr(tokenizers, "CompiledTokenizer")
# For a tokenizer.json whose settings do not name these tokens.
_USUAL_BOS = ("<s>", "<|begin_of_text|>", "<bos>")
_USUAL_EOS = ("</s>", "<|endoftext|>", "<|end_of_text|>", "<eos>")


Ids = list[int] | np.ndarray


class Tokenizer(Protocol):
    name: str  # by which it can be loaded again
    vocabulary: Mapping[str, int]
    vocab_size: int  # one more than the largest id, added tokens included
    bos_id: int | None
    eos_id: int | None
    files: list[Path]  # all that a checkpoint needs to carry

    def encode_batch(self, texts: Sequence[str], add_special_tokens: bool = True) -> list[list[int]]:
        """The ids of each text, with the special tokens that the tokenizer adds, neither cut nor padded."""

    def encode_bulk(self, texts: Sequence[str], add_special_tokens: bool = True) -> Sequence[Ids]:
        """The same ids, as arrays if the library has them: its lists can cost more than the encoding."""

    def decode(self, ids: Sequence[int], keep_special: bool = False) -> str:
        """The text, without ids that the tokenizer does not have."""


def load_tokenizer(name_or_path: str | Path) -> Tokenizer:
    """From a hub name, a folder, a tokenizer.json or a SentencePiece model."""
    return load_configured_tokenizer(TokenizerConfig(tokenizer=str(name_or_path)))


def load_configured_tokenizer(config: TokenizerConfig) -> Tokenizer:
    assert config.tokenizer is not None
    path = find_main_file(config.tokenizer, config.tokenizer_type)
    name = os.path.abspath(path) if os.path.exists(os.path.expanduser(config.tokenizer)) else config.tokenizer
    if config.merge_file or config.tokenizer_type == GPT2_TYPE or path.name == "vocab.json":
        merges = Path(config.merge_file).expanduser() if config.merge_file else path.with_name("merges.txt")
        require(merges.is_file(), f"The vocabulary {path} needs its merges, but {merges} is missing. See --merge-file.")
        return _HuggingFaceTokenizer(name, path, merges)
    if path.suffix.lower() == ".json" and config.tokenizer_type not in SENTENCEPIECE_TYPES:
        return _HuggingFaceTokenizer(name, path)
    return _SentencePieceTokenizer(name, path)


def encode_on_calling_thread() -> None:
    """Turns off the tokenizers library's own threads in this process, for a program that has its own workers."""
    if _TOKENIZERS_1:
        tokenizers.set_max_threads(1)
    else:
        os.environ["TOKENIZERS_PARALLELISM"] = "false"


def speed_hint(tokenizer: Tokenizer) -> str | None:
    if _TOKENIZERS_1 or not isinstance(tokenizer, _HuggingFaceTokenizer):
        return None
    return f"This ran on tokenizers {tokenizers.__version__}. Version 1 gives the same ids several times as fast."


class _HuggingFaceTokenizer:
    def __init__(self, name: str, path: Path, merges: Path | None = None) -> None:
        self._arguments = name, path, merges
        try:
            described = _gpt2_pipeline(path, merges) if merges else tokenizers.Tokenizer.from_file(str(path))
            self._backend = _whole_text_encoder(described)
        except Exception as error:  # version 0 of the library raises no narrower kind
            kind = "GPT-2 vocabulary" if merges else "tokenizer.json"
            raise UserError(f"Cannot read {path} as a {kind}: {error}. Check --tokenizer.") from None
        vocabulary = self._backend.get_vocab(with_added_tokens=True)
        settings = TokenizerSettings(path.parent)
        self.name = name
        self.vocabulary: Mapping[str, int] = vocabulary
        self.vocab_size = max(vocabulary.values(), default=-1) + 1
        self.bos_id = settings.special_id("bos", vocabulary, _only_one_of(_USUAL_BOS, vocabulary))
        self.eos_id = settings.special_id("eos", vocabulary, _only_one_of(_USUAL_EOS, vocabulary))
        self.files = [path, *([merges] if merges else []), *settings.files]

    def encode_batch(self, texts: Sequence[str], add_special_tokens: bool = True) -> list[list[int]]:
        return [encoding.ids for encoding in self._encode(texts, add_special_tokens)]

    def encode_bulk(self, texts: Sequence[str], add_special_tokens: bool = True) -> Sequence[Ids]:
        if not _TOKENIZERS_1:
            return self.encode_batch(texts, add_special_tokens)
        return [np.from_dlpack(encoding.ids_dlpack) for encoding in self._encode(texts, add_special_tokens)]

    def decode(self, ids: Sequence[int], keep_special: bool = False) -> str:
        return self._backend.decode(
            [int(token) for token in ids if token < self.vocab_size], skip_special_tokens=not keep_special
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self._arguments  # version 1's encoder cannot be pickled

    def _encode(self, texts: Sequence[str], add_special_tokens: bool) -> list[Any]:
        encode = self._backend.encode_batch if _TOKENIZERS_1 else self._backend.encode_batch_fast
        try:
            return encode(list(texts), add_special_tokens=add_special_tokens)
        except Exception as error:  # such as an unknown word, and no token for those
            raise UserError(f"--tokenizer {self.name} cannot encode this text: {error}. Choose another.") from None


class _SentencePieceTokenizer:
    def __init__(self, name: str, path: Path) -> None:
        try:
            # One thread: callers that want more run several batches at once.
            self._backend = sentencepiece.SentencePieceProcessor(model_file=str(path), num_threads=1)
        except (OSError, RuntimeError, ValueError):
            raise UserError(
                f"Cannot read {path} as a SentencePiece model. --tokenizer takes one of those, a tokenizer.json, "
                "a folder or a hub name."
            ) from None
        settings = TokenizerSettings(path.parent)
        self._piece_count = self._backend.get_piece_size()
        vocabulary = {self._backend.id_to_piece(piece): piece for piece in range(self._piece_count)}
        if not any("<extra_id_" in piece for piece in vocabulary):  # T5's count down from the end
            last = self._piece_count + settings.sentinel_count() - 1
            vocabulary |= {f"<extra_id_{number}>": last - number for number in range(settings.sentinel_count())}
        vocabulary |= settings.added_tokens()
        own_bos, own_eos = (own if own >= 0 else None for own in (self._backend.bos_id(), self._backend.eos_id()))
        self.name = name
        self.vocabulary: Mapping[str, int] = vocabulary
        self._spellings = {number: token for token, number in vocabulary.items()}
        self.vocab_size = max(vocabulary.values()) + 1
        self.bos_id = settings.special_id("bos", vocabulary, own_bos)
        self.eos_id = settings.special_id("eos", vocabulary, own_eos)
        self.files = [path, *settings.files]
        self._before = [self.bos_id] if settings.adds("bos") and self.bos_id is not None else []
        self._after = [self.eos_id] if settings.adds("eos") and self.eos_id is not None else []

    def encode_batch(self, texts: Sequence[str], add_special_tokens: bool = True) -> list[list[int]]:
        encoded = self._backend.encode(list(texts))
        return [self._before + ids + self._after for ids in encoded] if add_special_tokens else encoded

    def encode_bulk(self, texts: Sequence[str], add_special_tokens: bool = True) -> Sequence[Ids]:
        return self.encode_batch(texts, add_special_tokens)

    def decode(self, ids: Sequence[int], keep_special: bool = False) -> str:
        if keep_special:
            return "".join(self._spellings.get(token, "") for token in ids).replace("▁", " ").removeprefix(" ")
        return self._backend.decode([int(token) for token in ids if token < self._piece_count]) or ""


def _whole_text_encoder(described: Any) -> Any:
    """Drops the truncation and the padding that a tokenizer.json may have been saved with."""
    if _TOKENIZERS_1:
        described.truncation = described.padding = None
        return described.compile()
    described.no_truncation()
    described.no_padding()
    return described


def _gpt2_pipeline(vocabulary: Path, merges: Path) -> Any:
    """Described as a tokenizer.json, since the library's versions share that format but not their classes."""
    pairs = [line for line in merges.read_text("utf-8-sig").splitlines() if line and not line.startswith("#version")]
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    model = {"type": "BPE", "vocab": json.loads(vocabulary.read_bytes()), "merges": pairs}
    description = {"version": "1.0", "pre_tokenizer": byte_level, "model": model, "decoder": byte_level}
    return tokenizers.Tokenizer.from_str(json.dumps(description))


def _only_one_of(spellings: Sequence[str], vocabulary: Mapping[str, int]) -> int | None:
    """With two of the spellings in the vocabulary, a guess could be wrong."""
    found = [vocabulary[token] for token in spellings if token in vocabulary]
    return found[0] if len(found) == 1 else None
