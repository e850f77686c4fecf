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

from benchmarks.reference_step import ReferenceStep, seconds_of
from benchmarks.train import write_model
from megatron_lite.checkpoint.saver import Saver
from megatron_lite.checkpoint.stored_model import ModelRecord
from megatron_lite.config.checkpoint import CheckpointConfig
from megatron_lite.config.decoder import DecoderConfig
from megatron_lite.distributed.local_launch import run_locally
from megatron_lite.distributed.mesh import World
from megatron_lite.distributed.rank import Task
from megatron_lite.models.registry import preset_named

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
        print("llama-56m at DP 2: the seconds of a step, and those in which training waits for the save before it.")
        for mode, rounds in run_locally(Task(partial(_steps_with_saves, Path(folder), given.rounds), 2))[0].items():
            step, pause = map(statistics.median, zip(*rounds, strict=True))
            print(f"{mode:12}{step:8.2f}{pause:8.3f}")
        _conversions(Path(folder))


def _steps_with_saves(folder: Path, rounds: int, world: World) -> dict[str, list[tuple[float, float]]]:
    reference = ReferenceStep("", world)
    savers: dict[str, Saver | None] = {"no save": None}
    for mode, is_async in (("background", True), ("blocking", False)):
        config = CheckpointConfig(save=str(folder / mode), async_save=is_async, save_total_limit=1)
        savers[mode] = Saver(config, world, ModelRecord("llama", {}), {})
    seconds: dict[str, list[tuple[float, float]]] = {mode: [] for mode in savers}
    for step in range(rounds):
        for mode, saver in savers.items():
            world.group.barrier()
            seconds[mode].append(max(world.group.gather_objects(_step_with_save(reference, saver, step))))
    reference.engine.zero.wait()
    return seconds


def _step_with_save(reference: ReferenceStep, saver: Saver | None, step: int) -> tuple[float, float]:
    if saver is None:
        return seconds_of(reference.run), 0.0
    started = time.perf_counter()
    saver.save(step, reference.engine.zero.checkpoint_pieces(with_optimizer=True, with_frozen=False), {"scores": {}})
    pauses = [time.perf_counter() - started]
    reference.run(lambda: pauses.append(seconds_of(saver.wait_for_copy)))
    pauses.append(seconds_of(saver.wait))
    return time.perf_counter() - started, sum(pauses)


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
        shard = max(os.path.getsize(file) for file in (folder / target).iterdir())
        print(
            f"llama3.2-1b in fp32 to {target}: {time.perf_counter() - started:.0f} s, peak {peak / 1e6:,.0f} MB "
            f"(largest shard {shard / 1e6:,.0f} MB, largest tensor {largest / 1e6:,.0f} MB)."
        )


if __name__ == "__main__":
    main()
