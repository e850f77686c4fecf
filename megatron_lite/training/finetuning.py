"""Plans a fine-tuning job: its examples, its adapters, and the scoring of what it generates."""

import math
import os
from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from megatron_lite.checkpoint.adapters import adapter_record
from megatron_lite.checkpoint.tokenizer_files import stop_ids
from megatron_lite.config.lora import LoraConfig
from megatron_lite.config.options import UnusedFlagRule, flag_name
from megatron_lite.config.preferences import DPO
from megatron_lite.config.settings import FinetuneSettings
from megatron_lite.data.pretrain.splits import already_open
from megatron_lite.data.sft.dataset import SftDataset
from megatron_lite.data.sft.encoder import SftEncoder
from megatron_lite.data.sft.examples import ExampleReader
from megatron_lite.data.sft.preferences import PreferenceReader
from megatron_lite.data.sft.splits import as_datasets, open_sft_splits
from megatron_lite.data.tokenizers.tokenizer import Tokenizer
from megatron_lite.distributed.rank_info import is_first_rank
from megatron_lite.generation.generator import Generator
from megatron_lite.generation.scorer import Scorer
from megatron_lite.layers.preferences import PREFERENCE_OBJECTIVES
from megatron_lite.training.example_order import choose_packing, with_resumed_mix
from megatron_lite.training.job import Job
from megatron_lite.training.job_plan import plan_job, require_installed
from megatron_lite.training.load_plan import LoadPlan, as_eval_only
from megatron_lite.training.model_source import ModelSource
from megatron_lite.training.preference_plan import require_one_objective, with_planned_reference, without_own_dropout
from megatron_lite.training.teacher import attach_teacher
from megatron_lite.utils.errors import UserError, require
from megatron_lite.utils.files import write_lines
from megatron_lite.utils.machine import require_extra


def plan_finetuning(settings: FinetuneSettings) -> Job:
    require_installed(settings)
    require_one_objective(settings)
    scoring = settings.scoring
    if "rouge" in scoring.metrics:
        require_extra("rouge", "rouge_score", "--metrics rouge")
    output_folder = _output_folder(settings)
    settings = as_eval_only(settings, may_save=False)
    source = ModelSource(settings)
    plan = source.load_plan()
    notices = source.notices
    require(plan.stored or source.names_sizes, "There is no model to tune. Give --load, or --model for random weights.")
    config, tokenizer = source.architecture(plan.stored), source.required_tokenizer(plan.stored)
    record, files = source.record(plan.stored, config)
    stops = stop_ids(record, files, tokenizer)
    splits = open_splits(settings, source, tokenizer, source.family(plan.stored).model.is_encoder_decoder, stops)
    require("train" in splits or settings.run.train_iters == 0, "There are no examples to train on. See --train-data.")
    evaluates = settings.output.eval_iters and set(splits) - {"train"}
    require(evaluates or not scoring.metrics, "--metrics needs examples to evaluate on. See --valid-data.")
    require(evaluates or settings.run.train_iters != 0, "There is nothing to evaluate on.")
    notices += _unused_flag_notices(settings, splits)
    if scoring.metrics:
        source.review_decoding(plan.stored, settings.decoding)
    settings = _round_up_to_whole_steps(settings, splits["train"].per_epoch if "train" in splits else 0)
    sequences = (sequence for samples in splits.values() for sequence in samples.sequences())
    trained = without_own_dropout(config, settings, notices) if settings.preferences.reads_pairs else config
    model = source.for_examples(plan.stored, trained, sequences, settings.decoding.max_target_length)
    if settings.preferences.reads_pairs:
        model.objective = PREFERENCE_OBJECTIVES[settings.preferences.objective](settings.preferences)
    teacher = attach_teacher(model, settings, tokenizer, notices)
    record = replace(record, adapter=_adapter(settings, plan, source))
    if record.adapter and plan.stored and plan.stored.state and not plan.resumes:
        notices.append(f"The adapters will need {plan.stored.folder}, so see that its own run does not prune it.")
    model.has_dropout |= bool(record.lora and record.lora.lora_dropout)
    packing = choose_packing(settings, model, record.lora, notices)
    settings = replace(settings, examples=replace(settings.examples, packing=packing is not None))
    splits = {split: replace(samples, packing=packing) for split, samples in splits.items()}
    if "train" in splits:
        splits["train"] = with_resumed_mix(splits["train"], plan, notices)
    generator = Generator(settings.decoding, config.vocab_size, stops, settings.run.seed)
    evaluated = " ".join(samples.fingerprint() for split, samples in splits.items() if split != "train")
    if scoring.input_record_file and is_first_rank() and not settings.cluster.dry_run:
        _record_inputs(Path(scoring.input_record_file).expanduser(), splits, tokenizer)
    job = plan_job(
        settings,
        plan,
        model,
        record=record,
        tokenizer_files=files,
        open_data=partial(already_open, as_datasets(splits)),
        tokenizer=tokenizer,
        notices=notices,
        scorer=Scorer(scoring.metrics, generator, tokenizer, output_folder, evaluated),
        teacher=teacher,
    )
    job = replace(job, example_mix=splits["train"].mix if "train" in splits else None)
    return with_planned_reference(job, splits, source) if settings.preferences.objective == DPO else job


