"""Check token files and show what they hold: counts and lengths, one document, or the text of a training step."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

from megatron_lite.config.commands import COMMANDS
from megatron_lite.config.data import DataConfig
from megatron_lite.config.options import flag_name, idle_notices
from megatron_lite.config.run import RunConfig
from megatron_lite.config.tools import InspectConfig
from megatron_lite.console import warn
from megatron_lite.data.datasets import open_datasets
from megatron_lite.data.indexed_dataset import IndexedDataset, find_prefix
from megatron_lite.data.inspection import check_and_describe, render
from megatron_lite.data.samples import IGNORED_LABEL, Samples
from megatron_lite.data.sidecar import Sidecar, compare_tokenizers, read_sidecar
from megatron_lite.data.tokenizer import Tokenizer, load_configured_tokenizer, load_tokenizer
from megatron_lite.errors import UserError, require

_ANY_ID = 1 << 63
_ORDER_OPTIONS = ("seed", "split", "data_order")
_STEP_OPTIONS = (*RunConfig.options(), *_ORDER_OPTIONS)
_OWN_OPTIONS = {*InspectConfig.options(), *DataConfig.options(), *RunConfig.options()}
_LOSS_OPTIONS = ("reset_attention_mask", "reset_position_ids", "eod_mask_loss", "eod_id", "eval_micro_batch_size")


def main(argv: Sequence[str]) -> None:
    given = COMMANDS["inspect-data"].parse(argv)
    config = InspectConfig.from_flags(given)
    if config.step and set(given) - _OWN_OPTIONS:
        from megatron_lite.cli.inspect_run import step_of_run  # it needs torch

        samples, positions, tokenizer, prefixes = step_of_run(config.step, given)
        if tokenizer is None and not config.ids:
            tokenizer = _recorded_tokenizer({prefix: read_sidecar(prefix) for prefix in prefixes})
        _print_step(config.step, samples, positions, None if config.ids else tokenizer)
    else:
        _inspect_files(config, given)


def _inspect_files(config: InspectConfig, given: Mapping[str, Any]) -> None:
    idle = _LOSS_OPTIONS + (() if config.step else _STEP_OPTIONS)
    for notice in idle_notices(given, [(True, idle, "on what is shown")]):
        print(notice)
    if unread := sorted(set(given) - _OWN_OPTIONS):
        print(f"Without --step, these have no effect: {', '.join(map(flag_name, unread))}.")
    data = DataConfig.from_flags({name: value for name, value in given.items() if name not in _LOSS_OPTIONS})
    prefixes = [find_prefix(prefix, flag) for flag, prefix in data.prefixes()]
    require(prefixes, "There is nothing to inspect. Give --data-path PREFIX.")
    sidecars = {prefix: read_sidecar(prefix) for prefix in prefixes}
    tokenizer = load_configured_tokenizer(data) if data.tokenizer else None
    if tokenizer is None and not (config.shows_counts or config.ids):
        tokenizer = _recorded_tokenizer(sidecars)
    for notice in compare_tokenizers(sidecars, tokenizer):
        print(notice)
    if config.step is not None:
        _show_step(config.step, data, given, None if config.ids else tokenizer)
    elif config.document is not None:
        _show_document(config.document, prefixes, None if config.ids else tokenizer)
    else:
        for prefix, sidecar in sidecars.items():
            print(*check_and_describe(IndexedDataset(prefix), sidecar, tokenizer), sep="\n")


def _recorded_tokenizer(sidecars: Mapping[str, Sidecar | None]) -> Tokenizer:
    sidecar = next(filter(None, sidecars.values()), None)
    if sidecar is None:
        raise UserError("The data does not record its tokenizer. Give --tokenizer, or --ids to see the token ids.")
    try:
        return load_tokenizer(sidecar.tokenizer.name)
    except UserError as error:
        raise UserError(f"The data's own tokenizer does not load, so give --tokenizer or --ids. {error}") from None


def _show_document(number: int, prefixes: Sequence[str], tokenizer: Tokenizer | None) -> None:
    require(len(prefixes) == 1, f"--document counts within one corpus, but {len(prefixes):,} are named. Name one.")
    corpus = IndexedDataset(prefixes[0])
    require(number < len(corpus), f"--document is {number}, but {corpus.prefix} has {len(corpus):,}, counted from 0.")
    print(render(corpus[number].tolist(), tokenizer))


def _show_step(step: int, data: DataConfig, given: Mapping[str, Any], tokenizer: Tokenizer | None) -> None:
    run = RunConfig.from_flags(given)
    if run.seq_length is None or run.global_batch_size is None:
        raise UserError("--step needs the run's --seq-length and --global-batch-size, and its --seed and --split.")
    sizes, datasets = run.batch_sizes(dp=1), open_datasets(data, run.seq_length, _ANY_ID, run.seed)
    positions = range(sizes.samples_in(step - 1), sizes.samples_in(step))
    if data.data_order == "megatron":
        length = run.samples(sizes, run.seq_length, lambda: datasets.train.per_epoch)
        require(positions.stop <= length, f"--step {step} lies beyond the run. Give its length, as in --train-iters.")
        datasets = open_datasets(data, run.seq_length, _ANY_ID, run.seed, train_samples=length)
    values = asdict(run) | asdict(data)
    if assumed := [f"{flag_name(name)} {values[name]}" for name in _ORDER_OPTIONS if name not in given]:
        warn(f"This assumes {', '.join(assumed)}. A run with others reads other samples: give its flags or --config.")
    _print_step(step, datasets.train, positions, tokenizer)


def _print_step(step: int, samples: Samples, positions: range, tokenizer: Tokenizer | None) -> None:
    batch = {name: array.tolist() for name, array in samples.batch(positions).items()}
    for row, position in enumerate(positions):
        labels = batch["labels"][row]
        if "source" in batch:
            text = f"{render(batch['source'][row], tokenizer)}\n--- its target ---\n{render(labels, tokenizer)}"
        else:
            text = render(batch["tokens"][row] + [label for label in labels[-1:] if label != IGNORED_LABEL], tokenizer)
        print(f"--- step {step}, sample {position} ---\n{text}")
