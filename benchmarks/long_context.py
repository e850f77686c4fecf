"""What context parallelism does for activation memory and for speed."""

import argparse
import statistics
import time
from functools import partial

import torch
from threadpoolctl import threadpool_limits

from benchmarks.memory import measure_memory, set_up
from megatron_lite.data.samples import MockSamples
from megatron_lite.distributed.local_launch import run_locally
from megatron_lite.distributed.mesh import World
from megatron_lite.distributed.rank import Task
from megatron_lite.training.batches import make_micro_batches
from megatron_lite.training.engine import TrainEngine

MODEL = (
    "--num-layers 2 --hidden-size 64 --num-attention-heads 1 --ffn-hidden-size 256 --vocab-size 256 "
    "--global-batch-size 1"
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--flags", default=MODEL, help="The model, and any other training flags.")
    parser.add_argument("--rounds", type=int, default=5)
    given = parser.parse_args()
    print("Activation memory on the fullest rank, in MiB:")
    for length, ranks in ((8192, 1), (8192, 4), (16384, 4), (32768, 4)):
        peak, state = measure_memory(f"{given.flags} --seq-length {length} --cp {ranks}")
        print(f"  sequence {length:6,} at CP {ranks}: {(peak - state) / 2**20:7.1f}", flush=True)
    seconds: dict[int, list[float]] = {1: [], 2: []}
    for _ in range(given.rounds):
        for ranks, times in seconds.items():
            flags = f"{given.flags} --seq-length 12288 --cp {ranks}"
            times.append(
                run_locally(Task(partial(_step_seconds, flags), ranks, str(set_up(flags)[1].compute.device)))[0]
            )
    one, two = map(statistics.median, seconds.values())
    print(
        f"A step at sequence 12,288, one core to a rank: CP 1 {one:.2f} s, CP 2 {two:.2f} s, {one / two:.2f}x as fast."
    )


def _step_seconds(flags: str, world: World) -> float:
    torch.set_num_threads(1)
    threadpool_limits(1, "blas")
    model, settings, batch = set_up(flags)
    engine = TrainEngine(model, world, settings.layout, settings.compute, settings.optimizer)
    batches = make_micro_batches(
        MockSamples(model.seq_length, model.config.vocab_size, 0), range(batch), 1, engine.mesh.dp
    )
    for _ in range(2):  # the first warms up
        started = time.perf_counter()
        engine.update(engine.compute_gradients(batches), 1e-4)
    engine.zero.wait()
    return time.perf_counter() - started


if __name__ == "__main__":
    main()
