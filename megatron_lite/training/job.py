"""A training job: everything decided and checked before any rank starts work."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from megatron_lite.checkpoint.stored_model import ModelRecord
from megatron_lite.config.batch_sizes import BatchSizes
from megatron_lite.config.lora import LoraConfig
from megatron_lite.config.options import flag_name
from megatron_lite.data.datasets import Datasets
from megatron_lite.data.samples import SizedSamples
from megatron_lite.data.tokenizer import Tokenizer
from megatron_lite.errors import require
from megatron_lite.evaluation.scorer import Scorer
from megatron_lite.models.blocks import Model
from megatron_lite.models.lora import adapter_tensors, add_adapters, freeze
from megatron_lite.optim.learning_rate import LearningRateSchedule
from megatron_lite.optim.loss_scale import LossScale
from megatron_lite.optim.sgd import SGD
from megatron_lite.pipeline.partition import partition_blocks
from megatron_lite.tensor_parallel.initialization import RandomWeights
from megatron_lite.tensor_parallel.sharding import WEIGHT, TensorSource
from megatron_lite.training.progress import resumed_schedule
from megatron_lite.training.settings import TrainingSettings
from megatron_lite.training.start import Start
from megatron_lite.zero.engine import FROZEN


@dataclass(frozen=True)
class Job:
    """It travels to the ranks by pickle."""

    settings: TrainingSettings
    model: Model
    record: ModelRecord
    companions: Mapping[str, bytes]  # files that checkpoints carry, such as the tokenizer's
    open_data: Callable[[], Datasets]
    start: Start
    batch_sizes: BatchSizes
    steps: int
    schedule: LearningRateSchedule
    data_identity: Mapping[str, Any]  # what decides the samples
    notices: Sequence[str]
    scorer: Scorer | None

    @property
    def noted_settings(self) -> dict[str, Any]:
        """A resume may change these, and is told so."""
        return {"global_batch_size": self.batch_sizes.full, **asdict(self.settings.optimizer)}

    @property
    def lora(self) -> LoraConfig | None:
        return self.record.lora

    @property
    def unfinished_evaluation(self) -> list[str]:
        return self.start.unevaluated_splits if self.settings.output.eval_iters else []

    @property
    def adapt(self) -> Callable[[nn.Module], None] | None:
        if self.lora:
            return partial(add_adapters, self.lora)
        return None if self.steps or self.settings.checkpoint.save else freeze  # evaluation needs no optimizer

    def tensor_sources(self) -> dict[str, TensorSource]:
        """Where each kind of the engine's state comes from."""
        stored, random = self.start.stored, RandomWeights(self.settings.run.seed)
        if stored is None:
            return {FROZEN: random, WEIGHT: random}
        if self.start.resumes:
            return {FROZEN: (stored.base or stored).weights, **stored.tensors}
        return {FROZEN: stored.weights, WEIGHT: random if self.lora else stored.weights}

    def facts(self) -> dict[str, str]:
        """What all ranks must agree on, or they would hang or train different things."""
        stored = self.start.stored
        return {
            **self.settings.facts(),
            **{flag_name(name): str(value) for name, value in self.record.config.items()},
            "the data": " ".join(map(str, self.data_identity.values())),
            "the model": f"{self.model.describe()} of {len(self.model.blocks())} blocks",
            "LoRA": str(self.lora),
            "the scoring": self.scorer.describe() if self.scorer else "none",
            "the step that --save holds, which all machines must share,": str(self.start.progress.step),
            "the unfinished evaluation": str(self.unfinished_evaluation),
            "the weights": stored.weights.fingerprint() if stored else "random",
        }

    def first_loss_scale(self) -> LossScale | None:
        config, stored = self.settings.loss_scale, (self.start.state or {}).get("loss_scale")
        if self.settings.compute.precision != "fp16":
            return None
        return LossScale(**stored) if stored and not config.loss_scale else LossScale.initial(config)

    def reason_not_to_run(self) -> str | None:
        switch = self.settings.control.kill_switch_path
        if switch and Path(switch).expanduser().exists():
            return f"The kill switch {switch} exists, so the run does not start. Remove that file to go on."
        start = self.start
        if not (start.stored and start.resumes) or start.progress.step < self.steps or self.unfinished_evaluation:
            return None
        require(
            start.has_learnt or not self.steps,
            f"The run in {start.stored.folder} has ended without learning anything. Start again with a new --save.",
        )
        hint = "Raise its length to go on." if start.is_own else "Raise its length, or add --finetune."
        hint += " --train-iters 0 evaluates it again." * bool(self.scorer)
        where = f"{start.stored.folder} is at step {start.progress.step}, and the flags ask for {self.steps}"
        return " ".join([f"This run is already finished: {where}. {hint}", *start.notices])


