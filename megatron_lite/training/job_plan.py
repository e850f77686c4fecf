"""Checks a training job against its model, its data and any checkpoint, and settles its length."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from megatron_lite.checkpoint.stored_model import ModelRecord, StoredModel
from megatron_lite.config.lora import LoraConfig
from megatron_lite.config.options import UnusedFlagRule, flag_name
from megatron_lite.config.settings import TrainingSettings
from megatron_lite.data.pretrain.splits import Datasets
from megatron_lite.data.samples import SizedSamples
from megatron_lite.data.tokenizers.tokenizer import Tokenizer
from megatron_lite.generation.scorer import Scorer
from megatron_lite.kernels.apex import require_apex
from megatron_lite.kernels.fp8 import require_fp8_device
from megatron_lite.layers.lora import adapter_tensors
from megatron_lite.layers.objective import ACCURACY, LOSS, Loss, Metric
from megatron_lite.layers.preferences import REWARD_ACCURACY
from megatron_lite.models.model import Model
from megatron_lite.optim.learning_rate import LearningRateSchedule
from megatron_lite.optim.registry import optimizer_named
from megatron_lite.pipeline.partition import partition_model
from megatron_lite.sharding.freezing import frozen_tensors
from megatron_lite.sharding.parameters import WEIGHT, declared_parameters
from megatron_lite.training.expert_load import LOAD_METRICS
from megatron_lite.training.fp8 import check_fp8_model
from megatron_lite.training.job import Job
from megatron_lite.training.load_plan import LoadPlan
from megatron_lite.training.optimizer_checks import optimizer_notices, require_stored_state, trained_tensors
from megatron_lite.training.state import resumed_schedule
from megatron_lite.training.z_loss import require_z_loss_applies
from megatron_lite.utils.errors import require
from megatron_lite.utils.machine import require_extra
from megatron_lite.zero.deepspeed_setup import require_deepspeed

# The figures that every run logs, whose names no term of a model may take.
_RESERVED_TERMS = (
    *("step", "skipped", "grad_norm", "lr", "param_norm", "consumed_samples", "consumed_tokens", "batch_size", "ppl"),
    *("step_time_s", "data_time_s", "gradient_time_s", "update_time_s", "tokens_per_s", "peak_memory_mib", "mfu"),
    *("loss_scale", *LOAD_METRICS),
)


def require_installed(settings: TrainingSettings) -> None:
    """Raises `UserError` if a setting needs a package that is missing."""
    optimizer_named(settings.optimizer.optimizer).require_installed()
    if settings.cluster.dry_run:  # the cluster may have packages that this machine lacks
        return
    if settings.compute.use_apex:
        require_apex(settings.compute.device)
    if settings.compute.fp8_format:
        require_fp8_device(settings.compute.device)
    if settings.layout.deepspeed:
        require_deepspeed(settings.compute)
    if settings.output.wandb_project:
        require_extra("wandb", "wandb", "--wandb-project")


def require_valid_terms(model: Model) -> None:
    terms = model.loss_terms()
    for name, term in terms.items():
        require(isinstance(term, Metric), f"The term {name!r} is {term!r}, but must be a Loss or a Metric.")
        is_taken = name in _RESERVED_TERMS or (name == ACCURACY and LOSS not in terms)
        require(not is_taken, f"Every run logs a figure named {name!r}. Give that term another name.")
    require(isinstance(terms.get(LOSS, Loss()), Loss), "The term named 'loss' must be a Loss.")


def plan_job(
    settings: TrainingSettings,
    load_plan: LoadPlan,
    model: Model,
    *,
    record: ModelRecord,
    tokenizer_files: Mapping[str, bytes],
    open_data: Callable[..., Datasets],
    tokenizer: Tokenizer | None = None,
    notices: Sequence[str] = (),
    scorer: Scorer | None = None,
    freeze_patterns: Sequence[str] = (),
    teacher: StoredModel | None = None,
) -> Job:
    """Checks a job and settles its length. `open_data` takes the keywords of `open_datasets`."""
    load_plan = load_plan if settings.checkpoint.load_optim else _without_optimizer(load_plan, settings)
    run, state = settings.run, load_plan.train_state
    partition_model(model, settings.layout)
    require_valid_terms(model)
    require_z_loss_applies(model, settings.optimizer.z_loss_coeff)
    frozen = frozen_tensors(model.unsplit(), [*freeze_patterns, *settings.optimizer.freeze])
    trained = trained_tensors(model, record.lora, frozen, settings.optimizer)
    sizes = run.batch_sizes(settings.layout.replicas)
    _require_matching_tensors(load_plan, model, record.lora, frozen)
    samples = run.samples(sizes, model.seq_length, lambda: open_data().train.per_epoch)
    # Earlier steps may have had another batch size.
    if run.train_iters is None:
        steps = state.step + sizes.steps_between(state.consumed_samples, samples)
    else:
        steps = run.train_iters
        samples = sizes.samples_in(max(0, steps - state.step), state.consumed_samples)
    open_data = partial(open_data, train_samples=samples)
    data = open_data(tokenizer=tokenizer)
    settings = _with_intervals_in_steps(settings, data.train.per_epoch, sizes.full)
    optimizer_class = optimizer_named(settings.optimizer.optimizer)
    notices = [*load_plan.notices, *notices, *settings.training_notices(), *optimizer_notices(settings)]
    notices += [*data.notices, *_on_reused_names(model), *check_fp8_model(model, settings.compute)]
    notices += settings.unused_flag_notices(
        UnusedFlagRule(not load_plan.resumes, ["load_optim"], "as no run is resumed"),
        UnusedFlagRule(record.lora and not record.lora.trained_rows, ["decoupled_lr", "decoupled_min_lr"], "with LoRA"),
    )
    if frozen and load_plan.stored and settings.compute.precision not in ("fp32", record.dtype):
        notices.append(f"Frozen weights are held only in {settings.compute.precision}, and are saved so rounded.")
    _check_evaluation(settings, data, scorer, notices)
    identity: dict[str, Any] = {"data": data.fingerprint, "seed": run.seed}
    if not isinstance(data.train, SizedSamples):
        identity["sequence length"] = model.seq_length
    if data.objective:
        identity["objective"] = data.objective
    job = Job(
        settings=settings,
        model=model,
        record=replace(record, dtype=settings.compute.precision or record.dtype),
        tokenizer_files=tokenizer_files,
        open_data=open_data,
        load_plan=load_plan,
        batch_sizes=sizes,
        steps=steps,
        schedule=LearningRateSchedule.create(settings.learning_rate, sizes.full, samples),
        optimizer_class=optimizer_class,
        frozen=frozen,
        data_identity=identity,
        notices=notices,
        scorer=scorer,
        mix_history=data.resumable_history,
        evaluation_fingerprint=data.evaluation_fingerprint,
        teacher=teacher,
        teacher_fingerprint=teacher.weights.fingerprint() if teacher and teacher.weights.tensors else None,
    )
    if not (load_plan.stored and load_plan.state and state.step < steps):
        return job
    require_stored_state(load_plan.stored, trained, settings.optimizer)
    return _resumed(job, load_plan.state)


def _without_optimizer(plan: LoadPlan, settings: TrainingSettings) -> LoadPlan:
    """Applies --no-load-optim. The schedule starts anew too, unless it is overridden."""
    if plan.stored is None or plan.state is None:
        return plan
    progress, notices = plan.train_state, plan.notices
    if not settings.checkpoint.override_lr_scheduler:
        progress = replace(progress, updated_samples=0)
        notices += ("--no-load-optim starts the learning rate from its warm-up again. Drop it for an exact resume.",)
    state = {**plan.state, "has_learnt": plan.has_learnt, "progress": progress.to_stored()}
    stored = replace(plan.stored, tensors={WEIGHT: plan.stored.tensors[WEIGHT]}, state=state)
    return replace(plan, stored=stored, notices=notices)


def _on_reused_names(model: Model) -> list[str]:
    """Returns a notice if two weights of one block have the same name, which ties them and is most often a slip."""
    for block in model.unsplit():
        uses = Counter(sharding.name for _, _, sharding in declared_parameters(block))
        if reused := [name for name, count in uses.items() if count > 1]:
            return [f"Several parts of one block are named {reused[0]}, so they share that weight."]
    return []


def _require_matching_tensors(plan: LoadPlan, model: Model, lora: LoraConfig | None, frozen: frozenset[str]) -> None:
    whole = model.logical_tensors()
    require(len(frozen) < len(whole) or not whole, "Every tensor of the model is frozen, so there is nothing to train.")
    saved = adapter_tensors(model.unsplit(), lora) if lora else whole
    if plan.stored is None or not plan.stored.weights.tensors:  # a dry run needs no weights
        return
    plan.stored.weights.require_match(whole)
    if not plan.resumes:
        return
    advice = "Take only its weights, with --load, --finetune and a new --save."
    require(
        (plan.stored.base is None) == (lora is None),
        f"{plan.stored.folder} is a run {'without' if lora else 'with'} LoRA, which this one cannot continue. {advice}",
    )
    plan.stored.tensors[WEIGHT].require_match(saved)
    for state_name in plan.stored.optimizer_state_names:
        stored = plan.stored.tensors[state_name]
        stored.require_match({name: tensor for name, tensor in saved.items() if name in stored.tensors})


def _resumed(job: Job, state: Mapping[str, Any]) -> Job:
    settings, schedule, notices = job.settings, job.schedule, list(job.notices)
    has_begun = job.load_plan.train_state.step > 0  # what --train-iters 0 saves has not
    if has_begun and settings.checkpoint.load_optim:
        schedule = resumed_schedule(LearningRateSchedule.from_stored(state["schedule"]), schedule, settings.checkpoint)
    noted = ["data"] if job.mix_history and job.load_plan.mix_history else []  # by the change of mix
    if changed := [key for key, now in job.data_identity.items() if state["data"].get(key) != now and key not in noted]:
        notices.append(f"The checkpoint had another {' and '.join(changed)}, so this run reads other samples.")
    if noted and state.get("evaluation_data") != job.evaluation_fingerprint:
        notices.append("The checkpoint had other validation or test data, so their scores cannot be compared.")
    if job.teacher_fingerprint and state.get("teacher") not in (None, job.teacher_fingerprint):
        notices.append("--teacher has other weights than before the checkpoint, so the loss changes from here on.")
    for name, before in state.get("settings", {}).items():
        if (now := job.noted_settings.get(name, before)) != before:
            notices.append(f"{flag_name(name)} was {before} in the checkpoint, and is {now} from here on.")
    return replace(job, schedule=schedule, notices=notices)


def _with_intervals_in_steps(settings: TrainingSettings, per_epoch: int | None, batch: int) -> TrainingSettings:
    def steps(name: str, epochs: float) -> dict[str, Any]:
        require(name not in settings.explicit, f"{flag_name(name)} and {flag_name(name)}-epochs set the same thing.")
        require(per_epoch, f"This data is endless, so it has no epochs. Use {flag_name(name)}.")
        return {name: max(1, int(epochs * (per_epoch or 0) / batch)), f"{name}_epochs": None}

    if epochs := settings.output.eval_interval_epochs:
        settings = replace(settings, output=replace(settings.output, **steps("eval_interval", epochs)))
    if epochs := settings.checkpoint.save_interval_epochs:
        settings = replace(settings, checkpoint=replace(settings.checkpoint, **steps("save_interval", epochs)))
    return settings


def _check_evaluation(settings: TrainingSettings, data: Datasets, scorer: Scorer | None, notices: list[str]) -> None:
    output, checkpoint = settings.output, settings.checkpoint
    if output.eval_iters and data.why_no_valid:
        is_wanted = settings.explicit & {"split", "eval_iters", "eval_interval", "eval_interval_epochs"}
        require(not is_wanted, f"{data.why_no_valid} --eval-iters 0 turns evaluation off.")
        notices.append(f"There will be no validation. {data.why_no_valid}")
    evaluates = output.eval_iters and (data.valid or data.test)
    require(evaluates or not output.zero_shot_evaluation, "--zero-shot-evaluation needs data to evaluate on.")
    if checkpoint.best_metric is None:
        return
    given = f"--metric-for-best-model {checkpoint.metric_for_best_model}"
    known = ["valid_loss", "train_loss", *(scorer.names if scorer else ())]
    known += [f"valid_{REWARD_ACCURACY}"] if settings.preferences.reads_pairs else []
    require(checkpoint.best_metric in known, f"{given} is none of this run's scores: {', '.join(known)}.")
    if checkpoint.save_total_limit <= 0:
        notices.append(f"{given} has no effect without --save-total-limit, as all checkpoints are kept.")
    if checkpoint.best_metric != "train_loss":
        require(output.eval_iters and data.valid, f"{given} needs evaluation: see --split and --eval-iters.")
        if data.has_changing_validation:
            notices.append(
                f"Validation follows the mix, so {given} compares losses on different data, and can delete the better "
                "checkpoint. --train-data-path with --valid-data-path keeps it fixed."
            )
        if (checkpoint.save_interval or 0) % output.eval_interval:
            notices.append("--save-interval is no multiple of --eval-interval. Checkpoints without a score rank last.")
