"""The parts of planning a fine-tuning job that only preference pairs need."""

from collections.abc import Mapping
from dataclasses import replace

from megatron_lite.config.architecture import Architecture
from megatron_lite.config.settings import FinetuneSettings
from megatron_lite.data.sft.dataset import SftDataset
from megatron_lite.training.job import Job
from megatron_lite.training.model_source import ModelSource
from megatron_lite.training.reference import plan_reference
from megatron_lite.utils.errors import require


def require_one_objective(settings: FinetuneSettings) -> None:
    if not settings.preferences.reads_pairs:
        return
    given = f"--objective {settings.preferences.objective}"
    require(not settings.distillation.teacher, f"--teacher and {given} each decide the loss. Give one of them.")
    require(not settings.instructions.data_dir, f"{given} needs pairs, which --data-dir has not. Give --train-data.")
    require(not settings.optimizer.z_loss_coeff, f"--z-loss-coeff belongs to the cross-entropy, and not to {given}.")


def without_own_dropout(config: Architecture, settings: FinetuneSettings, notices: list[str]) -> Architecture:
    """Turns off the dropout that no flag asks for, as its noise would drown the margins between log-probabilities."""
    quiet = config.without_dropout(kept=settings.architecture)
    if quiet != config:
        notices.append(f"--objective {settings.preferences.objective} trains without the model's own dropout.")
    return quiet


def with_planned_reference(job: Job, splits: Mapping[str, SftDataset], source: ModelSource) -> Job:
    settings, consumed = job.settings, job.load_plan.train_state.consumed_samples
    reads = [
        (samples, range(consumed, job.total_samples) if split == "train" else range(samples.per_epoch))
        for split, samples in splits.items()
        if split == "train" or settings.output.eval_iters
    ]
    reference = plan_reference(job.load_plan, settings, job.record, not job.steps, source.open, reads)
    if reference.model and reference.model.weights.tensors:  # a dry run needs none
        reference.model.weights.require_match(job.model.logical_tensors())
    return replace(job, reference=reference)