def open_splits(
    settings: FinetuneSettings, source: ModelSource, tokenizer: Tokenizer, has_encoder: bool, stops: Collection[int]
) -> dict[str, SftDataset]:
    """Reads and encodes the examples that the settings name."""
    config = settings.examples
    reads_pairs = settings.preferences.reads_pairs
    # A dialogue's last question is at the end of its prompt.
    encoder = SftEncoder(
        tokenizer, config, settings.decoding.max_target_length, has_encoder, stops, cuts_start=reads_pairs
    )
    reader = ExampleReader(config, tokenizer, has_encoder, source.chat_template)
    if reads_pairs:
        require(not has_encoder, f"--objective {settings.preferences.objective} is for causal models, and T5 is none.")
        prompt_key = config.source_field if "source_field" in settings.explicit else config.messages_field
        reader = PreferenceReader(config, settings.preferences, prompt_key, encoder, source.chat_template)
    return open_sft_splits(config, settings.instructions, reader, encoder, settings.run.seed, source.notices)


def _round_up_to_whole_steps(settings: FinetuneSettings, examples: int) -> FinetuneSettings:
    """Fills the last batch from the next epoch, so that no example is left out."""
    run = settings.run
    if not examples or run.train_iters is not None or run.train_samples:
        return settings
    samples = math.ceil((run.train_epochs or 1) * examples)
    sizes = run.batch_sizes(settings.layout.replicas)
    whole_steps = sizes.samples_in(sizes.steps_between(0, samples - 1) + 1)
    return replace(settings, run=replace(run, train_epochs=None, train_samples=whole_steps))


def _unused_flag_notices(settings: FinetuneSettings, splits: Collection[str]) -> list[str]:
    decoding = set(settings.decoding.options()) - {"max_target_length"}
    fields = ["source_field", "target_field", "eval_target_field", "messages_field"]
    evaluating = ["eval_target_field", "eval_interval", "eval_interval_epochs", "max_eval_examples"]
    return settings.unused_flag_notices(
        UnusedFlagRule(not settings.scoring.metrics, decoding, "without --metrics"),
        UnusedFlagRule(settings.instructions.data_dir, fields, "with --data-dir"),
        UnusedFlagRule(
            "train" not in splits, ["max_train_examples", "n_dataset_fractions"], "without examples to train on"
        ),
        UnusedFlagRule(set(splits) == {"train"}, evaluating, "without examples to evaluate on"),
        UnusedFlagRule(not settings.output.eval_iters, ["valid_data", "test_data"], "with --eval-iters 0"),
        *settings.preferences.unused_flag_rules(),
    )


def _adapter(settings: FinetuneSettings, plan: LoadPlan, source: ModelSource) -> Mapping[str, Any] | None:
    """Returns a checkpoint's record of the LoRA adapters, if the run has any."""
    stored = plan.stored
    if stored and plan.resumes and (config := stored.record.lora):
        for option, value in settings.lora.items():
            was = getattr(config, option)
            require(value == was, f"{flag_name(option)} is {value}, but the run in {stored.folder} has {was}.")
        assert stored.base and stored.record.adapter
        base, name = stored.base, settings.model.base_model or stored.record.adapter["base"]
    elif not settings.lora:
        return None
    elif stored:
        config = replace(LoraConfig.from_values(settings.lora), trained_rows=source.rows_of_new_tokens(stored))
        base, name = stored, plan.name
    else:
        raise UserError("LoRA adapts a trained model. Add --load.")
    require(
        not settings.model.keep_tokens, "LoRA cannot store a trimmed model. Trim it first, with convert --keep-tokens."
    )
    require(
        not config.lora_dropout or settings.layout.tp == 1 or settings.layout.sequence_parallel,
        "--lora-dropout needs sequence parallelism under --tp. Drop --no-sequence-parallel.",
    )
    is_local = Path(name).expanduser().is_dir()
    return adapter_record(config, base, os.path.abspath(base.folder) if is_local else name)


def _output_folder(settings: FinetuneSettings) -> Path | None:
    save = settings.checkpoint.save_folder
    if settings.cluster.dry_run:
        return None
    if settings.scoring.output_dir is None:
        # An evaluation by itself leaves a run's own results alone.
        return save and save / ("evaluation/separate" if settings.run.train_iters == 0 else "evaluation")
    folder = Path(settings.scoring.output_dir).expanduser()
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"Cannot write to --output-dir {folder}: {error.strerror}.") from None
    require(os.access(folder, os.W_OK), f"Cannot write to --output-dir {folder}.")
    return folder


def _record_inputs(path: Path, splits: Mapping[str, SftDataset], tokenizer: Tokenizer) -> None:
    """Writes --input-record-file: every example as the model sees it."""
    rows = (
        {
            "split": split,
            "source": tokenizer.decode(example.source.tolist(), keep_special=True),
            "target": tokenizer.decode(example.target.tolist(), keep_special=True),
            "source_ids": example.source.tolist(),
            "target_ids": example.target.tolist(),
            "loss_mask": example.loss_mask.astype(int).tolist(),
        }
        for split, samples in splits.items()
        for example in samples.sequences()
    )
    write_lines(path, rows)
