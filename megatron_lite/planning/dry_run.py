"""Rehearses a job on one process without a GPU, and reports what a step would cost on its cluster."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from megatron_lite.config.layout import ComputeConfig, LayoutConfig
from megatron_lite.config.run import micro_batch_count
from megatron_lite.data.samples import Samples, SizedSamples
from megatron_lite.data.sft.dataset import is_packed
from megatron_lite.distributed.mesh import Group, World
from megatron_lite.models.costs import Cost
from megatron_lite.models.model import Model
from megatron_lite.pipeline.partition import Partition, partition_blocks, teacher_layout
from megatron_lite.planning.candidate import Candidate
from megatron_lite.planning.memory import peak_memory
from megatron_lite.planning.search import USABLE_MEMORY
from megatron_lite.planning.steady_state import micro_batches_to_rehearse
from megatron_lite.planning.step_time import step_time, step_timeline
from megatron_lite.planning.timeline_svg import write_timeline
from megatron_lite.rehearsal.steps import rehearse_steps
from megatron_lite.training.banner import describe_job
from megatron_lite.training.batches import HostBatch, make_micro_batches
from megatron_lite.training.engine import TrainEngine
from megatron_lite.training.job import Job
from megatron_lite.training.reference import with_reference
from megatron_lite.utils.console import say
from megatron_lite.utils.errors import UserError, require

_AXES = {"tp": "TP", "cp": "CP", "ep": "EP", "pp": "PP", "dp": "DP", "replicas": "replicas", "host": "host"}
_SAMPLES_SEARCHED = 100_000  # for the longest, and for the fullest packed step


@dataclass(frozen=True)
class RankCost:
    """One step on the first GPU of a pipeline rank, whose shards are the largest."""

    peak_memory: int
    flops: float
    fp8_flops: float  # which are among those
    sent: dict[str, float]  # bytes, by axis
    waits: int  # of the host for the device


def dry_run(job: Job) -> None:
    """Raises `UserError` if the job would not start or not fit."""
    settings, data = job.settings, job.open_data()
    data = with_reference(data, {}) if job.reference else data  # no rehearsed step reads a value
    partition = partition_blocks(job.model.blocks(), settings.layout)
    say(describe_job(job, partition, data))
    _require_usable_save(job)
    if reason := job.reason_not_to_run() or ("No step is trained, so none is rehearsed." if not job.steps else None):
        say(reason)
        return
    if reason := settings.cluster.why_unsupported(settings.compute):
        raise UserError(reason)
    layout, compute = _rehearsable(settings.layout, settings.compute)
    count = _micro_batch_count(job, data.train)
    batch = _largest_micro_batch(data.train, settings.run.micro_batch_size, job.load_plan.train_state.consumed_samples)
    cluster = settings.cluster
    say(f"\nA step, rehearsed for {cluster.gpus} x {cluster.gpu}. Rows are the pipeline ranks that differ:\n")
    say(f"rank  peak GiB     TFLOP  waits  GB sent:{''.join(f'{name:>9}' for name in _AXES.values())}")
    costs = []
    ranks = _distinct_ranks(partition, layout)
    if teacher := job.model.teacher:
        ranks |= _distinct_ranks(partition_blocks(teacher.blocks(), teacher_layout(teacher, layout)), layout)
    for rank in sorted(ranks):
        costs.append(cost := _rehearse_rank(job, layout, compute, batch, count, rank))
        traffic = "".join(f"{cost.sent[axis] / 1e9:9,.2f}" for axis in _AXES)
        figures = f"{cost.peak_memory / 2**30:10,.2f}{cost.flops / 1e12:10,.2f}{cost.waits:7}"
        say(f"{rank:4}{figures}{'':10}{traffic}")
    peak, usable = max(cost.peak_memory for cost in costs), USABLE_MEMORY * cluster.memory_bytes
    memory = f"{peak / 2**30:,.2f} GiB on the fullest GPU, of which {usable / 2**30:,.1f} are usable"
    say(f"\nPeak memory: {memory}.")
    flops = max(cost.flops - cost.fp8_flops / 2 for cost in costs)  # FP8 has twice the rate
    say("\n".join(_remarks(job, data.train, flops)))
    require(
        peak <= usable,
        f"This job would not fit: it needs {memory}. Lower --micro-batch-size, or add --recompute-granularity, "
        "a higher --zero-stage, --tp or --pp. The planner lists layouts that fit.",
    )
    say("The job would start and fit.")


def _distinct_ranks(partition: Partition, layout: LayoutConfig) -> set[int]:
    """Returns the pipeline ranks to rehearse.

    Of those with like blocks, the first holds the most activations, and the last defers the most wgrads.
    """
    alike: dict[tuple[Cost, ...], list[int]] = defaultdict(list)
    for rank in range(layout.pp):
        alike[tuple(partition.blocks[index].cost for index in partition.blocks_of(rank))].append(rank)
    chosen = {partition.placement[-1], *(ranks[0] for ranks in alike.values())}
    if layout.defers_wgrads:
        chosen |= {ranks[-1] for ranks in alike.values()}
    return chosen


def _rehearse_rank(
    job: Job, layout: LayoutConfig, compute: ComputeConfig, batch: HostBatch, count: int, pipeline_rank: int
) -> RankCost:
    """Rehearses a few of a step's `count` micro-batches, and extrapolates FLOPs, traffic and waits to the rest."""

    def new_engine(world: World) -> TrainEngine:
        return replace(job, settings=replace(job.settings, layout=layout, compute=compute)).build_engine(world)

    few, enough = 1, micro_batches_to_rehearse(layout.schedule, layout.pp, count, pipeline_rank)
    rank = pipeline_rank * layout.world_size // layout.pp
    first, second = (
        step.counts for step in rehearse_steps(new_engine, [[batch] * few, [batch] * enough], rank, layout.world_size)
    )
    further = (count - enough) / (enough - few) if count > enough else 0

    def extrapolated(of_few: float, of_enough: float) -> float:
        return of_enough + further * max(0, of_enough - of_few)

    sent = {axis: extrapolated(first.sent[axis], second.sent[axis]) for axis in _AXES}
    flops, fp8_flops = extrapolated(first.flops, second.flops), extrapolated(first.fp8_flops, second.fp8_flops)
    waits = round(extrapolated(first.waits.total(), second.waits.total()))
    return RankCost(second.peak_memory, flops, fp8_flops, sent, waits)


