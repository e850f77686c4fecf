"""Finds where a step's NaN or infinity arose, by running that step again and looking at each block's results."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from megatron_lite.distributed.backends import MAX
from megatron_lite.distributed.collectives import all_reduce
from megatron_lite.distributed.heartbeat import describe_rank
from megatron_lite.sharding.parameters import FROZEN, GRADIENT, WEIGHT
from megatron_lite.training.batches import HostBatch
from megatron_lite.training.engine import TrainEngine


def find_origin(engine: TrainEngine, batches: Sequence[HostBatch], loss_scale: float) -> str:
    """Returns words on where the value first arose. All ranks call it together, in place of that step's update."""
    on_teacher = " Values from --teacher first show in the head, so evaluate it alone." if engine.teacher else ""
    return _first_place(engine, batches, loss_scale) + on_teacher


def _first_place(engine: TrainEngine, batches: Sequence[HostBatch], loss_scale: float) -> str:
    world, blocks = engine.mesh.world, engine.partition.blocks
    here = describe_rank(world, world.rank)
    # By their place in a step: the weights, each forward pass, each backward pass, and the weights' gradients.
    findings: dict[int, str] = {}

    def look(block: int, micro_batch: int, backward: bool, inputs: Iterable[Tensor], outputs: Iterable[Tensor]) -> None:
        if _are_finite(inputs) and not _are_finite(outputs):
            batch = batches[micro_batch]
            samples = ", ".join(map(str, batch.real_indices or batch.sample_indices))
            findings.setdefault(
                2 * len(blocks) - block if backward else 1 + block,
                f"It first arose in the {'backward' if backward else 'forward'} pass of {blocks[block].name}, on "
                f"{here}, in the micro-batch of samples {samples}.",
            )

    if name := _first_non_finite(engine, WEIGHT) or _first_non_finite(engine, FROZEN):
        findings[0] = f"The weight {name} was not finite before the step, on {here}."
    engine.zero.clear_gradients()
    with engine.observing(look):
        result = engine.compute_gradients(batches, loss_scale=loss_scale)
    if result.is_finite:
        return "Run again, the same step is finite, which points to faulty hardware."
    if name := _first_non_finite(engine, GRADIENT):
        findings[2 * len(blocks) + 1] = f"All blocks' results are finite, but the gradient of {name} is not."
    earliest = torch.tensor([-min(findings, default=2 * len(blocks) + 2)], device=world.device)
    all_reduce(earliest, world.group, MAX).wait()
    return world.group.first_value(findings.get(-int(earliest))) or "Each value is finite, but their sum overflows."


def _first_non_finite(engine: TrainEngine, state_name: str) -> str | None:
    return next(
        (part.tensor.name for part, values in engine.zero.pieces(state_name) if not _are_finite([values])), None
    )


def _are_finite(tensors: Iterable[Tensor]) -> bool:
    return all(tensor.isfinite().all() for tensor in tensors)
