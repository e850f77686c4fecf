"""Times the optimizer's step alone: our Muon, and torch.optim.Muon as each rank of DDP runs it."""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial

import torch

from benchmarks.peers.models import huggingface_config, model_class
from benchmarks.peers.optimizers import LR, muon_step
from megatron_lite.config.commands import VERIFY
from megatron_lite.config.settings import PretrainSettings
from megatron_lite.distributed.local_launch import run_locally
from megatron_lite.distributed.mesh import World
from megatron_lite.distributed.rank import Task
from megatron_lite.sharding.initialization import RandomWeights
from megatron_lite.sharding.parameters import WEIGHT
from megatron_lite.training.engine import TrainEngine
from megatron_lite.training.model_source import named_model
from megatron_lite.utils.errors import exiting_on_mistakes


def main() -> None:
    on_gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="qwen2.5-1.5b" if on_gpu else "llama-56m")
    parser.add_argument("--ranks", type=int, default=torch.cuda.device_count() or 2)
    parser.add_argument("--rounds", type=int, default=5)
    given = parser.parse_args()
    settings = VERIFY.resolve(["--model", given.model, "--dp", str(given.ranks), "--optimizer", "muon"])
    task = Task(partial(_time_rounds, settings, given.rounds), given.ranks, str(settings.compute.device))
    ours, theirs = zip(*run_locally(task)[0], strict=True)
    ratios = [mine / other for mine, other in zip(ours, theirs, strict=True)]
    print(
        f"{given.model} at DP {given.ranks}: a step of Muon takes {statistics.median(ours):.3f} s, and PyTorch's "
        f"{statistics.median(theirs):.3f} s. The ratio is {statistics.median(ratios):.2f} "
        f"(rounds: {min(ratios):.2f} to {max(ratios):.2f})."
    )


def _time_rounds(settings: PretrainSettings, rounds: int, world: World) -> list[tuple[float, float]]:
    """Returns both steps' seconds in each round, after one round of warm-up. Ours includes the weights' all-gather."""
    model = named_model(settings)
    engine = TrainEngine(model, world, settings.layout, settings.compute, settings.optimizer).zero
    engine.load(WEIGHT, RandomWeights.for_job(0, settings.compute))
    config = huggingface_config(model.config)
    with world.device:
        module = model_class(config).from_config(config, dtype=torch.float32)
    peer_step = muon_step(module)

    def our_step() -> None:
        engine.update({"matrix": LR, "embedding": LR, "vector": LR}, 1.0)
        engine.wait()

    seconds = []
    for _ in range(rounds + 1):
        for shard in engine.shards:
            shard.grad.normal_()
        for parameter in module.parameters():
            parameter.grad = torch.randn_like(parameter)
        seconds.append((_seconds(our_step, world), _seconds(peer_step, world)))
    return seconds[1:]


def _seconds(step: Callable[[], None], world: World) -> float:
    """Times from a barrier to a barrier, each of which also waits for the device."""
    world.group.barrier()
    started = time.perf_counter()
    step()
    torch.zeros((), device=world.device).item()
    world.group.barrier()
    return time.perf_counter() - started


if __name__ == "__main__":
    with exiting_on_mistakes():
        main()
