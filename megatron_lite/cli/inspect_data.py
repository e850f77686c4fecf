"""Check token files and show what they hold: counts and lengths, one document, or the samples of a training step."""

from collections.abc import Sequence
from dataclasses import asdict, replace

from megatron_lite.config.commands import INSPECT_DATA
from megatron_lite.config.data import DataConfig
from megatron_lite.config.options import UnusedFlagRule, flag_name
from megatron_lite.config.run import RunConfig
from megatron_lite.config.settings import InspectDataSettings
from megatron_lite.config.tools import InspectConfig
from megatron_lite.data.indexed.dataset import IndexedDataset, find_prefix
from megatron_lite.data.indexed.inspection import check_and_describe, recorded_tokenizer, render
from megatron_lite.data.indexed.meta import compare_tokenizers, read_meta
from megatron_lite.data.pretrain.mixing import RunStart
from megatron_lite.data.pretrain.splits import open_datasets
from megatron_lite.data.pretrain.step_report import describe_step
from megatron_lite.data.tokenizers.tokenizer import Tokenizer, load_configured_tokenizer
from megatron_lite.utils.console import print_result, warn
from megatron_lite.utils.errors import UserError, require

_ANY_ID = 1 << 63
_ORDER_OPTIONS = ("seed", "split", "data_order")
_STEP_OPTIONS = (*RunConfig.options(), *_ORDER_OPTIONS)
_OWN_OPTIONS = {*InspectConfig.options(), *DataConfig.options(), *RunConfig.options()}
_MASK_OPTIONS = ("reset_attention_mask", "reset_position_ids", "eod_mask_loss", "eod_id")
_LOSS_OPTIONS = (*_MASK_OPTIONS, "eval_micro_batch_size", "show_loss")


def main(argv: Sequence[str]) -> None:
    settings = INSPECT_DATA.resolve(argv)
    config = settings.inspect
    if config.step and (settings.explicit - _OWN_OPTIONS or config.loss_checkpoint):
        from megatron_lite.cli.inspect_run import step_of_run  # it needs torch

        for line in step_of_run(config.step, settings):
            print_result(line)
    else:
        _inspect_files(settings)


def _inspect_files(settings: InspectDataSettings) -> None:
    config = settings.inspect
    data = replace(settings.data, **{name: getattr(DataConfig, name) for name in _MASK_OPTIONS})
    unused = _LOSS_OPTIONS + (() if config.step else _STEP_OPTIONS)
    for notice in settings.unused_flag_notices(UnusedFlagRule(True, unused, "on what is shown")):
        print_result(notice)
    if unread := sorted(settings.explicit - _OWN_OPTIONS):
        print_result(f"Without --step, these have no effect: {', '.join(map(flag_name, unread))}.")
    prefixes = [find_prefix(prefix, flag) for flag, prefix in data.prefixes()]
    require(prefixes, "There is nothing to inspect. Give --data-path PREFIX.")
    metas = {prefix: read_meta(prefix) for prefix in prefixes}
    tokenizer = load_configured_tokenizer(data) if data.tokenizer else None
    if tokenizer is None and not (config.shows_counts or config.ids):
        tokenizer = recorded_tokenizer(metas)
    for notice in compare_tokenizers(metas, tokenizer):
        print_result(notice)
    if config.step is not None:
        _show_step(config.step, data, settings, None if config.ids else tokenizer)
    elif config.document is not None:
        _show_document(config.document, prefixes, None if config.ids else tokenizer)
    else:
        for prefix, meta in metas.items():
            print_result("\n".join(check_and_describe(IndexedDataset(prefix), meta, tokenizer)))


def _show_document(number: int, prefixes: Sequence[str], tokenizer: Tokenizer | None) -> None:
    require(len(prefixes) == 1, f"--document counts within one corpus, but {len(prefixes):,} are named. Name one.")
    corpus = IndexedDataset(prefixes[0])
    require(number < len(corpus), f"--document is {number}, but {corpus.prefix} has {len(corpus):,}, counted from 0.")
    print_result(render(corpus[number].tolist(), tokenizer))


def _show_step(step: int, data: DataConfig, settings: InspectDataSettings, tokenizer: Tokenizer | None) -> None:
    run = settings.run
    if run.seq_length is None or run.global_batch_size is None:
        raise UserError("--step needs the run's --seq-length and --global-batch-size, and its --seed and --split.")
    sizes = run.batch_sizes(dp=1)
    datasets = open_datasets(data, run.seq_length, _ANY_ID, run.seed, start=RunStart(sizes))
    sample_indices = range(sizes.samples_in(step - 1), sizes.samples_in(step))
    if data.data_order == "megatron":
        length = run.samples(sizes, run.seq_length, lambda: datasets.train.per_epoch)
        require(
            sample_indices.stop <= length, f"--step {step} lies beyond the run. Give its length, as in --train-iters."
        )
        datasets = open_datasets(data, run.seq_length, _ANY_ID, run.seed, train_samples=length)
    values = asdict(run) | asdict(data)
    if assumed := [f"{flag_name(name)} {values[name]}" for name in _ORDER_OPTIONS if name not in settings.explicit]:
        warn(f"This assumes {', '.join(assumed)}. A run with others reads other samples: give its flags or --config.")
    print_result("\n".join(describe_step(step, datasets, sample_indices, tokenizer)))
