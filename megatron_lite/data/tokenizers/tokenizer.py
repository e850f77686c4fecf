"""One interface to Hugging Face and SentencePiece tokenizers."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import sentencepiece
import tokenizers

from megatron_lite.config.data import GPT2_TYPE, SENTENCEPIECE_TYPES, TokenizerConfig
from megatron_lite.data.tokenizers import tokenizer_json
from megatron_lite.data.tokenizers.files import QWEN_CLASS, AddedToken, TokenizerSettings, find_main_file
from megatron_lite.data.tokenizers.tokenizer_json import Pipeline
from megatron_lite.utils.errors import UserError, require
from megatron_lite.utils.files import read_json

# Version 1 of the tokenizers library has another API than the 0.x that transformers installs.
_TOKENIZERS_1 = hasattr(tokenizers, "CompiledTokenizer")
# For a tokenizer.json whose settings do not name these tokens.
_USUAL_BOS = ("<s>", "<|begin_of_text|>", "<bos>")
_USUAL_EOS = ("</s>", "<|endoftext|>", "<|end_of_text|>", "<eos>")
_NO_DUMMY_PREFIX = b"\x1a\x02\x18\x00"  # normalizer_spec { add_dummy_prefix: false }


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
        return _HuggingFaceTokenizer(name, path, settings, merges)
    if path.suffix.lower() == ".json" and config.tokenizer_type not in SENTENCEPIECE_TYPES:
        return _HuggingFaceTokenizer(name, path, settings)
    return _SentencePieceTokenizer(name, path, settings)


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
    def __init__(self, name: str, path: Path, settings: TokenizerSettings, merges: Path | None = None) -> None:
        self._arguments = name, path, settings, merges
        self.settings = settings
        self._splits_special_tokens = bool(settings.switch("split_special_tokens"))
        try:
            self._backend = self._compile(self.pipeline())
        except Exception as error:  # version 0 of the library raises no narrower kind
            kind = "GPT-2 vocabulary" if merges else "tokenizer.json"
            reason = f"it lacks {error}" if isinstance(error, KeyError) else str(error).removesuffix(".")
            raise UserError(f"Cannot read {path} as a {kind}: {reason}. Check --tokenizer.") from None
        self.name = name
        self.vocabulary: Mapping[str, int] = self._backend.get_vocab(with_added_tokens=True)
        self.vocab_size = max(self.vocabulary.values(), default=-1) + 1
        self.files = [path, *([merges] if merges else []), *settings.files]

    def pipeline(self) -> Pipeline:
        """Returns a tokenizer.json that gives these ids without any settings. It is too large to keep in memory."""
        _, path, settings, merges = self._arguments
        stored = tokenizer_json.byte_level_pipeline(path, merges, settings) if merges else read_json(path)
        return self._complete(stored, settings)

    def encode_chat(self, texts: Sequence[str]) -> list[list[int]]:
        return [encoding.ids for encoding in self._encode(self._chat_backend, texts, add_special_tokens=False)]

    def encode_batch(self, texts: Sequence[str], add_special_tokens: bool = True) -> list[list[int]]:
        return [encoding.ids for encoding in self._encode(self._backend, texts, add_special_tokens)]

    def encode_bulk(self, texts: Sequence[str], add_special_tokens: bool = True) -> Sequence[Ids]:
        if not _TOKENIZERS_1:
            return self.encode_batch(texts, add_special_tokens)
        return [
            np.from_dlpack(encoding.ids_dlpack) for encoding in self._encode(self._backend, texts, add_special_tokens)
        ]

    def decode(self, ids: Sequence[int], keep_special: bool = False) -> str:
        return self._backend.decode(
            [int(token) for token in ids if token < self.vocab_size], skip_special_tokens=not keep_special
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self._arguments  # version 1's encoder cannot be pickled

    @cached_property
    def _chat_backend(self) -> Any:
        """Returns the encoder for chats, which also finds a BOS or EOS that no file declares as a special token."""
        if not self._undeclared:
            return self._backend
        tokenizer_json.add_tokens(pipeline := self.pipeline(), self._undeclared)
        return self._compile(pipeline)

    def _compile(self, pipeline: Pipeline) -> Any:
        """Drops the truncation and the padding that a tokenizer.json may have been saved with."""
        whole = json.dumps(pipeline | {"truncation": None, "padding": None})
        backend: Any = tokenizers.Tokenizer.from_str(whole)
        if _TOKENIZERS_1:
            return backend.compile()
        backend.encode_special_tokens = self._splits_special_tokens
        return backend

    def _complete(self, pipeline: Pipeline, settings: TokenizerSettings) -> Pipeline:
        """Applies the settings, and finds BOS and EOS on the way."""
        added = {token["content"]: token["id"] for token in pipeline.get("added_tokens") or ()}
        tokens = settings.added_tokens(tokenizer_json.vocabulary_of(pipeline), added)
        self.notices = tokenizer_json.add_tokens(pipeline, tokens)
        tokenizer_json.set_prefix_space(pipeline, settings)
        vocabulary, (before, after) = tokenizer_json.vocabulary_of(pipeline), tokenizer_json.surrounding_ids(pipeline)
        special = {token["id"] for token in pipeline.get("added_tokens") or () if token["special"]}

        def find(role: str, candidates: Sequence[int]) -> int | None:
            candidates = candidates or [token for token in settings.model_ids(role) if token in special]
            return settings.special_id(role, vocabulary, next(iter(candidates), None))

        self.bos_id = find("bos", before or _only_one_of(_USUAL_BOS, vocabulary))
        self.eos_id = find("eos", _only_one_of(_USUAL_EOS, vocabulary) or after[-1:])
        undeclared = {self.bos_id, self.eos_id} - {token["id"] for token in pipeline.get("added_tokens") or ()}
        self._undeclared = [AddedToken(number, token) for token, number in vocabulary.items() if number in undeclared]
        self.notices += tokenizer_json.add_bos_and_eos(pipeline, settings, self.bos_id, self.eos_id)
        self.notices += settings.notices(vocabulary, adds_bos=bool(before))
        return pipeline

    def _encode(self, backend: Any, texts: Sequence[str], add_special_tokens: bool) -> list[Any]:
        try:
            if _TOKENIZERS_1:
                return backend.encode_batch(
                    list(texts),
                    add_special_tokens=add_special_tokens,
                    encode_special_tokens=self._splits_special_tokens,
                )
            return backend.encode_batch_fast(list(texts), add_special_tokens=add_special_tokens)
        except Exception as error:  # such as an unknown word, and no token for those
            raise UserError(f"--tokenizer {self.name} cannot encode this text: {error}. Choose another.") from None


class _SentencePieceTokenizer:
    def __init__(self, name: str, path: Path, settings: TokenizerSettings) -> None:
        self._arguments = name, path, settings
        self.settings = settings
        self._backend = backend = _open_pieces(path, has_prefix=settings.switch("add_prefix_space") is not False)
        # The text after an added token begins with a space of its own only in transformers' older way.
        self._after_token = backend if settings.switch("legacy") is not False else _open_pieces(path, has_prefix=False)
        self._drops_spaces = backend.encode(" a") == backend.encode("a")
        self._piece_count = backend.get_piece_size()
        vocabulary = {backend.id_to_piece(piece): piece for piece in range(self._piece_count)}
        if not any("<extra_id_" in piece for piece in vocabulary):  # T5's count down from the end
            last = self._piece_count + settings.sentinel_count() - 1
            vocabulary |= {f"<extra_id_{number}>": last - number for number in range(settings.sentinel_count())}
        added = {name: AddedToken(n, name) for name, n in vocabulary.items() if name.startswith("<extra_id_")}
        added |= {token.content: token for token in settings.added_tokens(vocabulary, {})}
        vocabulary |= {content: token.id for content, token in added.items()}
        own_bos, own_eos = (own if own >= 0 else None for own in (backend.bos_id(), backend.eos_id()))
        self.name = name
        self.vocabulary: Mapping[str, int] = vocabulary
        self._spellings = {number: token for token, number in vocabulary.items()}
        self.vocab_size = max(vocabulary.values()) + 1
        self.bos_id = settings.special_id("bos", vocabulary, own_bos)
        self.eos_id = settings.special_id("eos", vocabulary, own_eos)
        self.files = [path, *settings.files]
        self.notices = settings.notices(vocabulary, adds_bos=False)
        self._before = [self.bos_id] if settings.adds("bos") and self.bos_id is not None else []
        self._after = [self.eos_id] if settings.adds("eos") and self.eos_id is not None else []
        # In plain text, the model's own <unk>, <s>, </s> and <pad> are text, as they are to sentencepiece.
        own = (backend.unk_id(), backend.bos_id(), backend.eos_id(), backend.pad_id())
        controls = (piece for piece in range(self._piece_count) if backend.is_control(piece))
        self._added = {self._spellings[n]: AddedToken(n, self._spellings[n]) for n in controls if n in self._spellings}
        self._added |= {content: token for content, token in added.items() if token.id != backend.unk_id()}
        whole = [
            each for each in self._added.values() if not (each.special and settings.switch("split_special_tokens"))
        ]
        self._in_chats = _finder(whole)
        self._in_text = _finder([token for token in whole if token.content in added and token.id not in own])

    def pipeline(self) -> Pipeline:
        """Returns a tokenizer.json that gives the ids of `encode_chat`, with the BOS and EOS of `encode_batch`."""
        from megatron_lite.data.tokenizers.sentencepiece_json import convert_pieces  # only an export needs protobuf

        pipeline = convert_pieces(
            self._backend.serialized_model_proto(), list(self._added.values()), self._after_token is self._backend
        )
        tokenizer_json.surround(pipeline, self._before, self._after)
        return pipeline

    def encode_batch(self, texts: Sequence[str], add_special_tokens: bool = True) -> list[list[int]]:
        encoded = self._encode(texts, self._in_text)
        return [self._before + ids + self._after for ids in encoded] if add_special_tokens else encoded

    def encode_bulk(self, texts: Sequence[str], add_special_tokens: bool = True) -> Sequence[Ids]:
        return self.encode_batch(texts, add_special_tokens)

    def encode_chat(self, texts: Sequence[str]) -> list[list[int]]:
        return self._encode(texts, self._in_chats)

    def decode(self, ids: Sequence[int], keep_special: bool = False) -> str:
        if keep_special:
            return "".join(self._spellings.get(token, "") for token in ids).replace("▁", " ").removeprefix(" ")
        pieces = []
        for token in ids:
            added = self._added.get(spelling := self._spellings.get(token, ""))
            if spelling and not (added and added.special):
                pieces.append(spelling)
        return self._backend.decode_pieces(pieces) or ""

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self._arguments

    def _encode(self, texts: Sequence[str], finder: re.Pattern[str] | None) -> list[list[int]]:
        if finder is None:
            return self._backend.encode(list(texts))
        return [self._encode_around_tokens(text, finder) for text in texts]

    def _encode_around_tokens(self, text: str, finder: re.Pattern[str]) -> list[int]:
        parts = finder.split(text)  # texts and tokens in turn
        ids: list[int] = []
        before = None
        for part, after in zip(parts[::2], [*map(self._added.get, parts[1::2]), None], strict=True):
            part = part.lstrip() if before and before.rstrip else part
            part = part.rstrip() if after and after.lstrip else part
            # A model that drops a leading space marks the word's start with its prefix.
            has_prefix = before is None or (self._drops_spaces and part[:1].isspace())
            ids += (self._backend if has_prefix else self._after_token).encode(part)
            ids += [after.id] if after else []
            before = after
        return ids


def standalone_pipeline(tokenizer: Tokenizer) -> Pipeline:
    """Returns the content of a tokenizer.json that gives this tokenizer's ids, with no settings beside it."""
    assert isinstance(tokenizer, _HuggingFaceTokenizer | _SentencePieceTokenizer)
    return tokenizer.pipeline()


