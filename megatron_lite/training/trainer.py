"""One rank's part of a model, with all that it takes to compute a step."""

import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor, nn

from megatron_lite.config.layout import ComputeConfig, LayoutConfig
from megatron_lite.config.optimizer import OptimizerConfig
from megatron_lite.context_parallel.batch_split import own_tokens
from megatron_lite.data.samples import derive_seed
from megatron_lite.distributed.collectives import gather_rows
from megatron_lite.distributed.device import DTYPES, peak_memory_mib, to_device
from megatron_lite.distributed.groups import ParallelContext, World
from megatron_lite.kernels.attention import attention_kernel
from megatron_lite.models.blocks import MicroBatch, Model
from megatron_lite.pipeline.executor import Executor
from megatron_lite.pipeline.partition import partition_blocks
from megatron_lite.pipeline.schedules import Schedule, forward_schedule, training_schedule
from megatron_lite.pipeline.stage import Activations, Stage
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
    accuracy: float  # the share of those tokens whose label had the largest logit
    parameter_norm: float  # 0 unless asked for
    peak_memory_mib: float  # of the largest rank
    votes: list[float]  # the largest of what the ranks' `vote()` returned

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.loss) and math.isfinite(self.grad_norm)


@dataclass(frozen=True)
class SummedLoss:
    loss: float
    labels: int

    @property
    def mean(self) -> float:
        return self.loss / max(self.labels, 1)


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
        adapt: Callable[[nn.Module], None] | None = None,
    ) -> None:
        """`adapt` may freeze a block's weights and add new ones, before any has memory."""
        self.model, self.layout, self._clip, self._seed = model, layout, optimizer.clip_grad, seed
        self.context = context = ParallelContext.create(world, layout)
        self._group = TensorParallelGroup.of(context.tp, layout.sequence_parallel, layout.tp_comm_overlap)
        self._like = torch.empty(0, dtype=DTYPES[compute.precision or "fp32"], device=world.device)
        self.partition = partition = partition_blocks(model.blocks(), layout)
        own = {stage: partition.stages[stage] for stage in partition.stages_of(context.pp.index)}
        blocks_by_stage = [self._build_blocks(rank, adapt) for rank in range(layout.pp)]
        modules = blocks_by_stage[context.pp.index]
        self._modules = nn.ModuleList(modules.values())
        for module in self._modules.modules():
            for name, buffer in module.named_buffers(recurse=False):
                setattr(module, name, buffer.to(world.device))
        self.engine = build_engine(blocks_by_stage, context, self._like, layout, compute, optimizer)
        blocks = {
            index: prepare_block(module, index, partition, compute, self._group) for index, module in modules.items()
        }
        stages = {stage: Stage({index: blocks[index] for index in own[stage]}, self.engine) for stage in own}
        self._attention_backend = compute.attention_backend
        self._executor = Executor(stages, partition, context, self.engine, self._expected_inputs)

    def compute_gradients(
        self,
        batches: Sequence[HostBatch],
        vote: Callable[[], Sequence[float]] = tuple,
        loss_scale: float = 1.0,
        with_parameter_norm: bool = False,
    ) -> StepResult:
        """Forward and backward for this replica's micro-batches. Ends in the step's one wait for the device."""
        # The true count of labels is known only at the end. Any weight near its inverse will do, if all ranks use it.
        samples = self.context.dp.size * sum(len(batch.positions) for batch in batches)
        weight = loss_scale / (samples * self.model.seq_length)
        layout = self.layout
        schedule = training_schedule(layout.schedule, layout.pp, layout.stages, len(batches))
        results = self._run(schedule, [self._on_device(batch, weight, True) for batch in batches])
        squared_norm = self.engine.finish_gradients()
        squared_weights = self.engine.squared_weights() if with_parameter_norm else torch.zeros_like(squared_norm)
        labels = sum(batch.label_count for batch in batches)
        sums = [*self._own_sums(results), squared_norm, squared_weights]
        rows = self._share(sums, [self._own(labels), peak_memory_mib(self.context.device), *vote()])
        loss, predicted, gradient_squares, weight_squares, total_labels = rows[:, :5].sum(0).tolist()
        memory, *votes = rows[:, 5:].max(0).tolist()
        scale = 1 / (weight * max(total_labels, 1))
        accuracy, parameter_norm = predicted / max(total_labels, 1), weight_squares**0.5
        return StepResult(loss * scale, gradient_squares**0.5 * scale, scale, accuracy, parameter_norm, memory, votes)

    def update(self, result: StepResult, lr: float) -> None:
        clipping = min(1.0, self._clip / (result.grad_norm + 1e-6)) if self._clip else 1.0
        self.engine.update(lr, result.grad_scale * clipping)

    @torch.no_grad()
    def forward(self, batches: Sequence[MicroBatch]) -> list[Activations]:
        """The last block's result for each, or nothing on a rank without that block."""
        return self._run(forward_schedule(self.partition.placement, len(batches)), batches)

    def evaluate(self, rounds: Iterable[Sequence[HostBatch]]) -> SummedLoss:
        """The loss over all labelled tokens. Each round of micro-batches goes through the pipeline as one."""
        results, labels = [], 0
        for batches in rounds:
            results += self.forward([self._on_device(batch, 1.0, False) for batch in batches])
            labels += sum(batch.label_count for batch in batches)
        loss, _, total_labels = self._share(self._own_sums(results), [self._own(labels)]).sum(0).tolist()
        return SummedLoss(loss, int(total_labels))

    def _build_blocks(self, pipeline_rank: int, adapt: Callable[[nn.Module], None] | None) -> dict[int, nn.Module]:
        """Another rank's blocks are only looked at, so not even their buffers get memory."""
        build = self.model.across(self.context.cp).build_block
        with nullcontext() if pipeline_rank == self.context.pp.index else torch.device("meta"):
            modules = {index: build(index, self._group) for index in self.partition.blocks_of(pipeline_rank)}
            if adapt:
                for module in modules.values():
                    adapt(module)
        return modules

    def _run(self, schedule: Schedule, batches: Sequence[MicroBatch]) -> list[Activations]:
        if self._modules.training != torch.is_grad_enabled():
            self._modules.train(torch.is_grad_enabled())
        # cuDNN plans anew for each shape, which takes far longer than the call.
        shapes_vary = any(batch.lengths_vary or batch.cache is not None for batch in batches)
        with attention_kernel(self._attention_backend or ("flash" if shapes_vary else None)):
            return self._executor.run(schedule, batches)

    def _on_device(self, batch: HostBatch, token_weight: float, training: bool) -> MicroBatch:
        device = self.context.device
        moved = self.model.micro_batch(own_tokens(batch.arrays, self.context.cp), device)
        moved = replace(moved, token_weight=token_weight, lengths_vary=batch.lengths_vary)
        if not (training and self.model.has_dropout):
            return moved
        keys = [derive_seed(self._seed, "dropout", position) % 2**32 for position in batch.positions]
        kernel_seed = derive_seed(keys[0], self.context.tp.index)  # each rank has other heads
        return replace(moved, dropout_keys=to_device(np.array(keys, np.int64), device), kernel_seed=kernel_seed)

    def _expected_inputs(self, block: int, batch: MicroBatch) -> list[tuple[tuple[int, ...], torch.dtype]]:
        shapes = self.model.activation_shapes(block, batch, self._group) if block > batch.first_block else []
        return [(tuple(shape), self.model.activation_type(self._like.dtype)) for shape in shapes]

    def _own_sums(self, results: list[Activations]) -> list[Tensor]:
        """The loss and the predicted labels. Tensor-parallel ranks all have them, and one speaks for all."""
        columns = zip(*results, strict=True) if self.context.tp.index == 0 else ()
        sums = [torch.stack(column).sum(dtype=torch.float64) for column in columns]
        return sums + [self._like.new_zeros((), dtype=torch.float64)] * (2 - len(sums))

    def _own(self, count: int) -> int:
        return count if self.context.tp.index == self.context.cp.index == self.context.pp.index == 0 else 0

    def _share(self, on_device: list[Tensor], on_host: Sequence[float]) -> np.ndarray:
        """[ranks, numbers]. Every rank adds up the same rows in the same order, so all decide alike."""
        row = torch.cat([torch.stack(on_device), to_device(np.array(on_host, np.float64), self.context.device)])
        return gather_rows(row, self.context.world.group).cpu().numpy()
