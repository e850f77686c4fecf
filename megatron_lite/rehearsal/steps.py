"""Training steps of the real trainer on a rehearsed rank."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch._dynamo.utils import counters

from megatron_lite.distributed.mesh import World
from megatron_lite.rehearsal.counts import Counts
from megatron_lite.rehearsal.world import rehearsed_rank
from megatron_lite.training.batches import HostBatch
from megatron_lite.training.engine import TrainEngine


@dataclass(frozen=True)
class RehearsedStep:
    counts: Counts
    new_graphs: int  # that torch.compile built. A graph break is an error, as layers compile whole.


def rehearse_steps(
    new_engine: Callable[[World], TrainEngine], steps: Sequence[Sequence[HostBatch]], rank: int, world_size: int
) -> list[RehearsedStep]:
    """Returns what each training step would cost one rank. `steps` holds that rank's micro-batches for each step."""
    rehearsed = []
    with rehearsed_rank(rank, world_size) as (world, device), torch.random.fork_rng(devices=[]):
        engine = new_engine(world)
        for batches in steps:
            counts = device.start_counting()
            graphs = counters["stats"]["unique_graphs"]
            engine.update(engine.compute_gradients(batches), lr=1e-4)
            rehearsed.append(RehearsedStep(counts, counters["stats"]["unique_graphs"] - graphs))
        engine.zero.wait()
    return rehearsed
