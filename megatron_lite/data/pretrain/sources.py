"""Opening the corpora that the data flags name, and cutting them into training, validation and test."""

import hashlib
import itertools
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from megatron_lite.config.data import MASK_SUFFIX, PATH_OPTIONS, DataConfig
from megatron_lite.config.options import flag_name
from megatron_lite.data.indexed.dataset import SCAN_WINDOWS, IndexedDataset, find_prefix
from megatron_lite.data.indexed.index_cache import IndexCache
from megatron_lite.data.indexed.meta import read_meta
from megatron_lite.data.pretrain.packed_samples import PackedSamples
from megatron_lite.utils.errors import require

TRAIN, VALID, TEST = range(3)
# With more sources than this, the checks at start-up look only at the two ends of each.
_FEW_SOURCES = 64


@dataclass(frozen=True)
class Source:
    weight: float | None
    corpus: IndexedDataset
    splits: list[PackedSamples]  # in file order. Those that the source does not serve are empty.

    def weight_in(self, split: int) -> float:
        return self.weight or self.splits[split].per_epoch


def open_sources(config: DataConfig, seq_length: int, vocab_size: int) -> dict[int, list[Source]]:
    """Returns the sources of the first mix under 0, and those of each scheduled mix under the step that it follows."""
    count = len(config.prefixes())
    require(count, "There is no data to train on. Give --data-path PREFIX, or --mock-data.")
    fractions_by_option: list[Sequence[float]] = [config.split_shares(), (1, 0, 0), (0, 1, 0), (0, 0, 1)]
    cache = IndexCache(config.data_cache_path, count)
    opened: dict[str, tuple[IndexedDataset, IndexedDataset | None]] = {}  # mixes share their corpora's memory maps

    def open_source(name: str, flag: str, weight: float | None, given: str) -> Source:
        prefix = find_prefix(given, flag)
        if prefix not in opened:
            corpus = IndexedDataset(prefix, cache)
            corpus.scan_ids(vocab_size, _scan_windows(count))
            opened[prefix] = corpus, open_loss_mask(corpus)
        corpus, mask = opened[prefix]
        ranges = split_documents(len(corpus), fractions_by_option[PATH_OPTIONS.index(name)])
        splits = [PackedSamples(corpus, documents, seq_length, vocab_size, None, mask) for documents in ranges]
        source = Source(weight, corpus, splits)
        if name == "data_path":
            require(splits[TRAIN].per_epoch, why_empty([source], TRAIN, config.split))
        require(
            any(part.per_epoch for part in splits),
            f"{flag} {given} has {len(corpus.tokens):,} tokens, but one sample at --seq-length "
            f"{seq_length} needs {seq_length + 1}. Lower --seq-length, or add data.",
        )
        return source

    first = {
        name: [open_source(name, flag_name(name), weight, prefix) for weight, prefix in config.sources(name)]
        for name in PATH_OPTIONS
    }
    mixes, replaced = {0: first}, "data_path" if config.data_path else "train_data_path"
    for step, entries in config.scheduled_mixes().items():
        mixes[step] = first | {replaced: [open_source(replaced, "--data-schedule", *entry) for entry in entries]}
    return {step: list(itertools.chain(*by_option.values())) for step, by_option in mixes.items()}


def split_documents(count: int, fractions: Sequence[float]) -> list[range]:
    """Returns consecutive ranges.

    Each ends at the running sum of the fractions times the count, rounded, as in Megatron.
    """
    ends = [0, *(round(fraction * count) for fraction in itertools.accumulate(fractions))]
    return [range(start, stop) for start, stop in itertools.pairwise(ends)]


def serving(sources: Sequence[Source], split: int) -> list[Source]:
    """Returns the sources that have at least one sample in a split."""
    return [source for source in sources if source.splits[split].per_epoch]


def why_empty(sources: Sequence[Source], split: int, split_flag: str) -> str:
    largest = max((source.splits[split] for source in sources), key=lambda part: part.token_count)
    name = "train" if split == TRAIN else "validation"
    return (
        f"The {name} split is empty: --split {split_flag} gives it {len(largest.documents):,} of the "
        f"{len(largest.corpus):,} documents of {largest.corpus.prefix}, with {largest.token_count:,} tokens, but one "
        f"sample at --seq-length {largest.seq_length} needs {largest.seq_length + 1}. "
        "Give it a larger share with --split, lower --seq-length, or add data."
    )


def fingerprint(sources: Sequence[Source], *extras: object) -> str:
    windows = _scan_windows(len(sources))
    signature = [
        (source.weight, source.corpus.fingerprint(windows), [part.documents for part in source.splits])
        for source in sources
    ]
    loss_masks = (source.splits[TRAIN].mask for source in sources)
    masks = [mask.fingerprint(windows) for mask in loss_masks if mask is not None]
    return hashlib.sha256(repr([*signature, *masks, *extras]).encode()).hexdigest()[:16]


def short_names(prefixes: Sequence[str]) -> list[str]:
    """Returns the end of each path, with as many of its folders as tell it from the others."""
    paths = [os.path.abspath(prefix).removesuffix("_document").removesuffix("_text") for prefix in prefixes]
    endings = {path: _endings(path) for path in paths}
    uses = Counter(ending for choices in endings.values() for ending in choices)
    names = [next(ending for ending in endings[path] if uses[ending] == 1) for path in paths]
    repeats = Counter(names)
    return [f"{name}#{number}" if repeats[name] > 1 else name for number, name in enumerate(names, 1)]


def _endings(path: str) -> list[str]:
    parts = path.split("/")
    return ["/".join(parts[-count:]) for count in range(1, len(parts) + 1)]


def _scan_windows(source_count: int) -> int:
    return SCAN_WINDOWS if source_count <= _FEW_SOURCES else 2


def open_loss_mask(corpus: IndexedDataset) -> IndexedDataset | None:
    """Returns a corpus's loss mask, if it has one.

    Where there is metadata, that decides, so that neither a lost mask nor a stale one goes unnoticed.
    """
    prefix, meta = corpus.prefix + MASK_SUFFIX, read_meta(corpus.prefix)
    if not (meta.has_loss_mask if meta else os.path.exists(f"{prefix}.idx")):
        return None
    mask = IndexedDataset(prefix, corpus.cache)
    require(
        mask.lengths_digest == corpus.lengths_digest,
        f"{mask.idx_path} is the loss mask of other documents than {corpus.idx_path}'s. Preprocess the text again.",
    )
    return mask
