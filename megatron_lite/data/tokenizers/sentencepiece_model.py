"""A tokenizer that runs on the sentencepiece library."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import sentencepiece

from megatron_lite.data.tokenizers import tokenizer_json
from megatron_lite.data.tokenizers.files import AddedToken, TokenizerSettings
from megatron_lite.data.tokenizers.tokenizer_json import Pipeline
from megatron_lite.utils.errors import UserError

_NO_DUMMY_PREFIX = b"\x1a\x02\x18\x00"  # normalizer_spec { add_dummy_prefix: false }


class SentencePieceTokenizer:
    """Reads a SentencePiece model, and adds the tokens that the settings beside it name."""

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

    def encode_bulk(self, texts: Sequence[str], add_special_tokens: bool = True) -> list[list[int]]:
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
