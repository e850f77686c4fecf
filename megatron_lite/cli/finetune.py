"""Tune a T5 or a Llama on sources and targets, chats or instruction tasks, and score what it generates.

Without data to train on, or with --train-iters 0, it only evaluates.
"""

import math
import os
import sys
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from megatron_lite.checkpoint.adapters import adapter_record
from megatron_lite.checkpoint.companions import stop_ids
from megatron_lite.cli.launching import launch_training
from megatron_lite.cli.model_flags import ModelFlags
from megatron_lite.config.checkpoint import CheckpointConfig
from megatron_lite.config.commands import COMMANDS
from megatron_lite.config.decoding import DecodingConfig, ScoringConfig
from megatron_lite.config.lora import LoraConfig
from megatron_lite.config.options import flag_name, idle_notices
from megatron_lite.config.pairs import InstructionConfig, PairsConfig
from megatron_lite.config.run import RunConfig
from megatron_lite.data.datasets import held
from megatron_lite.data.examples import ExampleReader
from megatron_lite.data.pair_encoder import PairEncoder
from megatron_lite.data.pairs import PairSamples
from megatron_lite.data.tokenizer import Tokenizer
from megatron_lite.data.tuning_data import as_datasets, open_pairs
from megatron_lite.distributed.seat import is_first_rank
from megatron_lite.errors import UserError, require
from megatron_lite.evaluation.generation import Generator
from megatron_lite.evaluation.scorer import Scorer, write_lines
from megatron_lite.machine import require_extra
from megatron_lite.training.job import Job, plan_job
from megatron_lite.training.settings import TrainingSettings
from megatron_lite.training.start import SAVING_OPTIONS, Start, sparing_the_run

_INSTEAD = {"seq_length": "--max-source-length and --max-target-length", "train_tokens": "--train-epochs"}
_LENGTHS = {"train_iters", "train_samples", "train_epochs"}


def main(argv: Sequence[str]) -> None:
    launch_training(partial(plan, argv))


def plan(argv: Sequence[str], world_size: int | None) -> Job:
    given = _with_defaults(COMMANDS["finetune"].parse(argv))
    settings = TrainingSettings.from_flags(given, world_size)
    decoding, scoring = DecodingConfig.from_flags(given), ScoringConfig.from_flags(given)
    if "rouge" in scoring.metrics:
        require_extra("rouge", "rouge_score", "--metrics rouge")
    flags = ModelFlags(given)
    start, notices = _leaving_pretraining(flags.start()), flags.notices
    require(start.stored or flags.names_sizes, "There is no model to tune. Give --load, or --model for random weights.")
    config, tokenizer = flags.architecture(start.stored), flags.required_tokenizer(start.stored)
    record, companions = flags.record(start.stored, config)
    stops = stop_ids(record, companions, tokenizer)
    splits = open_splits(given, flags, tokenizer, config.family == "t5", stops)
    require("train" in splits or settings.run.train_iters == 0, "There are no examples to train on. See --train-data.")
    evaluates = settings.output.eval_iters and set(splits) - {"train"}
    require(evaluates or not scoring.metrics, "--metrics needs examples to evaluate on. See --valid-data.")
    require(evaluates or settings.run.train_iters != 0, "There is nothing to evaluate on.")
    notices += _idle_flags(given, splits)
    if scoring.metrics:
        flags.review_decoding(start.stored)
    settings = _through_whole_epochs(settings, splits["train"].per_epoch if "train" in splits else 0)
    model = flags.for_pairs(config, [pair for samples in splits.values() for pair in samples.pairs], decoding)
    record = replace(record, adapter=_adapter(given, start, settings))
    if record.adapter and start.stored and start.stored.state and not start.resumes:
        notices.append(f"The adapters will need {start.stored.folder}, so see that its own run does not prune it.")
    model.has_dropout |= bool(record.lora and record.lora.lora_dropout)
    generator = Generator(decoding, config.vocab_size, stops, settings.run.seed)
    examples = " ".join(samples.fingerprint() for split, samples in splits.items() if split != "train")
    scorer = Scorer(scoring.metrics, generator, tokenizer, _output_folder(scoring, settings), examples)
    if scoring.input_record_file and is_first_rank() and not settings.cluster.dry_run:
        _record_inputs(Path(scoring.input_record_file).expanduser(), splits, tokenizer)
    open_data = partial(held, as_datasets(splits))
    return plan_job(settings, start, model, record, companions, open_data, tokenizer, notices, scorer)


def open_splits(
    given: Mapping[str, Any], flags: ModelFlags, tokenizer: Tokenizer, has_encoder: bool, stops: Collection[int]
) -> dict[str, PairSamples]:
    """The examples that the flags name, as tokens."""
    pairs, seed = PairsConfig.from_flags(given), RunConfig.from_flags(given).seed
    reader = ExampleReader(pairs, tokenizer, has_encoder, flags.chat_template)
    encoder = PairEncoder(tokenizer, pairs, DecodingConfig.from_flags(given).max_target_length, has_encoder, stops)
    return open_pairs(pairs, InstructionConfig.from_flags(given), reader, encoder, seed, flags.notices)


