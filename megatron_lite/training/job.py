"""A training job: everything decided and checked before any rank starts work."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import torch

from megatron_lite.checkpoint.loading import open_model, open_newest
from megatron_lite.checkpoint.stored_model import ModelRecord, StoredModel
from megatron_lite.config.checkpoint import CheckpointConfig, ControlConfig
from megatron_lite.config.layout import ComputeConfig, LayoutConfig
from megatron_lite.config.optimizer import LearningRateConfig, OptimizerConfig
from megatron_lite.config.options import Settings, flag_name
from megatron_lite.config.run import OutputConfig, RunConfig
from megatron_lite.data.datasets import Datasets
from megatron_lite.errors import require
from megatron_lite.models.blocks import Model
from megatron_lite.optim.apex import require_apex
from megatron_lite.optim.learning_rate import LearningRateSchedule
from megatron_lite.pipeline.partition import partition_blocks
from megatron_lite.training.progress import Progress, resumed_schedule


@dataclass(frozen=True)
class TrainingSettings:
    """The settings that do not depend on the kind of model or data."""

    layout: LayoutConfig
    compute: ComputeConfig
    run: RunConfig
    optimizer: OptimizerConfig
    learning_rate: LearningRateConfig
    checkpoint: CheckpointConfig
    control: ControlConfig
    output: OutputConfig
    given: frozenset[str] = frozenset()  # the options that the user named

    @classmethod
    def groups(cls) -> dict[str, type[Settings]]:
        return {name: group for name, group in cls.__annotations__.items() if name != "given"}

    @classmethod
    def from_flags(cls, given: Mapping[str, Any], world_size: int | None = None) -> Self:
        """`world_size` is the launcher's, if there is one."""
        groups: dict[str, Any] = {name: group.from_flags(given) for name, group in cls.groups().items()}
        groups["layout"] = groups["layout"].in_world(world_size)
        groups["compute"] = groups["compute"].on_machine(torch.cuda.is_available())
        return cls(**groups, given=frozenset(given))


@dataclass(frozen=True)
class Start:
    """What a run starts from. With nothing stored, that is random weights."""

    stored: StoredModel | None = None
    resumes: bool = False  # everything is restored, not just the weights
    is_own: bool = False  # it lies in --save

    @staticmethod
    def find(config: CheckpointConfig) -> "Start":
        save = config.save_folder
        if save and (newest := open_newest(save)):
            return Start(newest, resumes=True, is_own=True)
        is_model = save is not None and any((save / name).exists() for name in ("index.json", "config.json"))
        require(
            not is_model, f"--save {save} holds a model, not a run's checkpoints. Give it as --load, and a new --save."
        )
        if config.load is None or (save and Path(config.load).expanduser().resolve() == save.resolve()):
            return Start()
        stored = open_model(config.load)
        return Start(stored, resumes=stored.state is not None and not config.finetune)

    @property
    def state(self) -> Mapping[str, Any] | None:
        return self.stored.state if self.stored and self.resumes else None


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
    global_batch: int
    steps: int
    schedule: LearningRateSchedule
    data_identity: Mapping[str, Any]  # what decides the samples
    notices: Sequence[str]
    started_at: float

    @property
    def progress(self) -> Progress:
        return Progress(**self.start.state["progress"]) if self.start.state else Progress()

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
    started_at, layout, run = time.time(), settings.layout, settings.run
    if settings.compute.use_apex:
        require_apex(settings.compute.device)
    model.check_tensor_parallel(layout.tp)
    partition_blocks(model.blocks(), layout)
    global_batch = run.samples_per_step(layout.replicas)
    if start.stored:
        wanted = model.logical_tensors()
        for stored in start.stored.tensors.values():
            stored.require_match(wanted)
    data, remarks = open_data(), list(notices)
    _check_evaluation(settings, data, remarks)
    _check_profile(settings)
    steps = run.steps(global_batch, seq_length, data.train.per_epoch)
    schedule = LearningRateSchedule.create(settings.learning_rate, global_batch, steps * global_batch)
    identity = {"data": data.fingerprint, "seed": run.seed, "sequence length": seq_length}
    if state := start.state:
        if changed := [name for name, value in identity.items() if state["data"].get(name) != value]:
            remarks.append(f"The checkpoint had another {' and '.join(changed)}, so this run reads other samples.")
        if not run.train_iters:  # the length is in samples, of which earlier steps may have taken another number
            progress = Progress(**state["progress"])
            steps = progress.step + max(0, steps * global_batch - progress.consumed_samples) // global_batch
        if state["progress"]["step"] < steps:
            schedule = resumed_schedule(LearningRateSchedule(**state["schedule"]), schedule, settings.checkpoint)
    record = replace(record, dtype=settings.compute.precision or record.dtype)
    return Job(
        settings,
        model,
        record,
        companions,
        open_data,
        start,
        seq_length,
        global_batch,
        steps,
        schedule,
        identity,
        remarks,
        started_at,
    )


def _check_profile(settings: TrainingSettings) -> None:
    output, ranks = settings.output, settings.layout.world_size
    for name in settings.given:
        require(output.profile or not name.startswith("profile_"), f"{flag_name(name)} needs --profile.")
    require(max(output.profile_ranks) < ranks, f"--profile-ranks names {max(output.profile_ranks)}, of {ranks} ranks.")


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