def _micro_batch_count(job: Job, samples: Samples) -> int:
    """Counts a replica's micro-batches in a step. Packed steps differ, so it takes the one with the most tokens."""
    batch, size, layout = job.batch_sizes.full, job.settings.run.micro_batch_size, job.settings.layout
    if not is_packed(samples):
        return micro_batch_count(batch, size, layout.replicas)
    first = job.load_plan.train_state.consumed_samples
    starts = range(first, min(job.total_samples, first + _SAMPLES_SEARCHED), batch)
    steps = [range(start, start + batch) for start in starts]
    fullest = max(steps, key=lambda step: sum(samples.sizes(step)), default=range(first, first + batch))
    return len(make_micro_batches(samples, fullest, size, Group(tuple(range(layout.replicas))), layout.pp))


def _largest_micro_batch(samples: Samples, size: int, consumed: int) -> HostBatch:
    positions: Sequence[int] = range(consumed, consumed + size)  # earlier ones may be of sources that have gone
    if isinstance(samples, SizedSamples):
        searched = range(consumed, consumed + min(max(size, samples.per_epoch or 0), _SAMPLES_SEARCHED))
        positions = [position for _, position in sorted(zip(samples.sizes(searched), searched, strict=True))[-size:]]
        if is_packed(samples):  # shorter examples can fill a row as far
            positions = [positions[-1]] * size
    return make_micro_batches(samples, positions, size, Group())[0]


def _rehearsable(layout: LayoutConfig, compute: ComputeConfig) -> tuple[LayoutConfig, ComputeConfig]:
    if layout.deepspeed:
        say("note     DeepSpeed's transfers cannot be counted, so the native engine stands in at the same stage.")
    if compute.use_apex:
        say("note     Apex cannot run without a device, so the default kernels stand in for it.")
    return replace(layout, deepspeed=False), replace(compute, use_apex=False)


def _remarks(job: Job, samples: Samples, flops: float) -> Iterator[str]:
    settings, cluster = job.settings, job.settings.cluster
    if job.model.has_experts:
        yield "Tokens were taken to spread evenly over the experts. A rank whose experts draw more needs more memory."
    if is_packed(samples):
        yield "This is the step with the most tokens, with every row taken to be full, so most steps cost less."
    elif isinstance(samples, SizedSamples):
        yield "Every micro-batch was taken to hold the longest examples, so most steps cost less."
    yield f"At the card's peak rate the busiest GPU's arithmetic takes {flops / cluster.gpu_spec.flops:,.2f} s."
    is_unplanned = job.lora or job.teacher or isinstance(samples, SizedSamples)
    if is_unplanned or type(job.model).usage is Model.usage:
        require(not cluster.timeline, "--timeline needs the planner, which knows only pretraining of our own models.")
        return
    candidate = Candidate(
        job.model,
        settings.layout,
        settings.compute,
        settings.run.micro_batch_size,
        job.batch_sizes.full,
        job.optimizer_class,
    )
    time = step_time(candidate, cluster)
    yield f"The planner predicts {peak_memory(candidate).total / 2**30:,.2f} GiB, and {time.seconds:,.2f} s a step."
    if cluster.timeline:
        write_timeline(cluster.timeline, step_timeline(candidate, cluster), settings.layout)


def _require_usable_save(job: Job) -> None:
    if save := job.settings.checkpoint.save_folder:
        nearest = next(folder for folder in (save, *save.absolute().parents) if folder.exists())
        require(nearest.is_dir(), f"Cannot save to {save}, as {nearest} is a file.")
