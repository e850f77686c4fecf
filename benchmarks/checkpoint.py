"""Measures how long a save holds up training, and how much memory a conversion takes."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from benchmarks.train import write_model
from megatron_lite.checkpoint.saver import Saver
from megatron_lite.checkpoint.stored_model import ModelRecord
from megatron_lite.config.checkpoint import CheckpointConfig
from megatron_lite.config.commands import VERIFY
from megatron_lite.config.decoder import DecoderConfig
from megatron_lite.config.resolve import Environment
from megatron_lite.distributed.local_launch import run_locally
from megatron_lite.distributed.mesh import World
from megatron_lite.distributed.rank import Task
from megatron_lite.models.registry import preset_named
from megatron_lite.training.engine import TrainEngine
from megatron_lite.training.model_source import named_model

# The command reports its own peak: the kernel's figure for a child would include the process that started it.
_CONVERT = """
import torch
from megatron_lite.cli.commands import run_command
from megatron_lite.distributed.device import peak_memory_mib
run_command("convert")
print(peak_memory_mib(torch.device("cpu")))
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", default=None, help="On the disk to measure. Default: the temporary folder.")
    parser.add_argument("--rounds", type=int, default=5)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=given.folder) as folder:
        pauses = run_locally(Task(partial(_pauses, Path(folder), given.rounds), 2))[0]
        blocking, background = (statistics.median(pauses[mode]) for mode in (False, True))
        print(
            f"llama-56m at DP 2: a blocking save takes {blocking:.2f} s, and one in the background holds training up "
            f"for {background:.3f} s ({background / blocking:.2f} of it; the first, {pauses[True][0]:.2f} s)."
        )
        _conversions(Path(folder))


def _pauses(folder: Path, rounds: int, world: World) -> dict[bool, list[float]]:
    settings = VERIFY.resolve(["--model", "llama-56m", "--device", "cpu"], Environment(world.group.size))
    model = named_model(settings)
    engine = TrainEngine(model, world, settings.layout, settings.compute, settings.optimizer).zero
    configs = {
        mode: CheckpointConfig(save=str(folder / str(mode)), async_save=mode, save_total_limit=1)
        for mode in (False, True)
    }
    savers = {mode: Saver(config, world, ModelRecord("llama", {}), {}) for mode, config in configs.items()}
    pauses: dict[bool, list[float]] = {False: [], True: []}
    for step in range(rounds):
        for mode, saver in savers.items():
            world.group.gather_objects(None)
            started = time.perf_counter()
            saver.save(step, engine.checkpoint_pieces(with_optimizer=True, with_frozen=False), {"scores": {}})
            pauses[mode].append(max(world.group.gather_objects(time.perf_counter() - started)))
            saver.wait()
    return pauses


def _conversions(folder: Path) -> None:
    config = DecoderConfig.from_values(preset_named("llama3.2-1b")[1])
    write_model(config, str(folder / "source"))
    largest = config.vocab_size * config.hidden_size * 4
    for source, target in (("source", "native"), ("native", "hf")):
        flags = [
            "--load",
            str(folder / source),
            "--save",
            str(folder / target),
            "--to",
            target,
            "--max-shard-size",
            "1GB",
        ]
        started = time.perf_counter()
        peak = float(subprocess.check_output([sys.executable, "-c", _CONVERT, *flags], text=True).split()[-1]) * 2**20
        shard = max(os.path.getsize(file) for file in (folder / target).glob("*.safetensors"))
        print(
            f"llama3.2-1b in fp32 to {target}: {time.perf_counter() - started:.0f} s, peak {peak / 1e6:,.0f} MB "
            f"(largest shard {shard / 1e6:,.0f} MB, largest tensor {largest / 1e6:,.0f} MB)."
        )


if __name__ == "__main__":
    main()
