"""The content of a tokenizer.json, completed with what the settings beside it say.

Both versions of the tokenizers library read this format, while their classes differ.
"""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from megatron_lite.data.tokenizers.files import END_OF_TEXT, GPT2_CLASS, QWEN_CLASS, AddedToken, TokenizerSettings
from megatron_lite.utils.errors import require
from megatron_lite.utils.files import read_json, read_text

Pipeline = dict[str, Any]

# The classes that split a text as GPT-2 does, or have no way of their own.
_GPT2_CLASSES = ("", GPT2_CLASS, "PreTrainedTokenizer", "TokenizersBackend")
_QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)",
    r"[^\r\n\p{L}\p{N}]?\p{L}+",
    r"\p{N}",
    r" ?[^\s\p{L}\p{N}]+[\r\n]*",
    r"\s*[\r\n]+",
    r"\s+(?!\S)",
    r"\s+",
)


def byte_level_pipeline(vocabulary: Path, merges: Path, settings: TokenizerSettings) -> Pipeline:
    """Returns the pipeline of a vocab.json and its merges, which splits a text as their tokenizer_class does."""
    require(
        settings.class_name in (*_GPT2_CLASSES, QWEN_CLASS),
        f"the tokenizer_class {settings.class_name} needs a tokenizer.json, which save_pretrained writes",
    )
    pairs = [line for line in read_text(merges).split("\n") if line and not line.startswith("#version")]
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    model = {"type": "BPE", "vocab": read_json(vocabulary), "merges": pairs}
    pipeline = {"version": "1.0", "pre_tokenizer": byte_level, "model": model, "decoder": dict(byte_level)}
    if settings.class_name == QWEN_CLASS:
        _split_as_qwen(pipeline, settings)
    return pipeline


def _split_as_qwen(pipeline: Pipeline, settings: TokenizerSettings) -> None:
    split = {"type": "Split", "pattern": {"Regex": "|".join(_QWEN_WORDS)}, "behavior": "Isolated", "invert": False}
    has_prefix = bool(settings.switch("add_prefix_space"))
    byte_level = pipeline["pre_tokenizer"] | {"use_regex": False, "add_prefix_space": has_prefix}
    pipeline["normalizer"] = {"type": "NFC"}
    pipeline["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": [split, byte_level]}
    if settings.class_tokens() and (number := vocabulary_of(pipeline).get(END_OF_TEXT)) is not None:
        add_tokens(pipeline, [AddedToken(number, END_OF_TEXT)])


def vocabulary_of(pipeline: Pipeline) -> dict[str, int]:
    tokens = pipeline["model"]["vocab"]
    own = tokens if isinstance(tokens, dict) else {piece: number for number, (piece, _) in enumerate(tokens)}
    return own | {token["content"]: token["id"] for token in pipeline.get("added_tokens") or ()}


def steps(component: Pipeline | None) -> Iterator[Pipeline]:
    """Yields the parts of a normalizer, a pre-tokenizer, a post-processor or a decoder, which may be a sequence."""
    if component and component["type"] == "Sequence":
        for key in ("normalizers", "pretokenizers", "processors", "decoders"):
            for part in component.get(key, ()):
                yield from steps(part)
    elif component:
        yield component


def add_tokens(pipeline: Pipeline, tokens: Sequence[AddedToken]) -> list[str]:
    """Adds tokens as transformers does, which gives a new one the next id whatever its own. Returns notices."""
    vocabulary, notices = vocabulary_of(pipeline), []
    entries = {entry["content"]: entry for entry in pipeline.get("added_tokens") or ()}
    free = max(vocabulary.values(), default=-1) + 1
    for token in tokens:
        number = vocabulary.get(token.content, free)
        free = max(free, number + 1)
        if number != token.id:
            notices.append(
                f"The tokenizer's settings give {token.content!r} the id {token.id}, which does not fit its "
                f"vocabulary. It has the id {number}, as in transformers."
            )
        entries[token.content] = asdict(replace(token, id=number))
    if tokens:
        pipeline["added_tokens"] = sorted(entries.values(), key=lambda entry: entry["id"])
    return notices


def surrounding_ids(pipeline: Pipeline) -> tuple[list[int], list[int]]:
    """Returns the special tokens that the post-processor puts before a text, and those after it."""
    before: list[int] = []
    after: list[int] = []
    for step in steps(pipeline.get("post_processor")):
        if "cls" in step:  # BERT's and RoBERTa's
            before, after = [step["cls"][1], *before], [*after, step["sep"][1]]
        side = before
        for item in step.get("single", ()):
            if "Sequence" in item:
                side = after
            else:
                side.extend(step["special_tokens"][item["SpecialToken"]["id"]]["ids"])
    return before, after


def surround(pipeline: Pipeline, before: Sequence[int], after: Sequence[int]) -> None:
    """Makes the post-processor put just these tokens around a text."""
    spellings = {number: token for token, number in vocabulary_of(pipeline).items() if number in (*before, *after)}

    def around(text: str, type_id: int) -> list[Pipeline]:
        first, last = (
            [{"SpecialToken": {"id": spellings[number], "type_id": type_id}} for number in side]
            for side in (before, after)
        )
        return [*first, {"Sequence": {"id": text, "type_id": type_id}}, *last]

    template = {
        "type": "TemplateProcessing",
        "single": around("A", 0),
        "pair": around("A", 0) + around("B", 1),
        "special_tokens": {name: {"id": name, "ids": [number], "tokens": [name]} for number, name in spellings.items()},
    }
    offsets = [step for step in steps(pipeline.get("post_processor")) if step["type"] == "ByteLevel"]
    pipeline["post_processor"] = {"type": "Sequence", "processors": [*offsets, template]} if offsets else template


def add_bos_and_eos(pipeline: Pipeline, settings: TokenizerSettings, bos: int | None, eos: int | None) -> list[str]:
    """Adds the BOS and EOS that the settings ask for and the post-processor does not add. Returns notices."""
    sides, notices = dict(zip(("bos", "eos"), surrounding_ids(pipeline), strict=True)), []
    for role, token in (("bos", bos), ("eos", eos)):
        if settings.adds(role) and token is not None and not sides[role]:
            sides[role] = [token]
            surround(pipeline, sides["bos"], sides["eos"])
            notices.append(
                f"Every text gets {role.upper()}, as add_{role}_token asks. tokenizer.json has no rule for that, so "
                "transformers 5 leaves it out, except from an export."
            )
        elif settings.adds(role) is False and token in sides[role]:
            notices.append(f"add_{role}_token is false, but tokenizer.json adds {role.upper()}, and that counts.")
    return notices


def set_prefix_space(pipeline: Pipeline, settings: TokenizerSettings) -> None:
    """Applies add_prefix_space where transformers does: to GPT-2's pre-tokenizer, and to Llama's tokenizer."""
    wanted, pre_tokenizer = settings.switch("add_prefix_space"), pipeline.get("pre_tokenizer") or {}
    if wanted is not None and pre_tokenizer.get("type") == "ByteLevel":
        pre_tokenizer["add_prefix_space"] = wanted
    if wanted is not False or settings.class_name != "LlamaTokenizer":
        return
    if pre_tokenizer.get("type") == "Metaspace":
        pre_tokenizer["prepend_scheme"] = "never"
    for component, key, kind in (("normalizer", "normalizers", "Prepend"), ("decoder", "decoders", "Strip")):
        parts = list(steps(pipeline.get(component)))
        if any(part["type"] == kind for part in parts):
            pipeline[component] = {"type": "Sequence", key: [part for part in parts if part["type"] != kind]}
