"""Describing what a corpus holds, for people to read."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from megatron_lite.data.indexed.dataset import IndexedDataset
from megatron_lite.data.indexed.meta import DatasetMeta
from megatron_lite.data.tokenizers.tokenizer import Tokenizer, load_tokenizer
from megatron_lite.utils.console import printable
from megatron_lite.utils.errors import UserError, require

_BAR_WIDTH = 40


def check_and_describe(corpus: IndexedDataset, meta: DatasetMeta | None, tokenizer: Tokenizer | None) -> list[str]:
    """Returns the lines that describe a corpus. It checks every token, unlike the checks at the start of training."""
    extremes = [(int(chunk.min()), int(chunk.max())) for chunk in corpus.token_chunks()] or [(0, 0)]
    lowest, highest = min(low for low, _ in extremes), max(high for _, high in extremes)
    recorded_size = meta.tokenizer.vocab_size if meta else None
    vocab_size = tokenizer.vocab_size if tokenizer else recorded_size
    require(lowest >= 0, f"{corpus.bin_path} is corrupt: it holds the token id {lowest}. Copy it again.")
    require(
        vocab_size is None or highest < vocab_size,
        f"{corpus.bin_path} holds the token id {highest}, but the tokenizer has {vocab_size} tokens. The file is "
        "corrupt, or was made with another tokenizer.",
    )
    groups = len(corpus.boundaries()) - 1
    grouping = f" (sequences, which the index groups into {groups:,})" if groups != len(corpus) else ""
    made_with = f"{printable(meta.tokenizer.name)}, {meta.tokenizer.vocab_size:,} tokens" if meta else "not recorded"
    return [
        f"{corpus.prefix}: no fault found",
        f"  documents  {len(corpus):,}{grouping}",
        f"  tokens     {len(corpus.tokens):,} of type {corpus.tokens.dtype}, with ids from {lowest:,} to {highest:,}",
        f"  tokenizer  {made_with}",
        *(_describe_documents(corpus) if len(corpus.tokens) else []),
    ]


def recorded_tokenizer(metas: Mapping[str, DatasetMeta | None]) -> Tokenizer:
    """Loads the tokenizer that the corpora's metadata names."""
    meta = next(filter(None, metas.values()), None)
    if meta is None:
        raise UserError("The data does not record its tokenizer. Give --tokenizer, or --ids to see the token ids.")
    try:
        return load_tokenizer(meta.tokenizer.name)
    except UserError as error:
        raise UserError(f"The data's own tokenizer does not load, so give --tokenizer or --ids. {error}") from None


def render(ids: Sequence[int], tokenizer: Tokenizer | None) -> str:
    """Returns the text of the ids with BOS and EOS spelled out, or the ids themselves if there is no tokenizer."""
    if tokenizer is None:
        return " ".join(map(str, ids))
    marks = {tokenizer.bos_id: "<BOS>", tokenizer.eos_id: "<EOS>"}
    pieces, start = [], 0
    for at, token in enumerate(ids):
        require(
            0 <= token < tokenizer.vocab_size, f"--tokenizer {tokenizer.name} has no token {token}. Use the data's."
        )
        if token in marks:
            pieces += [tokenizer.decode(ids[start:at]), marks[token]]
            start = at + 1
    return printable("".join([*pieces, tokenizer.decode(ids[start:])]))


def _describe_documents(corpus: IndexedDataset) -> list[str]:
    lengths = np.array(corpus.lengths)
    last_tokens = corpus.tokens[np.cumsum(lengths[lengths > 0], dtype=np.int64) - 1]
    ids, counts = np.unique(last_tokens, return_counts=True)
    return [
        f"  last token {ids[counts.argmax()]} in {counts.max():,} of the documents",
        f"  lengths    shortest {lengths.min():,}, median {np.median(lengths):,.0f}, mean {lengths.mean():,.1f}, "
        f"longest {lengths.max():,}",
        *_histogram(lengths),
    ]


def _histogram(lengths: np.ndarray) -> list[str]:
    """Returns a histogram of the lengths, with one line for each power of two."""
    _, bit_lengths = np.frexp(lengths)
    counts = np.bincount(bit_lengths).tolist()
    rows = []
    for bits in range(int(lengths.min()).bit_length(), len(counts)):
        bar = "#" * math.ceil(_BAR_WIDTH * counts[bits] / max(counts))
        rows.append(f"{(1 << bits) // 2:>13,} to {(1 << bits) - 1:<11,}{counts[bits]:>12,} {bar}".rstrip())
    return rows
