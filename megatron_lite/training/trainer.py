"""One rank's part of a model, with all that it takes to compute a step."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from megatron_lite.config.layout import ComputeConfig, LayoutConfig
from megatron_lite.config.optimizer import OptimizerConfig
from megatron_lite.data.samples import derive_seed
from megatron_lite.distributed.collectives import gather_rows
from megatron_lite.distributed.device import DTYPES, peak_memory_mib, to_device
from megatron_lite.distributed.groups import ParallelContext, World
from megatron_lite.models.attention import attention_kernel
from megatron_lite.models.blocks import MicroBatch, Model
from megatron_lite.pipeline.executor import Executor
from megatron_lite.pipeline.partition import partition_blocks
from megatron_lite.pipeline.schedules import Schedule, forward_schedule, training_schedule
from megatron_lite.pipeline.stage import Stage
from megatron_lite.tensor_parallel.group import TensorParallelGroup
from megatron_lite.training.batches import HostBatch
from megatron_lite.training.block_options import prepare_block
from megatron_lite.training.engines import build_engine


@dataclass(frozen=True)
class StepResult:
    """The same on every rank."""

    loss: float  # the mean over the labelled tokens of the global batch
    grad_norm: float  # of that mean's gradient, before clipping
    grad_scale: float  # turns what the gradient buffers hold into that gradient
    peak_memory_mib: float  # of the largest rank
    votes: list[float]  # the largest of what the ranks' `vote()` returned

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.loss) and math.isfinite(self.grad_norm)


class Trainer:
    """Every rank of the world creates one, and all call its methods together. Its weights start as zeros."""

    def __init__(
        self,
        model: Model,
        world: World,
        layout: LayoutConfig,
        compute: ComputeConfig,
        optimizer: OptimizerConfig,
        seed: int = 0,
    ) -> None:
        self.model, self._layout, self._clip, self._seed = model, layout, optimizer.clip_grad, seed
        self.context = context = ParallelContext.create(world, layout)
        self._group = TensorParallelGroup.of(context.tp, layout.sequence_parallel)
        self._like = torch.empty(0, dtype=DTYPES[compute.precision or "fp32"], device=world.device)
        self.partition = partition = partition_blocks(model.blocks(), layout)
        own = {stage: partition.stages[stage] for stage in partition.stages_of(context.pp.index)}
        modules: dict[int, nn.Module] = {
            index: model.build_block(index, self._group) for indices in own.values() for index in indices
        }
        self.engine = build_engine(modules, context, self._like, layout, compute, optimizer)
        blocks = {index: prepare_block(module, index, partition, compute) for index, module in modules.items()}
        stages = {stage: Stage({index: blocks[index] for index in own[stage]}, self.engine) for stage in own}
        self._attention_backend = compute.attention_backend
        self._executor = Executor(stages, partition, context.pp, self._new_inputs)

    def compute_gradients(
        self, batches: Sequence[HostBatch], vote: Callable[[], Sequence[float]] = tuple, loss_scale: float = 1.0
    ) -> StepResult:
        """Forward and backward for this replica's micro-batches. Ends in the step's one wait for the device."""
        # The true count of labels is known only at the end. Any weight near its inverse will do, if all ranks use it.
        samples = self.context.dp.size * sum(len(batch.positions) for batch in batches)
        weight = loss_scale / (samples * self.model.seq_length)
        layout = self._layout
        schedule = training_schedule(layout.schedule, layout.pp, layout.stages, len(batches))
        losses = self._run(schedule, [self._on_device(batch, weight, True) for batch in batches])
        squared_norm = self.engine.finish_gradients()
        labels = sum(batch.label_count for batch in batches)
        rows = self._share([self._own_loss(losses), squared_norm], [self._own(labels), self._memory(), *vote()])
        loss, total_squared_norm, total_labels = rows[:, :3].sum(0).tolist()
        memory, *votes = rows[:, 3:].max(0).tolist()
        scale = 1 / (weight * max(total_labels, 1))
        return StepResult(loss * scale, total_squared_norm**0.5 * scale, scale, memory, votes)

    def update(self, result: StepResult, lr: float) -> None:
        clipping = min(1.0, self._clip / (result.grad_norm + 1e-6)) if self._clip else 1.0
        self.engine.update(lr, result.grad_scale * clipping)

    @torch.no_grad()
    def evaluate(self, rounds: Iterable[Sequence[HostBatch]]) -> float:
        """The mean loss over all labelled tokens. Each round of micro-batches goes through the pipeline as one."""
        losses, labels = [], 0
        for batches in rounds:
            schedule = forward_schedule(self.partition.placement, len(batches))
            losses += self._run(schedule, [self._on_device(batch, 1.0, False) for batch in batches])
            labels += sum(batch.label_count for batch in batches)
        loss, total_labels = self._share([self._own_loss(losses)], [self._own(labels)]).sum(0).tolist()
        return loss / max(total_labels, 1)

    def _run(self, schedule: Schedule, batches: Sequence[MicroBatch]) -> list[Tensor]:
        with attention_kernel(self._attention_backend):
            return self._executor.run(schedule, batches)

    def _on_device(self, batch: HostBatch, token_weight: float, training: bool) -> MicroBatch:
        device = self.context.device
        tensors = {name: to_device(array, device) for name, array in batch.arrays.items()}
        tensors |= self.model.derived_tensors(tensors)
        if not (training and self.model.has_dropout):
            return MicroBatch(tensors, token_weight)
        keys = [derive_seed(self._seed, "dropout", position) % 2**32 for position in batch.positions]
        kernel_seed = derive_seed(keys[0], self.context.tp.index)  # each rank has other heads
        return MicroBatch(tensors, token_weight, to_device(np.array(keys, np.int64), device), kernel_seed)

    def _new_inputs(self, block: int, batch: MicroBatch) -> list[Tensor]:
        return [self._like.new_empty(shape) for shape in self.model.activation_shapes(block, batch, self._group)]

    def _own_loss(self, losses: list[Tensor]) -> Tensor:
        """Tensor-parallel ranks all have the loss, and one of them speaks for all."""
        if losses and self.context.tp.index == 0:
            return torch.stack(losses).sum(dtype=torch.float64)
        return self._like.new_zeros((), dtype=torch.float64)

    def _own(self, count: int) -> int:
        return count if self.context.tp.index == self.context.pp.index == 0 else 0

    def _memory(self) -> float:
        return peak_memory_mib(self.context.device)

    def _share(self, on_device: list[Tensor], on_host: Sequence[float]) -> np.ndarray:
        """[ranks, numbers]. Every rank adds up the same rows in the same order, so all decide alike."""
        row = torch.cat([torch.stack(on_device), to_device(np.array(on_host, np.float64), self.context.device)])
        return gather_rows(row, self.context.world.group).cpu().numpy()