def _leaving_pretraining(start: Start) -> Start:
    """A pretraining run gives its weights alone, as its steps and its schedule mean nothing to these examples."""
    if not (start.state and "sequence length" in start.state["data"]):
        return start
    require(not start.is_own, f"--save {start.name} holds a pretraining run. Give it as --load, with a new --save.")
    notice = f"{start.name} is a pretraining run, so only its weights are taken, as with --finetune."
    return replace(start, resumes=False, notices=(*start.notices, notice))


def _with_defaults(given: Mapping[str, Any]) -> dict[str, Any]:
    for name in sorted(set(given) & set(_INSTEAD)):
        raise UserError(f"{flag_name(name)} does not apply, as examples differ in length. Use {_INSTEAD[name]}.")
    flags = {"eval_iters": sys.maxsize, **given}  # every example
    tasks = given.get("task_config_dir")
    has_examples = given.get("train_data") or (tasks and Path(tasks, "train_tasks.json").expanduser().exists())
    if not (has_examples or _LENGTHS & set(given)):
        flags["train_iters"] = 0
    return _only_evaluating(flags) if flags.get("train_iters") == 0 else flags


def _only_evaluating(given: Mapping[str, Any]) -> dict[str, Any]:
    """It takes the weights that a run would start from, and leaves the run's checkpoints and results alone."""
    flags = {name: value for name, value in sparing_the_run(given).items() if not name.startswith(SAVING_OPTIONS)}
    if save := CheckpointConfig.from_flags(given).save_folder:
        flags.setdefault("output_dir", str(save / "evaluation" / "separate"))
    return flags


def _through_whole_epochs(settings: TrainingSettings, examples: int) -> TrainingSettings:
    """The last batch is filled from the next epoch, so that no example is left out."""
    run = settings.run
    if not examples or run.train_iters is not None or run.train_samples:
        return settings
    samples = math.ceil((run.train_epochs or 1) * examples)
    sizes = run.batch_sizes(settings.layout.replicas)
    whole_steps = sizes.samples_in(sizes.steps_between(0, samples - 1) + 1)
    return replace(settings, run=replace(run, train_epochs=None, train_samples=whole_steps))


def _idle_flags(given: Mapping[str, Any], splits: Collection[str]) -> list[str]:
    idle = [
        (not given.get("metrics"), set(DecodingConfig.options()) - {"max_target_length"}, "without --metrics"),
        ("data_dir" in given, {name for name in PairsConfig.options() if "_field" in name}, "with --data-dir"),
        ("train" not in splits, {"max_train_examples", "n_dataset_fractions"}, "without examples to train on"),
        (set(splits) == {"train"}, {"eval_target", "eval_interval", "max_eval"}, "without examples to evaluate on"),
        (not given["eval_iters"], {"valid_data", "test_data"}, "with --eval-iters 0"),
    ]
    return idle_notices(given, idle)


def _adapter(given: Mapping[str, Any], start: Start, settings: TrainingSettings) -> Mapping[str, Any] | None:
    stored, named = start.stored, {name: given[name] for name in LoraConfig.options() if name in given}
    if stored and start.resumes and (before := stored.record.lora):
        for name, value in named.items():
            was = getattr(before, name)
            require(value == was, f"{flag_name(name)} is {value}, but the run in {stored.folder} has {was}.")
        config, base = before, stored.base
        assert base and stored.record.adapter
        name = given.get("base_model", stored.record.adapter["base"])
    elif named:
        require(stored, "LoRA adapts a trained model. Add --load.")
        config, base, name = LoraConfig.from_flags(given), stored, start.name
    else:
        return None
    assert base
    require("keep_tokens" not in given, "LoRA cannot store a trimmed model. Trim it first, with convert --keep-tokens.")
    require(
        not config.lora_dropout or settings.layout.tp == 1 or settings.layout.sequence_parallel,
        "--lora-dropout needs sequence parallelism under --tp. Drop --no-sequence-parallel.",
    )
    is_local = Path(name).expanduser().is_dir()
    return adapter_record(config, base, os.path.abspath(base.folder) if is_local else name)


def _output_folder(scoring: ScoringConfig, settings: TrainingSettings) -> Path | None:
    if settings.cluster.dry_run:
        return None
    if scoring.output_dir is None:
        return settings.checkpoint.save_folder and settings.checkpoint.save_folder / "evaluation"
    folder = Path(scoring.output_dir).expanduser()
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"Cannot write to --output-dir {folder}: {error.strerror}.") from None
    require(os.access(folder, os.W_OK), f"Cannot write to --output-dir {folder}.")
    return folder


def _record_inputs(path: Path, splits: Mapping[str, PairSamples], tokenizer: Tokenizer) -> None:
    rows = (
        {"split": split}
        | {side: tokenizer.decode(getattr(pair, side), keep_special=True) for side in ("source", "target")}
        | {"source_ids": pair.source.tolist(), "target_ids": pair.target.tolist()}
        | {"loss_mask": pair.loss_mask.astype(int).tolist()}
        for split, samples in splits.items()
        for pair in samples.pairs
    )
    write_lines(path, rows)
