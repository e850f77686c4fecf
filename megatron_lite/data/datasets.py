"""From the data flags to checked training, validation and test samples."""

import hashlib
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from megatron_lite.config.data import DataConfig
from megatron_lite.data.blend import BlendedSamples
from megatron_lite.data.indexed_dataset import IndexedDataset, find_prefix
from megatron_lite.data.packed_samples import PackedSamples
from megatron_lite.data.samples import MockSamples, Samples, derive_seed
from megatron_lite.data.tokenizer import load_configured_tokenizer
from megatron_lite.errors import require

_TRAIN, _VALID, _TEST = range(3)


@dataclass(frozen=True)
class Datasets:
    train: Samples
    valid: Samples | None  # None when the split has no share or no whole sample, and so is `test`
    test: Samples | None
    why_no_valid: str | None  # set when --split asks for validation that the corpus is too small to give
    description: list[str]
    fingerprint: str  # of the tokens, the weights and the split, wherever the files are


@dataclass(frozen=True)
class _Source:
    weight: float | None
    corpus: IndexedDataset
    splits: list[PackedSamples]

    def weight_in(self, split: int) -> float:
        return self.weight or self.splits[split].per_epoch


def open_datasets(
    config: DataConfig, seq_length: int, vocab_size: int, seed: int, *, check_tokenizer: bool = True
) -> Datasets:
    """Checks the data and opens it. Ranks whose launcher has done so can skip the tokenizer, which may be remote."""
    if check_tokenizer and config.tokenizer is not None:
        size = load_configured_tokenizer(config).vocab_size
        require(
            size <= vocab_size,
            f"--tokenizer {config.tokenizer} has {size} tokens, but the model's vocabulary size is {vocab_size}. "
            f"Use the model's own tokenizer, or a model with --vocab-size {size} or more.",
        )
    if config.mock_data:
        return _mock_datasets(config, seq_length, vocab_size, seed)
    sources = _open_sources(config, seq_length, vocab_size, seed)
    train, valid, test = (_blend(sources, split) for split in (_TRAIN, _VALID, _TEST))
    assert train is not None
    lacks_valid = valid is None and config.split_shares()[_VALID] > 0
    return Datasets(
        train,
        valid,
        test,
        why_no_valid=_why_empty(sources, _VALID, config.split) if lacks_valid else None,
        description=_describe(sources),
        fingerprint=_fingerprint(sources),
    )


def split_documents(count: int, shares: Sequence[float]) -> list[range]:
    """Consecutive ranges. Each end is the running sum of the shares times the count, rounded, as in Megatron."""
    ends = [0, *(round(share * count) for share in itertools.accumulate(shares))]
    return [range(start, stop) for start, stop in itertools.pairwise(ends)]


def _mock_datasets(config: DataConfig, seq_length: int, vocab_size: int, seed: int) -> Datasets:
    train, valid = (MockSamples(seq_length, vocab_size, derive_seed(seed, split)) for split in (_TRAIN, _VALID))
    return Datasets(
        train,
        valid if config.split_shares()[_VALID] > 0 else None,
        test=None,
        why_no_valid=None,
        description=[f"mock data: random tokens from a vocabulary of {vocab_size:,}"],
        fingerprint="mock",
    )


def _open_sources(config: DataConfig, seq_length: int, vocab_size: int, seed: int) -> list[_Source]:
    require(config.data_path, "There is no data to train on. Give --data-path PREFIX, or --mock-data.")
    sources = []
    for number, (weight, prefix) in enumerate(config.sources()):
        corpus = IndexedDataset(find_prefix(prefix))
        corpus.scan_ids(vocab_size)
        splits = [
            PackedSamples(corpus, documents, seq_length, vocab_size, derive_seed(seed, number) if is_train else None)
            for documents, is_train in zip(
                split_documents(len(corpus), config.split_shares()), (True, False, False), strict=True
            )
        ]
        sources.append(_Source(weight, corpus, splits))
        require(splits[_TRAIN].per_epoch, _why_empty(sources[-1:], _TRAIN, config.split))
    return sources


def _blend(sources: Sequence[_Source], split: int) -> Samples | None:
    usable = [source for source in sources if source.splits[split].per_epoch]
    parts = [source.splits[split] for source in usable]
    if len(parts) <= 1:
        return parts[0] if parts else None
    return BlendedSamples(parts, [source.weight_in(split) for source in usable], repeat=split == _TRAIN)


def _why_empty(sources: Sequence[_Source], split: int, split_flag: str) -> str:
    largest = max((source.splits[split] for source in sources), key=lambda part: part.token_count)
    name = "train" if split == _TRAIN else "validation"
    return (
        f"The {name} split is empty: --split {split_flag} gives it {len(largest.documents):,} of the "
        f"{len(largest.corpus):,} documents of {largest.corpus.prefix}, with {largest.token_count:,} tokens, but one "
        f"sample at --seq-length {largest.seq_length} needs {largest.seq_length + 1}. "
        "Give it a larger share with --split, lower --seq-length, or add data."
    )


def _describe(sources: Sequence[_Source]) -> list[str]:
    total_weight = sum(source.weight_in(_TRAIN) for source in sources)
    lines = []
    for source in sources:
        corpus, (train, valid, test) = source.corpus, source.splits
        share = f", {source.weight_in(_TRAIN) / total_weight:.1%} of the blend" if len(sources) > 1 else ""
        lines += [
            f"{corpus.prefix}: {len(corpus):,} documents, {len(corpus.tokens):,} tokens{share}",
            f"samples: {train.per_epoch:,} train, {valid.per_epoch:,} validation, {test.per_epoch:,} test",
        ]
    return lines


def _fingerprint(sources: Sequence[_Source]) -> str:
    facts = [(source.weight, source.corpus.fingerprint(), [p.documents for p in source.splits]) for source in sources]
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]
