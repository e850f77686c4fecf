"""Compares a layout with one process. Every rank runs the reference itself, and judges its own shards."""

import fnmatch
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from megatron_lite.config.fp8 import FP8_OPTIONS
from megatron_lite.config.layout import ComputeConfig, LayoutConfig
from megatron_lite.config.settings import TrainingSettings
from megatron_lite.data.samples import Samples
from megatron_lite.distributed.mesh import Group, World
from megatron_lite.distributed.rank import Task
from megatron_lite.layers.objective import Loss
from megatron_lite.models.family import Transformer
from megatron_lite.models.model import Model
from megatron_lite.optim.adamw import AdamW
from megatron_lite.optim.optimizer import Optimizer
from megatron_lite.optim.registry import optimizer_named
from megatron_lite.pipeline.partition import partition_model
from megatron_lite.sharding.freezing import freeze, frozen_tensors
from megatron_lite.sharding.initialization import RandomWeights
from megatron_lite.sharding.parameters import FROZEN, GRADIENT, WEIGHT, Slice
from megatron_lite.training.batches import make_micro_batches
from megatron_lite.training.engine import StepResult, TrainEngine
from megatron_lite.training.fp8 import check_fp8_model, fp8_layers
from megatron_lite.training.job_plan import require_installed, require_valid_terms
from megatron_lite.training.optimizer_checks import optimizer_notices
from megatron_lite.training.z_loss import require_z_loss_applies
from megatron_lite.utils.console import say
from megatron_lite.utils.errors import require

_TOLERANCES = {"fp32": 1e-4, "bf16": 1e-1, "fp16": 2e-2}
# Noise moves values across FP8's rounding boundaries. Two independent roundings differ by 1.4 times the error of one.
_FP8_ROUNDINGS = 1.5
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
class _FullyRandomWeights(RandomWeights):
    """Random weights that also vary in norms and biases, whose ones and zeros would hide mistakes."""

    def read_into(self, out: Tensor, part: Slice) -> None:
        super().read_into(out, replace(part, tensor=replace(part.tensor, init_std=part.tensor.init_std or 0.1)))


@dataclass(frozen=True, kw_only=True)
class Verification:
    """A comparison of one layout with one process, which travels to the ranks by pickle."""

    model: Model
    samples: Samples
    settings: TrainingSettings
    optimizer_class: type[Optimizer]
    frozen: frozenset[str]

    @property
    def global_batch(self) -> int:
        """Returns enough samples to fill the pipeline, unless the job's own batch is smaller."""
        run, layout = self.settings.run, self.settings.layout
        return min(run.samples_per_step(layout.replicas), run.micro_batch_size * layout.replicas * (2 * layout.pp + 1))

    def run(self, world: World) -> None:
        report = say if world.rank == 0 else lambda text: None
        layout = self.settings.layout
        for notice in self.settings.notices:
            report(f"note: {notice}")
        report(f"{layout.describe()}, ZeRO {layout.zero_stage}, {layout.schedule}, on {world.device.type}")
        if self.optimizer_class.depends_on_layout:
            report(f"{self.settings.optimizer.optimizer} rounds in a way that follows the layout, so AdamW stands in.")
        report(
            f"{self.model.describe()}; {self.global_batch} samples a step. Relative errors against one process in fp32:"
        )
        # fp32 shows a real fault, which half precision's rounding could hide.
        compute = self.settings.compute
        for precision in dict.fromkeys(("fp32", str(compute.precision))):
            if precision != "fp32" and any(each and each.has_experts for each in (self.model, self.model.teacher)):
                report(f"Rounding to {precision} flips a router's choices, so here each token takes every expert.")
            self._judge(precision, self.differences(precision, world), _TOLERANCES[precision], report)
        if compute.fp8_format:
            differences, rounding = self.fp8_differences(world)
            report(f"FP8's own rounding moves the worst gradient by {rounding:.1e}. Against one process in FP8:")
            self._judge("FP8", differences, _FP8_ROUNDINGS * rounding + _TOLERANCES[str(compute.precision)], report)
        exception = " That of --fp8-recipe tensorwise follows the layout." if compute.fp8_follows_layout else ""
        report(f"This layout equals one process, up to rounding.{exception}")

    def _judge(self, name: str, differences: list[Difference], allowed: float, report: Callable[[str], None]) -> None:
        for step, each in enumerate(differences, start=1):
            errors = f"loss {each.loss:.1e}, gradient norm {each.grad_norm:.1e}, worst gradient {each.gradient:.1e}"
            report(f"{name} step {step}: {errors} ({each.worst_tensor})")
        largest = max(each.largest for each in differences)
        require(
            largest <= allowed,
            f"In {name} this layout is off by {largest:.1e}, and {allowed:.1e} is allowed."
            + (" If two experts' scores tied, another --seed will pass." if self.model.has_experts else ""),
        )

    def differences(self, precision: str, world: World) -> list[Difference]:
        settings, model = self.settings, self.model if precision == "fp32" else self.model.without_choices()
        alone, plain = self._one_process(world)
        ours = self._engine(
            model, world, settings.layout, replace(settings.compute, precision=precision, fp8_format=None)
        )
        return self._compare((ours, self._engine(model, alone, LayoutConfig(), plain)), world.group)

    def fp8_differences(self, world: World) -> tuple[list[Difference], float]:
        """Returns the differences from one process with the same recipe, and how far that one is from fp32."""
        settings, model = self.settings, self.model.without_choices()
        alone, plain = self._one_process(world)
        recipe = {name: getattr(settings.compute, name) for name in FP8_OPTIONS}
        in_fp8 = replace(plain, precision="fp32" if alone.device.type == "cpu" else "bf16", **recipe)
        reference = partial(self._engine, model, alone, LayoutConfig())
        rounding = max(each.largest for each in self._compare((reference(in_fp8), reference(plain)), alone.group))
        ours = self._engine(model, world, settings.layout, settings.compute)
        return self._compare((ours, reference(in_fp8)), world.group), max(world.group.gather_objects(rounding))

    def _one_process(self, world: World) -> tuple[World, ComputeConfig]:
        # On the CPU, the reference cannot share a fault of a GPU's kernels. A user's own layers may need a GPU.
        alone = World(torch.device("cpu") if isinstance(self.model, Transformer) else world.device)
        return alone, ComputeConfig(device=alone.device.type, precision="fp32", compile=False)

    def _compare(self, engines: tuple[TrainEngine, TrainEngine], group: Group) -> list[Difference]:
        """Trains both engines for a few steps. `group` has the first one's ranks, and the second is the reference."""
        sizes = (self.settings.run.micro_batch_size, min(self.global_batch, 32))
        differences = []
        for step in range(_STEPS):
            indices = range(step * self.global_batch, (step + 1) * self.global_batch)
            results = []
            for engine, size in zip(engines, sizes, strict=True):
                batches = make_micro_batches(self.samples, indices, size, engine.mesh.dp)
                if step == 0:
                    engine.measure_first_load(batches)
                results.append(engine.compute_gradients(batches, loss_scale=_LOSS_SCALE))
            differences.append(_difference(engines, results, group))
            for engine, result in zip(engines, results, strict=True):
                engine.update(result, _LR)
        engines[0].zero.wait()
        return differences

    def _engine(self, model: Model, world: World, layout: LayoutConfig, compute: ComputeConfig) -> TrainEngine:
        # Adam's usual epsilon turns the rounding noise of a gradient near zero into a full-sized update.
        optimizer, seed = replace(self.settings.optimizer, adam_eps=1e-3), self.settings.run.seed
        optimizer_class = AdamW if self.optimizer_class.depends_on_layout else self.optimizer_class
        adapt = partial(freeze, names=self.frozen)
        engine = TrainEngine(model, world, layout, compute, optimizer, seed, adapt, optimizer_class)
        # The reference draws from the layout's generator too.
        weights = _FullyRandomWeights.for_job(seed, self.settings.compute)
        for state_name in (FROZEN, WEIGHT):
            engine.zero.load(state_name, weights)
        if engine.teacher:
            engine.teacher.zero.load(FROZEN, _FullyRandomWeights.for_job(seed + 1, self.settings.compute))
        return engine