def plan_job(
    settings: TrainingSettings,
    start: Start,
    model: Model,
    record: ModelRecord,
    companions: Mapping[str, bytes],
    open_data: Callable[..., Datasets],
    tokenizer: Tokenizer | None = None,
    notices: Sequence[str] = (),
    scorer: Scorer | None = None,
) -> Job:
    """`open_data` takes the keywords of `open_datasets`."""
    layout, run, seq_length = settings.layout, settings.run, model.seq_length
    model.check_layout(layout)
    partition_blocks(model.blocks(), layout)
    sizes = run.batch_sizes(layout.replicas)
    _require_matching_tensors(start, model, record.lora)
    samples = run.samples(sizes, seq_length, lambda: open_data().train.per_epoch)
    progress = start.progress
    # Earlier steps may have had another batch size.
    if run.train_iters is None:
        steps = progress.step + sizes.steps_between(progress.consumed_samples, samples)
    else:
        steps = run.train_iters
        samples = sizes.samples_in(max(0, steps - progress.step), progress.consumed_samples)
    open_data = partial(open_data, train_samples=samples)
    data = open_data(tokenizer=tokenizer)
    settings = _with_intervals_in_steps(settings, data.train.per_epoch, sizes.full)
    remarks = [*start.notices, *notices, *settings.notices(), *data.notices]
    _check_evaluation(settings, data, scorer, remarks)
    schedule = LearningRateSchedule.create(settings.learning_rate, sizes.full, samples)
    identity = {"data": data.fingerprint, "seed": run.seed}
    identity |= {} if isinstance(data.train, SizedSamples) else {"sequence length": seq_length}
    identity |= {"objective": data.objective} if data.objective else {}
    record = replace(record, dtype=settings.compute.precision or record.dtype)
    job = Job(settings, model, record, companions, open_data, start, sizes, steps, schedule, identity, remarks, scorer)
    return _resumed(job, start.state) if start.state and progress.step < steps else job


def _require_matching_tensors(start: Start, model: Model, lora: LoraConfig | None) -> None:
    adapters = adapter_tensors(model, lora) if lora else None
    if start.stored is None or not start.stored.weights.tensors:  # a dry run needs no weights
        return
    start.stored.weights.require_match(whole := model.logical_tensors())
    if start.resumes:
        require(
            (start.stored.base is None) == (lora is None),
            f"{start.stored.folder} is a run {'without' if lora else 'with'} LoRA, which this one cannot continue. "
            "Take only its weights, with --load, --finetune and a new --save.",
        )
        for stored in start.stored.tensors.values():
            stored.require_match(adapters or whole)


def _resumed(job: Job, state: Mapping[str, Any]) -> Job:
    stored, settings, notices = job.start.stored, job.settings, list(job.notices)
    assert stored is not None
    is_sgd = stored.moment_kinds == set(SGD.kinds)
    require(
        not stored.moment_kinds or is_sgd == (settings.optimizer.optimizer == "sgd"),
        f"{stored.folder} holds the state of --optimizer {'sgd' if is_sgd else 'adam'}. Keep that, or take only its "
        "weights, with --load, --finetune and a new --save.",
    )
    schedule = job.schedule
    if job.start.progress.step:  # what --train-iters 0 saves has not begun one
        schedule = resumed_schedule(LearningRateSchedule(**state["schedule"]), schedule, settings.checkpoint)
    if changed := [name for name, value in job.data_identity.items() if state["data"].get(name) != value]:
        notices.append(f"The checkpoint had another {' and '.join(changed)}, so this run reads other samples.")
    for name, before in state.get("settings", {}).items():
        if (now := job.noted_settings.get(name, before)) != before:
            notices.append(f"{flag_name(name)} was {before} in the checkpoint, and is {now} from here on.")
    return replace(job, schedule=schedule, notices=notices)


def _with_intervals_in_steps(settings: TrainingSettings, per_epoch: int | None, batch: int) -> TrainingSettings:
    def steps(name: str, epochs: float) -> dict[str, Any]:
        require(name not in settings.given, f"{flag_name(name)} and {flag_name(name)}-epochs set the same thing.")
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
        is_wanted = settings.given & {"split", "eval_iters", "eval_interval", "eval_interval_epochs"}
        require(not is_wanted, f"{data.why_no_valid} --eval-iters 0 turns evaluation off.")
        notices.append(f"There will be no validation. {data.why_no_valid}")
    evaluates = output.eval_iters and (data.valid or data.test)
    require(evaluates or not output.zero_shot_evaluation, "--zero-shot-evaluation needs data to evaluate on.")
    if checkpoint.best_metric is None:
        return
    given = f"--metric-for-best-model {checkpoint.metric_for_best_model}"
    known = ["valid_loss", "train_loss", *(scorer.names if scorer else ())]
    require(checkpoint.best_metric in known, f"{given} is none of this run's scores: {', '.join(known)}.")
    if checkpoint.save_total_limit <= 0:
        notices.append(f"{given} has no effect without --save-total-limit, as all checkpoints are kept.")
    if checkpoint.best_metric != "train_loss":
        require(output.eval_iters and data.valid, f"{given} needs evaluation: see --split and --eval-iters.")
        if (checkpoint.save_interval or 0) % output.eval_interval:
            notices.append("--save-interval is no multiple of --eval-interval. Checkpoints without a score rank last.")
