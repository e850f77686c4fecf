"""--layout auto: fills in the flags that a job leaves open with the planner's best choice."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from megatron_lite.config.flags import as_flags
from megatron_lite.config.settings import AnyTraining, TrainingSettings
from megatron_lite.layers.lora import adapter_tensors
from megatron_lite.models.family import Transformer
from megatron_lite.models.model import Model
from megatron_lite.optim.registry import optimizer_named
from megatron_lite.planning.search import Plan, rank_layouts
from megatron_lite.planning.step_time import step_timeline
from megatron_lite.planning.timeline_svg import write_timeline
from megatron_lite.sharding.parameters import LogicalTensor
from megatron_lite.training.job import Job
from megatron_lite.utils.errors import UserError, require

_ROUND_MACHINES = (2, 4, 16)  # smaller worlds are tried at multiples of this many machines
# A smaller world wins over one that fits if it uses this fraction of the ranks, and takes this fraction of the time.
_LEAST_USED, _CLEARLY_FASTER = 7 / 8, 0.9


def with_planned_layout(job: Job) -> Job:
    """Returns the job with its layout settled. One without --layout auto is returned as it is."""
    if job.settings.given_layout is None:
        return job
    has_lora_dropout = bool(job.lora and job.lora.lora_dropout)
    settings, notices = settle_layout(_planned_model(job), job.settings, _trained_fraction(job), has_lora_dropout)
    return replace(job, settings=settings, notices=[*notices, *job.notices, *settings.layout_notices()])


def settle_layout(
    model: Model, settings: AnyTraining, trained_fraction: float = 1.0, has_lora_dropout: bool = False
) -> tuple[AnyTraining, list[str]]:
    """Returns the settings with the planner's choices in them, and the notices that tell the user of those."""
    if settings.given_layout is None:
        return settings, []
    require(
        type(model).usage is not Model.usage,
        f"--layout auto needs a model's memory and traffic, and {type(model).__name__} has no `usage` method that "
        "describes them. Give the layout flags instead.",
    )
    pinned, notices = pinned_options(model, settings, has_lora_dropout)
    try:
        plan = _best_plan(model, settings, pinned, trained_fraction)
    except UserError as error:
        raise UserError(" ".join([str(error), *notices])) from None
    candidate = plan.candidate
    cluster = replace(settings.cluster, gpus=candidate.layout.world_size)
    if spare := settings.cluster.gpus - cluster.gpus:
        notices.append(f"{spare:,} of the {settings.cluster.gpus:,} ranks stand by, as no layout for all is as good.")
    if cluster.timeline and not cluster.dry_run:  # which draws it itself
        write_timeline(cluster.timeline, step_timeline(candidate, cluster), candidate.layout)
    chosen = as_flags({name: value for name, value in plan.choices.items() if name not in settings.explicit}, ())
    choice = (
        f"--layout auto chose {' '.join(chosen) or 'nothing, as all was given,'} for {cluster.gpus} x {cluster.gpu}. "
        f"It predicts {plan.time.seconds:,.3g} s a step and {plan.memory.total / 2**30:,.3g} GiB on the fullest rank."
    )
    run = replace(settings.run, micro_batch_size=candidate.micro_batch)
    settled = replace(
        settings, layout=candidate.layout, compute=candidate.compute, run=run, cluster=cluster, given_layout=None
    )
    return settled, [choice, *notices]


def _best_plan(model: Model, settings: TrainingSettings, pinned: Mapping[str, Any], trained_fraction: float) -> Plan:
    """Plans for all ranks, and for a few smaller worlds, which win if they alone fit or are clearly faster."""
    best, refusals = None, []
    for size in _world_sizes(settings):
        if best and size < _LEAST_USED * settings.cluster.gpus:
            break
        try:
            smaller = replace(settings, cluster=replace(settings.cluster, gpus=size))
            (plan,) = rank_layouts(model, smaller, 1, pinned, trained_fraction)
        except UserError as error:
            refusals.append(error)
            continue
        if best is None or plan.time.seconds < _CLEARLY_FASTER * best.time.seconds:
            best = plan
    if best is None:
        raise refusals[0]
    return best


def _world_sizes(settings: TrainingSettings) -> list[int]:
    """Returns the world's size, and below it the nearest that the given sizes and a few machines divide."""
    cluster, given = settings.cluster, settings.given_layout or {}
    unit = math.prod(given.get(axis, 1) for axis in ("tp", "pp", "cp", "dp"))
    unit = math.lcm(unit, given.get("pp", 1) * given.get("ep", 1))
    units = [1, unit, *(math.lcm(unit, machines * cluster.gpus_per_node) for machines in _ROUND_MACHINES)]
    return sorted({cluster.gpus // each * each for each in units} - {0}, reverse=True)


def pinned_options(
    model: Model, settings: TrainingSettings, has_lora_dropout: bool = False
) -> tuple[dict[str, Any], list[str]]:
    """Returns the options that must stay as in one process for this job's result to stay, and notices that say so."""
    causes: dict[str, dict[str, Any]] = {}
    notices = []
    if model.has_attention_dropout or has_lora_dropout:
        kind = "attention" if model.has_attention_dropout else "LoRA"
        # The masks are seeded by the micro-batch's first sample and by the rank within TP and CP.
        causes[f"the masks of {kind} dropout"] = {"tp": 1, "cp": 1, "micro_batch_size": 1}
    if settings.compute.fp8_follows_layout:  # a scale spans a rank's tokens, and sequence parallelism's padding
        causes["the scales of --fp8-recipe tensorwise"] = {"tp": 1, "cp": 1, "micro_batch_size": 1}
    if optimizer_named(settings.optimizer.optimizer).depends_on_layout:
        unsharded = {"zero_shard_size": 1} if settings.layout.offload else {"zero_stage": 0}
        names_sharding = settings.explicit & {"zero_stage", "zero_shard_size"}
        rounding = f"the rounding of --optimizer {settings.optimizer.optimizer}"
        causes[rounding] = {"tp": 1, "ep": 1} | ({} if names_sharding else unsharded)
        if names_sharding and settings.layout.zero_stage:
            notices.append(f"Under the ZeRO that you gave, {rounding} still follows the world.")
    pinned: dict[str, Any] = {}
    for cause, options in causes.items():
        if still_open := {name: value for name, value in options.items() if name not in settings.explicit}:
            pinned |= still_open
            notices.append(
                f"--layout auto keeps {' '.join(as_flags(still_open, ()))}, as other values would change {cause}."
            )
    return pinned, notices


def _planned_model(job: Job) -> Model:
    """Returns the model to plan for. A preference pair counts as one sample of twice the length."""
    if not job.settings.preferences.reads_pairs:
        return job.model
    assert isinstance(job.model, Transformer)
    length = 2 * job.model.seq_length
    return type(job.model)(job.model.config.with_context(length), length)


def _trained_fraction(job: Job) -> float:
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
