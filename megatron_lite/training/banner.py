"""The summary of a job that is printed before its first step."""

import math

from megatron_lite.data.pretrain.splits import Datasets
from megatron_lite.data.samples import SizedSamples
from megatron_lite.data.sft.dataset import is_packed
from megatron_lite.layers.lora import adapter_tensors
from megatron_lite.pipeline.partition import Partition
from megatron_lite.training.job import Job


def describe_job(job: Job, partition: Partition, data: Datasets) -> str:
    layout, compute, run = job.settings.layout, job.settings.compute, job.settings.run
    sizes = {name: math.prod(tensor.shape) for name, tensor in job.model.logical_tensors().items()}
    zero = f"ZeRO {layout.zero_stage}"
    if layout.dp_replicate > 1:
        zero += f" in {layout.dp_replicate} groups of {layout.dp_shard}"
    if layout.deepspeed:
        zero += " by DeepSpeed"
    if layout.offload:
        zero += " with offload"
    traits = [
        zero,
        *(["sequence parallel"] if layout.tp > 1 and layout.sequence_parallel else []),
        str(compute.precision),
        *([f"FP8 {compute.fp8_format}, {compute.fp8_recipe}"] if compute.fp8_format else []),
        *(["compiled"] if compute.compile else []),
        *([f"{compute.recompute} recomputation"] if compute.recompute else []),
    ]
    growing = f"{job.batch_sizes.at(0)} to " if job.batch_sizes.earlier else ""
    length = "" if isinstance(data.train, SizedSamples) else f" x {job.model.seq_length:,} tokens"
    micro_batches = f"in micro-batches of {run.micro_batch_size}"
    if is_packed(data.train):
        micro_batches = f"packed into micro-batches of up to {run.micro_batch_size} x the longest sample"
    rows = {
        "model": [f"{job.model.describe()}; {sum(sizes.values()):,} parameters"],
        "frozen": [f"{sum(sizes[name] for name in job.frozen):,} of the parameters"] if job.frozen else [],
        "LoRA": _describe_adapters(job),
        "teacher": _describe_teacher(job),
        "loss": _describe_preferences(job),
        "start": [_describe_start(job)],
        "layout": [f"{layout.describe()} = {layout.world_size} on {compute.device}; " + ", ".join(traits)],
        "pipeline": [f"{layout.schedule}; layers per stage: {' '.join(map(str, partition.layer_counts()))}"],
        "data": data.describe(job.total_samples),
        "run": [
            f"{job.steps:,} steps of {growing}{job.batch_sizes.full} samples{length}, "
            f"{micro_batches}; {job.settings.optimizer.optimizer}"
        ],
        "note": job.notices,
    }
    return "\n".join(f"{heading:9}{line}" for heading, lines in rows.items() for line in lines)


def _describe_adapters(job: Job) -> list[str]:
    if job.lora is None:
        return []
    count = sum(math.prod(tensor.shape) for tensor in adapter_tensors(job.model.unsplit(), job.lora).values())
    return [f"rank {job.lora.lora_rank}, alpha {job.lora.lora_alpha:g}; {count:,} parameters are trained"]


def _describe_teacher(job: Job) -> list[str]:
    config = job.settings.distillation
    if job.model.teacher is None:
        return []
    return [
        f"{config.teacher}, {job.model.teacher.describe()}; {config.distillation_loss} at temperature "
        f"{config.distillation_temperature:g} is {config.distillation_weight:.0%} of the loss"
    ]


def _describe_preferences(job: Job) -> list[str]:
    config = job.settings.preferences
    if not config.reads_pairs:
        return []
    line = f"{config.objective}, beta {config.preference_beta:g}"
    if job.reference:
        types = " + ".join(f"{weight:g} x {name}" for name, weight in config.loss_weights.items())
        origin, unscored = job.reference.origin["name"] or "the random weights", job.reference.unscored.per_epoch
        line += f"; {types}; the reference is {origin}, and has {unscored:,} pairs to score"
    return [line]


def _describe_start(job: Job) -> str:
    stored, state = job.load_plan.stored, job.load_plan.train_state
    if stored is None:
        return f"random weights from seed {job.settings.run.seed}"
    if not job.load_plan.resumes:
        return f"weights from {job.load_plan.name}; a new optimizer, at step 0"
    if not job.settings.checkpoint.load_optim:
        return f"resuming from {stored.folder}: weights and data position (step {state.step:,}); a new optimizer"
    optimizer = "optimizer" if stored.optimizer_state_names else "a new optimizer (none was saved)"
    return (
        f"resuming from {stored.folder}: weights, {optimizer}, schedule and data position "
        f"(step {state.step:,}, sample {state.consumed_samples:,})"
    )
