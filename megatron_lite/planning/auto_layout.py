"""--layout auto: fills in the flags that a job leaves open with the planner's best choice."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, TypeVar

from megatron_lite.config.flags import as_flags
from megatron_lite.config.settings import TrainingSettings
from megatron_lite.layers.lora import adapter_tensors
from megatron_lite.models.model import Model
from megatron_lite.optim.registry import optimizer_named
from megatron_lite.planning.picture import write_timeline
from megatron_lite.planning.search import rank_layouts
from megatron_lite.planning.step_time import step_timeline
from megatron_lite.sharding.parameters import LogicalTensor
from megatron_lite.training.job import Job
from megatron_lite.utils.errors import require

AnyTraining = TypeVar("AnyTraining", bound=TrainingSettings)


def with_planned_layout(job: Job) -> Job:
    """Returns the job with its layout settled. One without --layout auto is returned as it is."""
    if job.settings.given_layout is None:
        return job
    has_lora_dropout = bool(job.lora and job.lora.lora_dropout)
    settings, notices = settle_layout(job.model, job.settings, _trained_share(job), has_lora_dropout)
    return replace(job, settings=settings, notices=[*notices, *job.notices, *settings.layout_notices()])


def settle_layout(
    model: Model, settings: AnyTraining, trained_share: float = 1.0, has_lora_dropout: bool = False
) -> tuple[AnyTraining, list[str]]:
    """Returns the settings with the planner's choices in them, and the notices that tell the user of those."""
    if settings.given_layout is None:
        return settings, []
    require(
        type(model).usage is not Model.usage,
        f"--layout auto needs a model's memory and traffic, and {type(model).__name__} has no `usage` method that "
        "describes them. Give the layout flags instead.",
    )
    cluster = settings.cluster
    held, notices = held_options(model, settings, has_lora_dropout)
    (plan,) = rank_layouts(model, settings, 1, held, trained_share)
    candidate = plan.candidate
    if cluster.timeline and not cluster.dry_run:  # which draws it itself
        write_timeline(cluster.timeline, step_timeline(candidate, cluster), candidate.layout)
    chosen = as_flags({name: value for name, value in plan.choices.items() if name not in settings.explicit}, ())
    choice = (
        f"--layout auto chose {' '.join(chosen) or 'nothing, as all was given,'} for {cluster.gpus} x {cluster.gpu}. "
        f"It predicts {plan.time.seconds:,.3g} s a step and {plan.memory.total / 2**30:,.3g} GiB on the fullest rank."
    )
    run = replace(settings.run, micro_batch_size=candidate.micro_batch)
    settled = replace(settings, layout=candidate.layout, compute=candidate.compute, run=run, given_layout=None)
    return settled, [choice, *notices]


def held_options(
    model: Model, settings: TrainingSettings, has_lora_dropout: bool = False
) -> tuple[dict[str, Any], list[str]]:
    """Returns the options that must stay as in one process for this job's result to stay, and notices that say so."""
    causes: dict[str, dict[str, Any]] = {}
    if model.has_attention_dropout or has_lora_dropout:
        kind = "attention" if model.has_attention_dropout else "LoRA"
        # The masks are seeded by the micro-batch's first sample and by the rank within TP and CP.
        causes[f"the masks of {kind} dropout"] = {"tp": 1, "cp": 1, "micro_batch_size": 1}
    if optimizer_named(settings.optimizer.optimizer).depends_on_layout:
        unsharded = {"zero_shard_size": 1} if settings.layout.offload else {"zero_stage": 0}
        names_sharding = settings.explicit & {"zero_stage", "zero_shard_size"}
        rounding = f"the rounding of --optimizer {settings.optimizer.optimizer}"
        causes[rounding] = {"tp": 1, "ep": 1} | ({} if names_sharding else unsharded)
    held: dict[str, Any] = {}
    notices = []
    for cause, options in causes.items():
        if still_open := {name: value for name, value in options.items() if name not in settings.explicit}:
            held |= still_open
            notices.append(
                f"--layout auto keeps {' '.join(as_flags(still_open, ()))}, as other values would change {cause}."
            )
    return held, notices


def _trained_share(job: Job) -> float:
    """Returns the share of the parameters that has gradients and optimizer state.

    Frozen tensors count as trained, as they may all lie on other ranks than the fullest.
    """
    if not (job.steps or job.settings.checkpoint.save):
        return 0.0
    if job.lora is None:
        return 1.0
    return _count(adapter_tensors(job.model.unsplit(), job.lora)) / _count(job.model.logical_tensors())


def _count(tensors: Mapping[str, LogicalTensor]) -> int:
    return sum(math.prod(tensor.shape) for tensor in tensors.values())
