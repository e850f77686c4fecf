"""Compares a layout with one process. Every rank runs the reference itself, and judges its own share."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from megatron_lite.config.layout import ComputeConfig, LayoutConfig
from megatron_lite.data.samples import Samples
from megatron_lite.distributed.groups import World
from megatron_lite.models.blocks import Model
from megatron_lite.tensor_parallel.initialization import RandomWeights
from megatron_lite.tensor_parallel.sharding import WEIGHT, Slice
from megatron_lite.training.batches import deal
from megatron_lite.training.settings import TrainingSettings
from megatron_lite.training.trainer import StepResult, Trainer
from megatron_lite.zero.engine import GRADIENT

_STEPS, _LR = 3, 1e-3
_LOSS_SCALE = 256.0  # for fp16; a power of two changes nothing in the other precisions


@dataclass(frozen=True)
class Difference:
    """Relative errors in one step."""

    loss: float
    grad_norm: float
    gradient: float  # of the worst tensor, by its norm
    worst_tensor: str

    @property
    def largest(self) -> float:
        errors = (self.loss, self.grad_norm, self.gradient)
        return max(errors) if all(map(math.isfinite, errors)) else math.inf


@dataclass(frozen=True)
class _LivelyWeights(RandomWeights):
    """Norms of all ones and biases of zero would hide mistakes."""

    def read_into(self, out: Tensor, part: Slice) -> None:
        super().read_into(out, replace(part, tensor=replace(part.tensor, init_std=part.tensor.init_std or 0.1)))


def compare_with_one_process(
    model: Model, samples: Samples, settings: TrainingSettings, global_batch: int, world: World, on_cpu: bool
) -> list[Difference]:
    """With the reference `on_cpu`, a fault in a GPU's kernels cannot cancel out."""
    alone = World(torch.device("cpu") if on_cpu else world.device)
    # Adam's usual epsilon turns the rounding noise of a gradient near zero into a full-sized update.
    optimizer, seed = replace(settings.optimizer, adam_eps=1e-3), settings.run.seed
    plain = ComputeConfig(device=alone.device.type, precision="fp32", compile=False)
    trainers = (
        Trainer(model, world, settings.layout, settings.compute, optimizer, seed),
        Trainer(model, alone, LayoutConfig(), plain, optimizer, seed),
    )
    for trainer in trainers:
        trainer.engine.load(WEIGHT, _LivelyWeights(seed))
    differences = []
    for step in range(_STEPS):
        positions = range(step * global_batch, (step + 1) * global_batch)
        sizes = (settings.run.micro_batch_size, min(global_batch, 32))
        results = [
            trainer.compute_gradients(deal(samples, positions, size, trainer.context.dp), loss_scale=_LOSS_SCALE)
            for trainer, size in zip(trainers, sizes, strict=True)
        ]
        differences.append(_difference(trainers, results, world.group.gather_objects))
        for trainer, result in zip(trainers, results, strict=True):
            trainer.update(result, _LR)
    trainers[0].engine.wait()
    return differences


def _difference(
    trainers: tuple[Trainer, Trainer], results: list[StepResult], gather: Callable[[object], list[dict[str, float]]]
) -> Difference:
    ours, reference = results
    expected = {part.tensor.name: grad * reference.grad_scale for part, grad in trainers[1].engine.pieces(GRADIENT)}
    squared = dict.fromkeys(expected, 0.0)
    for part, grad in trainers[0].engine.pieces(GRADIENT):
        wanted = expected[part.tensor.name][part.box.within(part.tensor.whole().box)]
        squared[part.tensor.name] += (grad.to(wanted.device) * ours.grad_scale - wanted).square().sum().item()
    shares = gather(squared)
    # Some gradients, such as a key bias's, are zero in exact arithmetic.
    floor = 1e-3 * reference.grad_norm
    errors = {name: sum(s[name] for s in shares) ** 0.5 / max(expected[name].norm().item(), floor) for name in expected}
    worst = max(errors, key=errors.__getitem__)
    return Difference(
        abs(ours.loss / reference.loss - 1), abs(ours.grad_norm / reference.grad_norm - 1), errors[worst], worst
    )