def _open_pieces(path: Path, has_prefix: bool) -> Any:
    try:
        # One thread: callers that want more run several batches at once.
        backend = sentencepiece.SentencePieceProcessor(model_file=str(path), num_threads=1)
    except (OSError, RuntimeError, ValueError):
        raise UserError(
            f"Cannot read {path} as a SentencePiece model. --tokenizer takes one of those, a tokenizer.json, "
            "a folder or a hub name."
        ) from None
    if has_prefix:
        return backend
    # A model is a protobuf message, where a later field overrides an earlier one.
    return sentencepiece.SentencePieceProcessor(
        model_proto=backend.serialized_model_proto() + _NO_DUMMY_PREFIX, num_threads=1
    )


def _finder(tokens: Sequence[AddedToken]) -> re.Pattern[str] | None:
    """Returns a pattern that finds these tokens in a text, and prefers the longest of those that start together."""
    patterns = [
        rf"(?<!\w){re.escape(token.content)}(?!\w)" if token.single_word else re.escape(token.content)
        for token in sorted(tokens, key=lambda token: -len(token.content))
    ]
    return re.compile(f"({'|'.join(patterns)})") if patterns else None


def _only_one_of(spellings: Sequence[str], vocabulary: Mapping[str, int]) -> list[int]:
    """Returns the id of the one spelling that the vocabulary has, or no id if it has several or none."""
    found = [vocabulary[token] for token in spellings if token in vocabulary]
    return found if len(found) == 1 else []
