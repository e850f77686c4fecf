"""Holds the planner's memory model against the tensors that real runs allocate."""

import argparse
import gc
import itertools
import os
import shlex
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from megatron_lite.config.commands import VERIFY
from megatron_lite.config.resolve import Environment
from megatron_lite.config.settings import TrainingSettings
from megatron_lite.distributed.local_launch import run_locally
from megatron_lite.distributed.mesh import World
from megatron_lite.distributed.rank import Task
from megatron_lite.models.family import Transformer
from megatron_lite.planning.candidate import Candidate
from megatron_lite.planning.memory import peak_memory
from megatron_lite.training.batches import make_micro_batches
from megatron_lite.training.engine import TrainEngine
from megatron_lite.training.model_source import named_model

LAYOUTS = (
    "--dp 2",
    "--tp 2 --micro-batch-size 4",
    "--pp 2 --micro-batch-size 2 --global-batch-size 6",
    "--pp 2 --pipeline-schedule zbv",
    "--tp 2 --pp 2 --recompute-granularity selective --micro-batch-size 2",
    "--micro-batch-size 4 --checkpoint-activations",
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("layouts", nargs="*", default=LAYOUTS, help="After --: training flags, in quotes.")
    parser.add_argument("--flags", default="--model llama-56m --global-batch-size 4", help="For every layout.")
    parser.add_argument("--zero", action="store_true", help="Compare the engines and stages at DP 8 instead.")
    arguments = parser.parse_args()
    if arguments.zero:
        return _compare_stages(f"{arguments.flags} --dp 8 --global-batch-size 8 --seq-length 16")
    print(f"{'MiB on the fullest rank':76}{'peak':>8}{'planned':>8}{'error':>7}")
    for layout in arguments.layouts:
        model, settings, batch = set_up(f"{arguments.flags} {layout}")
        planned = peak_memory(Candidate(model, settings.layout, settings.compute, settings.run.micro_batch_size, batch))
        peak, _ = measure_memory(f"{arguments.flags} {layout}")
        print(f"{layout:76}{peak / 2**20:8.0f}{planned.total / 2**20:8.0f}{planned.total / peak - 1:+7.1%}", flush=True)


def set_up(flags: str) -> tuple[Transformer, TrainingSettings, int]:
    """The model, the settings and the global batch size."""
    settings = VERIFY.resolve(shlex.split(flags), Environment(has_gpu=torch.cuda.is_available()))
    return named_model(settings), settings, settings.run.samples_per_step(settings.layout.replicas)


def measure_memory(flags: str) -> tuple[int, int]:
    os.environ["KINETO_LOG_LEVEL"] = "9"  # it announces each start and stop
    return _on_ranks(_measure, flags)


def _on_ranks(measure: Callable[..., Any], flags: str) -> Any:
    model, settings, batch = set_up(flags)
    task = Task(partial(measure, model, settings, batch), settings.layout.world_size, str(settings.compute.device))
    preload = [TrainEngine.__module__, *(["deepspeed", "torch._inductor.compile_fx"] if task.device == "cpu" else [])]
    return max(run_locally(task, preload))


def _compare_stages(flags: str) -> None:
    parameters = sum(tensor.whole().box.numel for tensor in set_up(flags)[0].logical_tensors().values())
    print("Bytes of tensors for each parameter, on the fullest rank, as the update begins:")
    for engine, stage in itertools.product(("", " --deepspeed"), range(4)):
        held = _on_ranks(_live_bytes, f"{flags} --zero-stage {stage}{engine}")
        print(f"{f'--zero-stage {stage}{engine}':32}{held / parameters:6.2f}", flush=True)


def _live_bytes(model: Transformer, settings: TrainingSettings, batch: int, world: World) -> int:
    """Counted from Python's side: the profiler misses what gloo's threads free for DeepSpeed."""
    engine = TrainEngine(model, world, settings.layout, settings.compute, settings.optimizer)
    samples = model.mock_samples(0)
    engine.compute_gradients(make_micro_batches(samples, range(batch), settings.run.micro_batch_size, engine.mesh.dp))
    tensors = [each for each in gc.get_objects() if type(each) in (torch.Tensor, torch.nn.Parameter)]
    tensors += [each.grad for each in tensors if each.is_leaf and each.grad is not None]
    storages = (each.untyped_storage() for each in tensors if not each.is_meta)
    return sum({each.data_ptr(): each.nbytes() for each in storages}.values())


def _measure(model: Transformer, settings: TrainingSettings, batch: int, world: World) -> tuple[int, int]:
    """Bytes of tensors at the peak, and those that stay from one step to the next."""

    def one_step() -> TrainEngine:
        engine = TrainEngine(model, world, settings.layout, settings.compute, settings.optimizer)
        samples = model.mock_samples(0)
        result = engine.compute_gradients(
            make_micro_batches(samples, range(batch), settings.run.micro_batch_size, engine.mesh.dp)
        )
        engine.update(result, 1e-4)
        engine.zero.wait()
        return engine

    if world.device.type == "cuda":
        _kept = one_step()
        return torch.cuda.max_memory_allocated(), torch.cuda.memory_allocated()
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        _kept = one_step()
    assert profile.kineto_results is not None
    changes = sorted((e.start_ns(), e.nbytes()) for e in profile.kineto_results.events() if e.name() == "[memory]")
    held = list(itertools.accumulate(size for _, size in changes))
    return max(held), held[-1]


if __name__ == "__main__":
    main()
