"""Opening and checking the training, validation and test samples that the data settings name."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from megatron_lite.config.data import DataConfig
from megatron_lite.data.indexed.meta import compare_tokenizers, read_meta
from megatron_lite.data.pretrain.blend import BlendedSamples, blend
from megatron_lite.data.pretrain.document_mask import DocumentMaskDataset, check_eod, with_eod
from megatron_lite.data.pretrain.megatron_order import in_megatron_order
from megatron_lite.data.pretrain.mix_history import MixHistory
from megatron_lite.data.pretrain.mixing import RunStart, change_notices, listing, percent, plan_mixes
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

_DESCRIBED_SOURCES, _LOGGED_SOURCES = 12, 100


@dataclass(frozen=True)
class Datasets:
    """A job's training, validation and test samples, with what its logs and checkpoints say of them."""

    train: Samples
    valid: Samples | None  # None when the split has no share or no whole sample, and so is `test`
    test: Samples | None
    why_no_valid: str | None  # set when --split asks for validation that the corpus is too small to give
    fingerprint: str  # of the tokens, the weights, the split and the order, wherever the files are
    valid_sources: dict[str, Samples] = field(default_factory=dict)  # by name, if there are several or they change
    locate_valid: Callable[[int], tuple[int, int]] | None = None  # which of those serves a position, and from where
    notices: list[str] = field(default_factory=list)
    sources: Sequence[Source] = ()
    summary: Sequence[str] = ("mock data: random tokens from the whole vocabulary",)  # of data that has no `sources`
    objective: str = ""  # whatever else decides the samples
    evaluation_fingerprint: str = ""  # of the split and of the files that only evaluate, whatever the mix
    history: MixHistory = field(default_factory=MixHistory)  # it is empty unless there are `sources`
    blend: BlendedSamples | None = None  # `train` before any objective, with the sources that `history` numbers
    # The validation and test data of each scheduled mix, by the step that the mix follows.
    scheduled: Mapping[int, "Datasets"] = field(default_factory=dict)

    def wrapped(self, wrap: Callable[[Samples], Samples]) -> "Datasets":
        valid, test = (None if samples is None else wrap(samples) for samples in (self.valid, self.test))
        by_source = {name: wrap(samples) for name, samples in self.valid_sources.items()}
        later = {step: data.wrapped(wrap) for step, data in self.scheduled.items()}
        return replace(self, train=wrap(self.train), valid=valid, test=test, valid_sources=by_source, scheduled=later)

    def evaluated_at(self, step: int) -> "Datasets":
        """Returns the data whose validation and test belong to the mix that this step has trained on."""
        return next((data for after, data in reversed(list(self.scheduled.items())) if after < step), self)

    @property
    def resumable_history(self) -> MixHistory | None:
        """Returns the history if it decides the order, which under --data-order megatron it does not."""
        return self.history if self.blend and self.blend.order is self.history else None

    @property
    def has_changing_validation(self) -> bool:
        """Returns whether validation is split off the training mix, and that mix changes."""
        return len(self.history.mixes) > 1 and bool(serving(serving(self.sources, TRAIN), VALID))

    def usage(self, samples: int) -> dict[str, float]:
        """Returns the metrics of each source's tokens and epochs in the run's first `samples`.

        Of very many sources, it has those that served the most, and the sum of the others' tokens.
        """
        if self.blend is None:
            return {}
        counts = self.blend.order.counts(samples)
        served = [(record, count) for record, count in zip(self.history.sources, counts, strict=True) if count]
        if len(served) > _LOGGED_SOURCES:
            served.sort(key=lambda pair: -pair[1])
        row: dict[str, float] = defaultdict(int)
        for record, count in served[:_LOGGED_SOURCES]:
            row[f"consumed_tokens/{record.name}"] += count * record.seq_length
            row[f"epochs/{record.name}"] += count / record.per_epoch
        for record, count in served[_LOGGED_SOURCES:]:
            row["consumed_tokens_of_other_sources"] += count * record.seq_length
        return dict(row)

    def describe(self, train_samples: int) -> list[str]:
        """Returns lines on each source's tokens, fraction and epochs in a run of this length, and on its mixes.

        Of very many sources, it lists those with the most weight.
        """
        if not self.sources:
            return list(self.summary)
        history = self.history.before(max(train_samples, 1))
        records, shares = history.sources, history.shares(max(train_samples, 1))
        numbers = list(range(len(records)))
        if len(numbers) > _DESCRIBED_SOURCES:
            numbers.sort(key=lambda number: -shares[number])

        def line(name: str, group: Sequence[int]) -> str:
            epochs = max(train_samples * shares[number] / records[number].per_epoch for number in group)
            return (
                f"{name}: {sum(records[number].documents for number in group):,} documents and "
                f"{sum(records[number].tokens for number in group):,} tokens to train on, "
                f"{percent(sum(shares[number] for number in group))} of the run, "
                f"{'up to ' if len(group) > 1 else ''}{epochs:,.2f} epochs"
            )

        lines = [line(records[number].prefix, [number]) for number in numbers[:_DESCRIBED_SOURCES]]
        if rest := numbers[_DESCRIBED_SOURCES:]:
            lines.append(line(f"and {len(rest):,} more", rest))
        for mix in history.mixes if len(history.mixes) > 1 else ():
            parts = [f"{percent(float(share))} {records[number].name}" for number, share in mix.shares.items()]
            lines.append(f"mix from step {mix.after_step + 1:,}: {listing(parts)}")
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
    start: RunStart | None = None,
) -> Datasets:
    """Checks the data, also against `tokenizer`, and opens it. To open it again without one, see `with_eod`.

    `train_samples` is the run's length, by default one epoch. Only Megatron's order, and its fingerprint, depend on it.
    `start` is where a resumed run stands, and has the batch sizes that turn a schedule's steps into samples.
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
        mixes = open_sources(config, seq_length, vocab_size)
        data = _mixed_datasets(config, mixes, seed, train_samples, start or RunStart())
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


def _mixed_datasets(
    config: DataConfig, mixes: Mapping[int, list[Source]], seed: int, train_samples: int | None, start: RunStart
) -> Datasets:
    """Opens a run's mixes. `mixes` has the sources that the flags name, by the step that their mix follows."""
    is_native = config.data_order == "native"
    start = start if is_native else RunStart()
    listed = {step: serving(sources, TRAIN) for step, sources in mixes.items()}
    history, samples, names = plan_mixes(listed, seed, start)
    # The first mix defines an epoch, so that a run keeps its length when the mix changes.
    train = BlendedSamples(samples, history, sum(history.sources[each].per_epoch for each in history.mixes[0].sources))
    notices = change_notices(history, start)
    order_signature = []
    if not is_native:
        length = train.per_epoch if train_samples is None else train_samples
        train = _reorder(config, listed[0], seed, length, notices)
        order_signature = [config.data_order, length]
    if passed_over := [step for step in mixes if step not in names]:
        given = f"mix after step {passed_over[0]:,} of --data-schedule" if passed_over[0] else "first mix"
        notices.append(
            f"The {given} is not what the run has read, and has no effect, as a later one has begun. To change the "
            f"mix now, add an entry '{start.step}:' to --data-schedule."
        )
    evaluations = {
        step: _with_evaluation(config, train, sources, names.get(step), len(history.mixes) > 1)
        for step, sources in mixes.items()
    }
    first = latest = evaluations.pop(0)
    notices += first.notices
    scheduled = {}
    for step, later in evaluations.items():
        if train_samples is not None and step >= start.step and start.sample_after(step) >= train_samples:
            notices.append(f"The mix after step {step:,} of --data-schedule has no effect, as the run ends before it.")
            continue
        notices += [notice for notice in later.notices if notice not in notices]
        for split, before, now in (("validation", latest.valid, later.valid), ("test", latest.test, later.test)):
            if before and not now:
                notices.append(f"The mix after step {step:,} is too small for a {split} sample, so the last is kept.")
        scheduled[step] = latest = replace(later if later.valid else latest, test=later.test or latest.test)
    only_evaluating = [source for source in mixes[0] if not source.splits[TRAIN].per_epoch]
    return replace(
        first,
        fingerprint=fingerprint(mixes[0], *order_signature),
        evaluation_fingerprint=fingerprint(only_evaluating, config.split_shares()),
        notices=notices,
        sources=[source for sources in mixes.values() for source in sources],
        history=history,
        blend=train,
        scheduled=scheduled,
    )


