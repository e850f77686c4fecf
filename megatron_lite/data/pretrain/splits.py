"""Opening and checking the training, validation and test samples that the data settings name."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from megatron_lite.config.data import DataConfig
from megatron_lite.data.indexed.meta import compare_tokenizers, read_meta
from megatron_lite.data.pretrain.blend import BlendedSamples, blend
from megatron_lite.data.pretrain.document_mask import DocumentMaskDataset, check_eod, with_eod
from megatron_lite.data.pretrain.megatron_order import in_megatron_order
from megatron_lite.data.pretrain.sources import (
    TEST,
    TRAIN,
    VALID,
    Source,
    fingerprint,
    open_sources,
    serving,
    short_names,
    why_empty,
)
from megatron_lite.data.samples import MockSamples, Samples
from megatron_lite.data.tokenizers.tokenizer import Tokenizer
from megatron_lite.utils.errors import require
from megatron_lite.utils.seeds import derive_seed

_DESCRIBED_SOURCES = 12


@dataclass(frozen=True)
class Datasets:
    train: Samples
    valid: Samples | None  # None when the split has no share or no whole sample, and so is `test`
    test: Samples | None
    why_no_valid: str | None  # set when --split asks for validation that the corpus is too small to give
    fingerprint: str  # of the tokens, the weights, the split and the order, wherever the files are
    valid_sources: dict[str, Samples] = field(default_factory=dict)  # by short name, if there are several
    locate_valid: Callable[[int], tuple[int, int]] | None = None  # which of those serves a position, and from where
    notices: list[str] = field(default_factory=list)
    sources: Sequence[Source] = ()
    summary: Sequence[str] = ("mock data: random tokens from the whole vocabulary",)  # of data that has no `sources`
    objective: str = ""  # whatever else decides the samples

    def wrapped(self, wrap: Callable[[Samples], Samples]) -> "Datasets":
        valid, test = (None if samples is None else wrap(samples) for samples in (self.valid, self.test))
        by_source = {name: wrap(samples) for name, samples in self.valid_sources.items()}
        return replace(self, train=wrap(self.train), valid=valid, test=test, valid_sources=by_source)

    def describe(self, train_samples: int) -> list[str]:
        """Returns lines on each source's tokens, fraction and epochs in a run of this length.

        Of very many sources, it lists those with the most weight.
        """
        if not self.sources:
            return list(self.summary)
        sources = serving(self.sources, TRAIN)
        total = sum(source.weight_in(TRAIN) for source in sources)
        if len(sources) > _DESCRIBED_SOURCES:
            sources.sort(key=lambda source: -source.weight_in(TRAIN))

        def line(name: str, group: Sequence[Source]) -> str:
            parts = [source.splits[TRAIN] for source in group]
            fractions = [source.weight_in(TRAIN) / total for source in group]
            epochs = max(
                train_samples * fraction / part.per_epoch for part, fraction in zip(parts, fractions, strict=True)
            )
            return (
                f"{name}: {sum(len(part.documents) for part in parts):,} documents and "
                f"{sum(part.token_count for part in parts):,} tokens to train on, "
                f"{100 * sum(fractions):.3g}% of the run, {'up to ' if len(group) > 1 else ''}{epochs:,.2f} epochs"
            )

        lines = [line(source.corpus.prefix, [source]) for source in sources[:_DESCRIBED_SOURCES]]
        if rest := sources[_DESCRIBED_SOURCES:]:
            lines.append(line(f"and {len(rest):,} more", rest))
        train, valid, test = (samples.per_epoch if samples else 0 for samples in (self.train, self.valid, self.test))
        return [*lines, f"samples: {train:,} train, {valid:,} validation, {test:,} test"]


def open_datasets(
    config: DataConfig,
    seq_length: int,
    vocab_size: int,
    seed: int,
    *,
    tokenizer: Tokenizer | None = None,
    train_samples: int | None = None,
) -> Datasets:
    """Checks the data, also against `tokenizer`, and opens it. To open it again without one, see `with_eod`.

    `train_samples` is the run's length, by default one epoch. Only Megatron's order, and its fingerprint, depend on it.
    """
    if tokenizer:
        require(
            tokenizer.vocab_size <= vocab_size,
            f"--tokenizer {tokenizer.name} has {tokenizer.vocab_size} tokens, but the model's vocabulary size is "
            f"{vocab_size}. Use the model's own tokenizer, or a model with a larger --vocab-size.",
        )
    if config.mock_data:
        data = _mock_datasets(config, seq_length, vocab_size, seed)
    else:
        data = _blend_sources(config, open_sources(config, seq_length, vocab_size, seed), seed, train_samples)
    metas = {source.corpus.prefix: read_meta(source.corpus.prefix) for source in data.sources}
    data.notices.extend(compare_tokenizers(metas, tokenizer))
    config = with_eod(config, tokenizer)
    data.notices.extend(check_eod(config, vocab_size, metas))
    if not config.eod_flags:
        return data
    masked = data.wrapped(lambda samples: DocumentMaskDataset(samples, config))
    return replace(masked, objective=f"{' '.join(config.eod_flags)} at {config.eod_id}")


def already_open(data: Datasets, **unused: object) -> Datasets:
    """Returns `data`. It takes the place of `open_datasets` for data that travels with its job."""
    return data


def _mock_datasets(config: DataConfig, seq_length: int, vocab_size: int, seed: int) -> Datasets:
    train, valid = (MockSamples(seq_length, vocab_size, derive_seed(seed, split)) for split in (TRAIN, VALID))
    has_valid = config.split_shares()[VALID] > 0
    notices = ["--data-cache-path has no effect with --mock-data."] if config.data_cache_path else []
    return Datasets(train, valid if has_valid else None, None, why_no_valid=None, fingerprint="mock", notices=notices)


def _blend_sources(config: DataConfig, sources: list[Source], seed: int, train_samples: int | None) -> Datasets:
    train, valid, test = (_blend(serving(sources, split), split) for split in (TRAIN, VALID, TEST))
    assert train is not None and train.per_epoch is not None
    notices: list[str] = []
    order_signature = []
    if config.data_order == "megatron":
        length = train.per_epoch if train_samples is None else train_samples
        train = _reorder(config, serving(sources, TRAIN), seed, length, notices)
        order_signature = [config.data_order, length]
    validating = serving(sources, VALID)
    splits_off_valid = bool(config.data_path) and config.split_shares()[VALID] > 0
    if splits_off_valid and 0 < len(validating) < len(sources):
        left_out = [source.corpus.prefix for source in sources if not source.splits[VALID].per_epoch]
        notices.append(
            f"Validation leaves out {len(left_out):,} of the {len(sources):,} sources, such as {left_out[0]}: "
            f"--split {config.split} gives it less than one sample of them."
        )
    names = short_names([source.corpus.prefix for source in validating])
    by_name: dict[str, Samples] = {name: source.splits[VALID] for name, source in zip(names, validating, strict=True)}
    return Datasets(
        train,
        valid,
        test,
        why_no_valid=why_empty(sources, VALID, config.split) if splits_off_valid and valid is None else None,
        fingerprint=fingerprint(sources, *order_signature),
        valid_sources=by_name if len(by_name) > 1 else {},
        locate_valid=valid.locate if isinstance(valid, BlendedSamples) else None,
        notices=notices,
        sources=sources,
    )


def _blend(sources: Sequence[Source], split: int) -> Samples | None:
    parts = [source.splits[split] for source in sources]
    weights = [source.weight_in(split) for source in sources]
    return blend(parts, weights, repeat=split == TRAIN) if parts else None


def _reorder(config: DataConfig, sources: Sequence[Source], seed: int, length: int, notices: list[str]) -> Samples:
    parts = [source.splits[TRAIN] for source in sources]
    weights = [source.weight_in(TRAIN) for source in sources]
    # Megatron drops the weight of a lone corpus under --train-data-path, but not under --data-path.
    is_weighted = sources[0].weight is not None and (len(sources) > 1 or bool(config.data_path))
    if not is_weighted and len(sources) > 1 and length > sum(weights):
        notices.append(
            f"Megatron ends a blend without weights after one epoch, at sample {sum(weights):,}. This run is longer, "
            "and goes through each source again in the same order."
        )
    return in_megatron_order(parts, weights if is_weighted else None, seed, length)
