"""Starts a planned training job on its ranks, or as a dry run."""

from collections.abc import Callable
from functools import partial

from megatron_lite.distributed.launch import launch
from megatron_lite.distributed.rank import Task
from megatron_lite.training import loop
from megatron_lite.training.job import Job


def launch_training(plan: Callable[[int | None], Job]) -> None:
    """`plan` makes the job, given the launcher's world size, or None if we are to start the ranks."""
    # Autograd imports the second on its first call, which takes each rank a second or two.
    launch(
        lambda world_size: _task(plan(world_size), world_size), [loop.__name__, "torch.fx.experimental.symbolic_shapes"]
    )


def _task(job: Job, world_size: int | None) -> Task:
    layout, compute = job.settings.layout, job.settings.compute
    if job.settings.cluster.dry_run:
        from megatron_lite.planning.dry_run import dry_run  # it imports the whole compiler

        return Task(lambda world: dry_run(job), world_size=1)
    ranks = 1 if world_size is None and job.reason_not_to_run() else layout.world_size
    facts = job.facts() if world_size else {}
    return Task(
        partial(loop.train, job), ranks, compute.device or "cpu", compute.timeout(layout), facts, compute.share_gpus
    )
