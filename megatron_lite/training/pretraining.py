"""Plans a pretraining job: next-token prediction for a decoder, or span corruption for an encoder and a decoder."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from megatron_lite.config.data import TokenizerConfig
from megatron_lite.config.options import UnusedFlagRule, flag_name
from megatron_lite.config.settings import PretrainSettings
from megatron_lite.data.indexed.text_cache import with_tokenized
from megatron_lite.data.pretrain.builtin_sample import SAMPLE_VOCAB_SIZE, build_sample
from megatron_lite.data.pretrain.document_mask import with_eod
from megatron_lite.data.pretrain.mixing import RunStart
from megatron_lite.data.pretrain.span_corruption import SpanCorruptionDataset, sentinel_ids
from megatron_lite.data.pretrain.splits import Datasets, open_datasets
from megatron_lite.data.samples import Samples
from megatron_lite.data.tokenizers.tokenizer import Tokenizer
from megatron_lite.models.family import Transformer
from megatron_lite.models.registry import default_family
from megatron_lite.training.job import Job
from megatron_lite.training.job_plan import plan_job, require_installed
from megatron_lite.training.load_plan import as_eval_only
from megatron_lite.training.model_source import ModelSource
from megatron_lite.training.teacher import attach_teacher
from megatron_lite.utils.errors import UserError, require

_OpenData = Callable[..., Datasets]


def plan_pretraining(settings: PretrainSettings, is_encoder_decoder: bool, scratch: Path) -> Job:
    """Returns the checked job. If the settings name no data, the built-in sample is made in `scratch`."""
    require_installed(settings)
    shape_options = default_family(is_encoder_decoder).model.config_class.shape_options
    names_model = bool(settings.explicit & {"model", "load", "pretrained_checkpoint", *shape_options})
    or_text = "" if is_encoder_decoder else " or --train-data FILE"
    no_data = f"There is no data to train on. Give --data-path PREFIX{or_text}, or try out --mock-data."
    is_demo = not settings.names_data
    require(not (is_demo and (names_model or settings.distillation.teacher)), no_data)
    settings = as_eval_only(_with_sample(settings, scratch) if is_demo else settings)
    source = ModelSource(settings, is_encoder_decoder)
    plan = source.load_plan()
    if settings.run.train_iters == 0 and plan.stored and plan.stored.state:  # it is evaluated as its run would
        settings = replace(settings, data=settings.data.with_mix_of(plan.stored.state["progress"]["step"]))
    notices = source.notices
    if is_demo and plan.state:  # only the demo itself resumes on the sample
        sample = open_datasets(settings.data, 1, SAMPLE_VOCAB_SIZE, 0).fingerprint
        require(plan.state["data"]["data"] == sample, f"{plan.name} holds a run of yours. {no_data}")
    elif is_demo:
        notices.append("No model or data was named, so this trains the tiny preset briefly on a built-in sample.")
    elif not (names_model or plan.stored):
        notices.append("No model was named, so this trains the tiny preset. See --model and --load.")
    model = source.for_pretraining(plan.stored, settings.run.seq_length, settings.spans)
    tokenizer = source.tokenizer_for(plan.stored)
    teacher = attach_teacher(model, settings, tokenizer, notices)
    if is_encoder_decoder:
        open_data = _span_corruption(settings, model, tokenizer, notices)
    else:
        open_data = _next_token(settings, model, tokenizer, notices)
    notices += settings.unused_flag_notices(*model.unused_flag_rules())
    record, files = source.record(plan.stored, model.config)
    state, sizes = plan.train_state, settings.run.batch_sizes(settings.layout.replicas)
    start = RunStart(sizes, state.step, state.consumed_samples, plan.mix_history)
    job = plan_job(
        settings,
        plan,
        model,
        record=record,
        tokenizer_files=files,
        open_data=partial(open_data, start=start),
        tokenizer=tokenizer,
        notices=notices,
        teacher=teacher,
    )
    return replace(job, notices=[*job.notices, *_on_unrecorded_mix(job)])


def _on_unrecorded_mix(job: Job) -> list[str]:
    """Returns a notice if this run or its checkpoint does not record each source's position.

    Release 0.1.0, mock data and Megatron's order store only a fingerprint.
    """
    plan = job.load_plan
    if plan.mix_history and plan.train_state.step and not job.mix_history:
        return [
            "With this data or order, checkpoints no longer record where each source stood. To go back to the run's "
            f"sources without repeating or skipping samples, resume from step {plan.train_state.step}."
        ]
    if not (plan.state and plan.train_state.step and job.mix_history) or "mixes" in plan.state:
        return []
    if plan.state["data"]["data"] in ("mock", job.data_identity["data"]):
        return []
    return [
        "The checkpoint does not record where each source stood, so samples can be repeated or skipped. To avoid "
        f"that, give its own --data-path, and the new mix as --data-schedule {plan.train_state.step}: ..."
    ]


def _with_sample(settings: PretrainSettings, scratch: Path) -> PretrainSettings:
    require(not settings.tokenizer.tokenizer, "--tokenizer was given without data. Add --data-path PREFIX.")
    prefix, tokenizer = build_sample(scratch)
    data = replace(settings.data, data_path=(prefix,), tokenizer=tokenizer)
    return replace(settings, data=data, tokenizer=TokenizerConfig(tokenizer=tokenizer))


def _next_token(
    settings: PretrainSettings, model: Transformer, tokenizer: Tokenizer | None, notices: list[str]
) -> _OpenData:
    data = settings.data
    if settings.text.train_data:
        if tokenizer is None:
            raise UserError("--train-data is text, so it needs --tokenizer, or a --load that has one.")
        data = with_tokenized(data, settings.text, tokenizer, notices)
    elif about_text := sorted(settings.explicit & set(settings.text.options())):
        raise UserError(f"{flag_name(about_text[0])} is about text, and needs --train-data.")
    data = with_eod(data, tokenizer)
    require(
        not (data.reset_attention_mask and model.config.attention_dropout),
        "Attention dropout does not work with --reset-attention-mask. Give --attention-dropout 0.",
    )
    notices += settings.unused_flag_notices(
        UnusedFlagRule(data.reset_attention_mask, ["attention_backend"], "with --reset-attention-mask")
    )
    return partial(open_datasets, data, model.seq_length, model.config.vocab_size, settings.run.seed)


def _span_corruption(
    settings: PretrainSettings, model: Transformer, tokenizer: Tokenizer | None, notices: list[str]
) -> _OpenData:
    if flags := settings.data.eod_flags:
        raise UserError(f"{flags[0]} is for causal language models. Span corruption reads documents joined.")
    counts = settings.spans.counts(model.seq_length)
    vocab_size = model.config.vocab_size
    sentinels = sentinel_ids(tokenizer, vocab_size, counts.spans)
    notices.append(
        f"{counts.window} tokens give a source of {counts.source_length} and a target of {counts.target_length}. "
        f"The sentinels are the ids {sentinels[0]} to {sentinels[-1]}"
        + ("." if tokenizer else ", which the corpus must not use. --tokenizer would make sure of them.")
    )
    eos_id, seed = model.config.eos_id, settings.run.seed
    corrupt = partial(SpanCorruptionDataset, counts=counts, sentinels=sentinels, eos_id=eos_id)
    # Checkpoints store this text, and a resume compares it.
    objective = (
        f"{{'counts': SpanCounts(window={counts.window}, noise={counts.noise}, spans={counts.spans}), "
        f"'sentinels': {sentinels!r}, 'eos_id': {eos_id}}}"
    )
    open_windows = partial(open_datasets, settings.data, counts.window, vocab_size, seed)
    return partial(_open_corrupted, open_windows, corrupt, seed, objective)


def _open_corrupted(
    open_windows: _OpenData, corrupt: Callable[..., Samples], seed: int, objective: str, **details: Any
) -> Datasets:
    windows = open_windows(**details)
    if any(source.splits[0].mask is not None for source in windows.sources):
        windows.notices.append("The corpus's loss mask has no effect on span corruption.")
    # Evaluation has the same masks under every seed, so that runs can be compared.
    data = windows.wrapped(partial(corrupt, seed=0))
    return replace(data, train=corrupt(windows.train, seed=seed), objective=objective)