def verification_task(
    model: Model, samples: Samples, settings: TrainingSettings, freeze_patterns: Sequence[str] = ()
) -> Task:
    require(not settings.cluster.dry_run, "verify compares real numbers, so it has no --dry-run. Try --device cpu.")
    require_installed(settings)
    require_valid_terms(model)
    require_z_loss_applies(model, settings.optimizer.z_loss_coeff)
    partition_model(model, settings.layout)
    # The model may be a smaller form of the job's, without some of the layers that --freeze names.
    present = [pattern for pattern in settings.optimizer.freeze if fnmatch.filter(model.logical_tensors(), pattern)]
    if not fp8_layers(model.blocks(), settings.compute):  # a scaled-down model may have only first and last layers
        settings = replace(settings, compute=replace(settings.compute, first_last_layers_bf16=False))
    notices = (*settings.notices, *optimizer_notices(settings), *check_fp8_model(model, settings.compute))
    settings = replace(settings, notices=notices)
    verification = Verification(
        model=model,
        samples=samples,
        settings=settings,
        optimizer_class=optimizer_named(settings.optimizer.optimizer),
        frozen=frozen_tensors(model.unsplit(), [*freeze_patterns, *present]),
    )
    return Task.on_layout(verification.run, settings, settings.signature() | {"the model": model.describe()})


def _difference(engines: tuple[TrainEngine, TrainEngine], results: list[StepResult], world: Group) -> Difference:
    ours, reference = results
    expected = {part.tensor.name: grad * reference.grad_scale for part, grad in engines[1].zero.pieces(GRADIENT)}
    squared = dict.fromkeys(expected, 0.0)
    for part, grad in engines[0].zero.pieces(GRADIENT):
        wanted = expected[part.tensor.name][part.box.within(part.tensor.whole().box)]
        squared[part.tensor.name] += (grad.to(wanted.device) * ours.grad_scale - wanted).square().sum().item()
    by_rank = world.gather_objects(squared)
    floor = 1e-3 * reference.grad_norm  # some gradients, such as a key bias's, are zero in exact arithmetic
    errors = {
        name: sum(each[name] for each in by_rank) ** 0.5 / max(expected[name].norm().item(), floor) for name in expected
    }
    worst = max(errors, key=errors.__getitem__)
    losses = [name for name, term in engines[0].terms.items() if isinstance(term, Loss)]
    return Difference(
        loss=max(
            abs(ours.metrics[name] - reference.metrics[name]) / (abs(reference.metrics[name]) or 1) for name in losses
        ),
        grad_norm=abs(ours.grad_norm / reference.grad_norm - 1),
        gradient=errors[worst],
        worst_tensor=worst,
    )
