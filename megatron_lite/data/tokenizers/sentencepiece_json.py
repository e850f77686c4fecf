"""A SentencePiece model as a tokenizer.json that gives the same ids, which transformers' own conversions do not."""

import base64
from collections.abc import Sequence
from dataclasses import replace
from itertools import compress
from typing import Any

from sentencepiece.sentencepiece_model_pb2 import ModelProto, TrainerSpec

from megatron_lite.data.tokenizers.files import AddedToken
from megatron_lite.data.tokenizers.tokenizer_json import Pipeline, add_tokens
from megatron_lite.utils.errors import require

_SPACE = "▁"
_PIECE = ModelProto.SentencePiece


def convert_pieces(serialized: bytes, added: Sequence[AddedToken], prefixes_every_part: bool) -> Pipeline:
    """Returns the tokenizer.json of a serialized SentencePiece model.

    Unless it `prefixes_every_part` between `added` tokens, only the start of a text gets the model's prefix.
    """
    proto = ModelProto.FromString(serialized)
    trainer, rules = proto.trainer_spec, proto.normalizer_spec
    require(trainer.model_type in (TrainerSpec.BPE, TrainerSpec.UNIGRAM), "its model is neither a BPE nor a unigram")
    require(not trainer.treat_whitespace_as_suffix, "its model has treat_whitespace_as_suffix")
    spellings = [piece.piece for piece in proto.pieces]
    for token in added:
        if token.id < len(spellings):  # settings can rename a piece
            spellings[token.id] = token.content
    normalizers: list[Pipeline] = []
    pre_tokenizers: list[Pipeline] = []
    if rules.precompiled_charsmap:
        table = base64.b64encode(rules.precompiled_charsmap).decode()
        normalizers.append({"type": "Precompiled", "precompiled_charsmap": table})
    is_first_only = rules.add_dummy_prefix and not prefixes_every_part
    if rules.remove_extra_whitespaces:
        normalizers.append(_replace(r" +\z|(?<= ) +" if is_first_only else r"\A +| +\z|(?<= ) +", ""))
    elif is_first_only:
        # Metaspace adds no prefix to a text that starts with a space. The normalizer does, and it sees the whole text
        # if the added tokens are looked for after it.
        normalizers.append(_replace(r"\A ", "  "))
    added = [replace(token, normalized=is_first_only and not rules.remove_extra_whitespaces) for token in added]
    if is_first_only:
        pre_tokenizers.append({"type": "Metaspace", "replacement": _SPACE, "prepend_scheme": "first", "split": False})
    else:
        normalizers += [{"type": "Prepend", "prepend": _SPACE}] if rules.add_dummy_prefix else []
        normalizers.append({"type": "Replace", "pattern": {"String": " "}, "content": _SPACE})
    whole = sorted((piece.piece for piece in proto.pieces if piece.type == _PIECE.USER_DEFINED), key=len, reverse=True)
    if whole:
        pre_tokenizers.append(_split([_escaped(piece) for piece in whole], "Isolated"))
    is_bpe = trainer.model_type == TrainerSpec.BPE
    if not is_bpe and (cuts := _cuts_in_reserved_pieces(proto)):
        pre_tokenizers.append(_split(cuts, "MergedWithPrevious"))
    decoders: list[Pipeline] = [{"type": "Replace", "pattern": {"String": _SPACE}, "content": " "}]
    decoders += [{"type": "ByteFallback"}, {"type": "Fuse"}]
    decoders += [{"type": "Strip", "content": " ", "start": 1, "stop": 0}] if rules.add_dummy_prefix else []
    pipeline: Pipeline = {
        "version": "1.0",
        "added_tokens": [],
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": pre_tokenizers} if pre_tokenizers else None,
        "model": _bpe(proto, spellings) | {"ignore_merges": bool(whole)} if is_bpe else _unigram(proto, spellings),
        "decoder": {"type": "Sequence", "decoders": decoders},
    }
    misplaced = add_tokens(pipeline, sorted(added, key=lambda token: token.id))
    require(not misplaced, "the ids of its added tokens have gaps")
    return pipeline


def _replace(pattern: str, content: str) -> Pipeline:
    return {"type": "Replace", "pattern": {"Regex": pattern}, "content": content}


def _split(patterns: Sequence[str], behavior: str) -> Pipeline:
    return {"type": "Split", "pattern": {"Regex": "|".join(patterns)}, "behavior": behavior, "invert": False}


def _escaped(text: str) -> str:
    return "".join(rf"\x{{{ord(letter):x}}}" for letter in text)


def _cuts_in_reserved_pieces(proto: Any) -> list[str]:
    """Returns patterns that split text such as <unk> or <0x0A>, which sentencepiece never takes for that piece."""
    is_text = [piece.type in (_PIECE.NORMAL, _PIECE.USER_DEFINED) for piece in proto.pieces]
    text = "\0".join(piece.piece for piece in compress(proto.pieces, is_text))
    cuts = []
    for name in (piece.piece for piece, is_plain in zip(proto.pieces, is_text, strict=True) if not is_plain):
        if place := next((place for place in range(1, len(name)) if name[place - 1 : place + 1] not in text), 0):
            cuts.append(f"{_escaped(name[:place])}(?={_escaped(name[place:])})")
    return cuts


def _bpe(proto: Any, spellings: Sequence[str]) -> Pipeline:
    """Returns a BPE model that merges as sentencepiece does: the best piece first, and of equals the leftmost."""
    pieces = zip(proto.pieces, spellings, strict=True)
    scores = {name: piece.score for piece, name in pieces if piece.type == _PIECE.NORMAL and piece.piece == name}
    cuts = ((name[:place], name[place:]) for name in scores for place in range(1, len(name)))
    merges = [[left, right] for left, right in cuts if left in scores and right in scores]
    # Llama's runs of spaces have equal scores. Growing the longer left part first keeps to the leftmost.
    merges.sort(key=lambda pair: (-scores["".join(pair)], -len(pair[0])))
    return {
        "type": "BPE",
        "vocab": {name: number for number, name in enumerate(spellings)},
        "merges": merges,
        "unk_token": spellings[_unknown_id(proto)],
        "fuse_unk": True,
        "byte_fallback": proto.trainer_spec.byte_fallback,
    }


def _unigram(proto: Any, spellings: Sequence[str]) -> Pipeline:
    vocabulary = [[name, piece.score] for piece, name in zip(proto.pieces, spellings, strict=True)]
    fallback = proto.trainer_spec.byte_fallback
    return {"type": "Unigram", "vocab": vocabulary, "unk_id": _unknown_id(proto), "byte_fallback": fallback}


def _unknown_id(proto: Any) -> int:
    return next(number for number, piece in enumerate(proto.pieces) if piece.type == _PIECE.UNKNOWN)
