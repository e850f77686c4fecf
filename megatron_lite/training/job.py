"""A training job: everything decided and checked before any rank starts work."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from megatron_lite import IMPORTED_AT
from megatron_lite.checkpoint.stored_model import ModelRecord
from megatron_lite.config.batch_sizes import BatchSizes
from megatron_lite.config.options import flag_name
from megatron_lite.data.datasets import Datasets
from megatron_lite.errors import require
from megatron_lite.models.blocks import Model
from megatron_lite.optim.learning_rate import LearningRateSchedule
from megatron_lite.optim.loss_scale import LossScale
from megatron_lite.optim.sgd import SGD
from megatron_lite.pipeline.partition import partition_blocks
from megatron_lite.training.progress import Progress, resumed_schedule
from megatron_lite.training.settings import TrainingSettings
from megatron_lite.training.start import Start


@dataclass(frozen=True)
class Job:
    """It travels to the ranks by pickle."""

    settings: TrainingSettings
    model: Model
    record: ModelRecord
    companions: Mapping[str, bytes]  # files that checkpoints carry, such as the tokenizer's
    open_data: Callable[[], Datasets]
    start: Start
    seq_length: int
    batch_sizes: BatchSizes
    steps: int
    schedule: LearningRateSchedule
    data_identity: Mapping[str, Any]  # what decides the samples
    noted_settings: Mapping[str, Any]  # a resume may change these, and is told so
    notices: Sequence[str]
    started_at: float

    @property
    def progress(self) -> Progress:
        return Progress(**self.start.state["progress"]) if self.start.state else Progress()

    def first_loss_scale(self) -> LossScale | None:
        config, stored = self.settings.loss_scale, (self.start.state or {}).get("loss_scale")
        if self.settings.compute.precision != "fp16":
            return None
        return LossScale(**stored) if stored and not config.loss_scale else LossScale.initial(config)

    def reason_not_to_run(self) -> str | None:
        switch = self.settings.control.kill_switch_path
        if switch and Path(switch).expanduser().exists():
            return f"The kill switch {switch} exists, so the run does not start. Remove that file to go on."
        if self.start.stored and self.start.resumes and self.progress.step >= self.steps:
            hint = "Raise its length to go on." if self.start.is_own else "Raise its length, or add --finetune."
            where = f"{self.start.stored.folder} is at step {self.progress.step} of {self.steps}"
            return f"This run is already finished: {where}. {hint}"
        return None


def plan_job(
    settings: TrainingSettings,
    start: Start,
    model: Model,
    record: ModelRecord,
    companions: Mapping[str, bytes],
    open_data: Callable[[], Datasets],
    seq_length: int,
    notices: Sequence[str] = (),
) -> Job:
    layout, run = settings.layout, settings.run
    model.check_tensor_parallel(layout.tp)
    partition_blocks(model.blocks(), layout)
    sizes = run.batch_sizes(layout.replicas)
    if start.stored:
        wanted = model.logical_tensors()
        for stored in start.stored.tensors.values():
            stored.require_match(wanted)
    data, remarks = open_data(), [*notices, *settings.notices()]
    _check_evaluation(settings, data, remarks)
    samples = run.samples(sizes, seq_length, data.train.per_epoch)
    progress = Progress(**start.state["progress"]) if start.state else Progress()
    # Earlier steps may have had another batch size.
    if run.train_iters is None:
        steps = progress.step + sizes.steps_between(progress.consumed_samples, samples)
    else:
        steps = run.train_iters
        samples = sizes.samples_in(max(0, steps - progress.step), progress.consumed_samples)
    schedule = LearningRateSchedule.create(settings.learning_rate, sizes.full, samples)
    identity = {"data": data.fingerprint, "seed": run.seed, "sequence length": seq_length}
    noted = {"global_batch_size": sizes.full, **asdict(settings.optimizer)}
    if (state := start.state) and progress.step < steps:
        _require_same_optimizer(start, settings)
        schedule = resumed_schedule(LearningRateSchedule(**state["schedule"]), schedule, settings.checkpoint)
        if changed := [name for name, value in identity.items() if state["data"].get(name) != value]:
            remarks.append(f"The checkpoint had another {' and '.join(changed)}, so this run reads other samples.")
        for name, before in state.get("settings", {}).items():
            if noted.get(name, before) != before:
                remarks.append(f"{flag_name(name)} was {before} in the checkpoint, and is {noted[name]} from here on.")
    record = replace(record, dtype=settings.compute.precision or record.dtype)
    return Job(
        settings,
        model,
        record,
        companions,
        open_data,
        start,
        seq_length,
        sizes,
        steps,
        schedule,
        identity,
        noted,
        remarks,
        IMPORTED_AT,
    )


def _require_same_optimizer(start: Start, settings: TrainingSettings) -> None:
    assert start.stored is not None
    stored = "sgd" if set(SGD.kinds) <= set(start.stored.tensors) else "adam"
    require(
        stored == settings.optimizer.optimizer,
        f"{start.stored.folder} holds the state of --optimizer {stored}. Keep that, or take only its weights, with "
        "--load, --finetune and a new --save.",
    )


def _check_evaluation(settings: TrainingSettings, data: Datasets, notices: list[str]) -> None:
    output, checkpoint = settings.output, settings.checkpoint
    if output.eval_iters and data.why_no_valid:
        is_wanted = settings.given & {"split", "eval_iters", "eval_interval"}
        require(not is_wanted, f"{data.why_no_valid} --eval-iters 0 turns evaluation off.")
        notices.append(f"There will be no validation. {data.why_no_valid}")
    if checkpoint.best_metric is None:
        return
    given = f"--metric-for-best-model {checkpoint.metric_for_best_model}"
    require(checkpoint.best_metric in ("valid_loss", "train_loss"), f"{given} is neither valid_loss nor train_loss.")
    if checkpoint.save_total_limit <= 0:
        notices.append(f"{given} has no effect without --save-total-limit, as all checkpoints are kept.")
    if checkpoint.best_metric != "train_loss":
        require(output.eval_iters and data.valid, f"{given} needs evaluation: see --split and --eval-iters.")
        if (checkpoint.save_interval or 0) % output.eval_interval:
            notices.append("--save-interval is no multiple of --eval-interval. Checkpoints without a score rank last.")
