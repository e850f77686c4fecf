"""Starts a planned training job on its ranks, or as a dry run."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from megatron_lite.config.resolve import Environment
from megatron_lite.distributed.launch import launch
from megatron_lite.distributed.mesh import World
from megatron_lite.distributed.rank import Task
from megatron_lite.planning.auto_layout import with_planned_layout
from megatron_lite.training.job import Job
from megatron_lite.training.trainer import run_job


def launch_training(plan: Callable[[Environment], Job], run: Callable[[Job, World], Any] | None = None) -> Any:
    """Runs the job that `plan` makes, by default to its end. Returns what `run` does, or None for a dry run."""
    # Autograd imports the second on its first call, which takes each rank a second or two.
    preload = [__name__, "torch.fx.experimental.symbolic_shapes"]
    return launch(lambda environment: _task(with_planned_layout(plan(environment)), environment, run or _run), preload)


def _run(job: Job, world: World) -> None:
    run_job(job, world)


def _task(job: Job, environment: Environment, run: Callable[[Job, World], Any]) -> Task:
    if job.settings.cluster.dry_run:
        from megatron_lite.planning.dry_run import dry_run  # it imports the whole compiler

        return Task(lambda world: dry_run(job), world_size=1)
    has_launcher = environment.world_size is not None
    task = Task.on_layout(partial(run, job), job.settings, job.signature() if has_launcher else {})
    return replace(task, world_size=1) if not has_launcher and job.reason_not_to_run() else task