def _with_evaluation(
    config: DataConfig, train: Samples, sources: Sequence[Source], run_names: Sequence[str] | None, mix_changes: bool
) -> Datasets:
    """Returns `train` with the validation and test samples of one mix.

    `run_names` are those of its training sources. If the run's mix changes, even a lone one gets a loss by name.
    """
    valid, test = (_blend(serving(sources, split), split) for split in (VALID, TEST))
    notices = []
    validating = serving(sources, VALID)
    splits_off_valid = bool(config.data_path) and config.split_shares()[VALID] > 0
    if splits_off_valid and 0 < len(validating) < len(sources):
        left_out = [source.corpus.prefix for source in sources if not source.splits[VALID].per_epoch]
        notices.append(
            f"Validation leaves out {len(left_out):,} of the {len(sources):,} sources, such as {left_out[0]}: "
            f"--split {config.split} gives it less than one sample of them."
        )
    if splits_off_valid and run_names:
        names = [name for name, source in zip(run_names, sources, strict=True) if source.splits[VALID].per_epoch]
    else:
        names = short_names([source.corpus.prefix for source in validating])
    by_name: dict[str, Samples] = {name: source.splits[VALID] for name, source in zip(names, validating, strict=True)}
    return Datasets(
        train,
        valid,
        test,
        why_no_valid=why_empty(sources, VALID, config.split) if splits_off_valid and valid is None else None,
        fingerprint="",
        valid_sources=by_name if len(by_name) > 1 or (splits_off_valid and mix_changes) else {},
        locate_valid=valid.order.locate if isinstance(valid, BlendedSamples) else None,
        notices=notices,
    )


def _blend(sources: Sequence[Source], split: int) -> Samples | None:
    parts = [source.splits[split] for source in sources]
    weights = [source.weight_in(split) for source in sources]
    return blend(parts, weights) if parts else None


def _reorder(
    config: DataConfig, sources: Sequence[Source], seed: int, length: int, notices: list[str]
) -> BlendedSamples:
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
