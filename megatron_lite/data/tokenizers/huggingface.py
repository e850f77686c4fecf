"""A tokenizer that runs on Hugging Face's tokenizers library, version 0 or 1."""

import json
import os
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers

from megatron_lite.data.tokenizers import tokenizer_json
from megatron_lite.data.tokenizers.files import AddedToken, TokenizerSettings
from megatron_lite.data.tokenizers.tokenizer_json import Pipeline
from megatron_lite.utils.errors import UserError
from megatron_lite.utils.files import read_json

# Version 1 of the tokenizers library has another API than the 0.x that transformers installs.
_TOKENIZERS_1 = hasattr(tokenizers, "CompiledTokenizer")
# For a tokenizer.json whose settings do not name these tokens.
_USUAL_BOS = ("<s>", "<|begin_of_text|>", "<bos>")
_USUAL_EOS = ("</s>", "<|endoftext|>", "<|end_of_text|>", "<eos>")


class HuggingFaceTokenizer:
    """Reads a tokenizer.json, or a vocab.json with its `merges`."""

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

    def encode_bulk(self, texts: Sequence[str], add_special_tokens: bool = True) -> Sequence[list[int] | np.ndarray]:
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


def encode_on_calling_thread() -> None:
    """Turns off the tokenizers library's own threads in this process, for a program that has its own workers."""
    if _TOKENIZERS_1:
        tokenizers.set_max_threads(1)
    else:
        os.environ["TOKENIZERS_PARALLELISM"] = "false"


def speed_hint(tokenizer: object) -> str | None:
    """Returns a notice if a newer tokenizers library would run this tokenizer faster."""
    if _TOKENIZERS_1 or not isinstance(tokenizer, HuggingFaceTokenizer):
        return None
    return f"This ran on tokenizers {tokenizers.__version__}. Version 1 gives the same ids several times as fast."


def _only_one_of(spellings: Sequence[str], vocabulary: Mapping[str, int]) -> list[int]:
    """Returns the id of the one spelling that the vocabulary has, or no id if it has several or none."""
    found = [vocabulary[token] for token in spellings if token in vocabulary]
    return found if len(found) == 1 else []
