"""One rank's part of a model, with all that it takes to compute a step."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor, nn

from megatron_lite.config.layout import ComputeConfig, LayoutConfig
from megatron_lite.config.optimizer import OptimizerConfig
from megatron_lite.context_parallel.batch_split import local_cp_tokens
from megatron_lite.distributed.device import DTYPES, peak_memory_mib, to_device
from megatron_lite.distributed.mesh import Mesh, World
from megatron_lite.distributed.trace import traced
from megatron_lite.kernels.attention import attention_kernel
from megatron_lite.layers.micro_batch import MicroBatch
from megatron_lite.layers.objective import ACCURACY, COUNTED, LOSS, Loss, Metric
from megatron_lite.models.model import Model
from megatron_lite.optim.optimizer import Optimizer, Rates
from megatron_lite.optim.registry import optimizer_named
from megatron_lite.pipeline.executor import Executor
from megatron_lite.pipeline.partition import partition_model, teacher_layout
from megatron_lite.pipeline.schedules import Schedule, forward_schedule, training_schedule
from megatron_lite.pipeline.stage import Activations, Observer, Shapes, Stage
from megatron_lite.pipeline.sums import NamedSums
from megatron_lite.pipeline.teacher import TeacherStages
from megatron_lite.sharding.freezing import freeze
from megatron_lite.tensor_parallel.group import TensorParallelGroup
from megatron_lite.tensor_parallel.head import VocabParallelHead
from megatron_lite.training.batches import HostBatch, total_counts
from megatron_lite.training.block_options import prepare_block
from megatron_lite.training.expert_load import ExpertLoad, load_metrics
from megatron_lite.training.layer_grad_norms import LayerGradNorms
from megatron_lite.training.totals import LossGradients, Totals, reduce_over_world
from megatron_lite.training.z_loss import NEEDS_THE_HEAD, Z_LOSS, attach_z_loss
from megatron_lite.utils.errors import require
from megatron_lite.utils.seeds import derive_seed
from megatron_lite.zero.build import build_zero_engine

# What the fused head gives, unless the model has a loss of its own.
_CROSS_ENTROPY: dict[str, Metric] = {LOSS: Loss(), ACCURACY: Metric()}


@dataclass(frozen=True)
class StepResult:
    """What a step's forward and backward passes gave. It is the same on every rank."""

    metrics: Mapping[str, float]  # each term's mean over the global batch, "loss" among them
    grad_norm: float  # of the gradient of the weighted means, before clipping
    grad_scale: float  # turns what the gradient buffers hold into that gradient
    parameter_norm: float  # 0 unless asked for
    layer_grad_norms: Mapping[str, float]  # the parts of `grad_norm` by their keys in the logs; empty unless asked for
    peak_memory_mib: float  # of the largest rank
    maxima: Mapping[str, float]  # over all ranks, of the numbers that the caller gave

    @property
    def loss(self) -> float:
        return self.metrics[LOSS]

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.loss) and math.isfinite(self.grad_norm)


class TrainEngine:
    """Runs the forward pass, the backward pass and the update of one rank's part of a model.

    Every rank of the world creates one, and all call its methods together. Its weights start as zeros.
    """

    def __init__(
        self,
        model: Model,
        world: World,
        layout: LayoutConfig,
        compute: ComputeConfig,
        optimizer: OptimizerConfig,
        seed: int = 0,
        adapt: Callable[[nn.Module], None] | None = None,
        optimizer_class: type[Optimizer] | None = None,
    ) -> None:
        """`adapt` may freeze a block's weights and add new ones, before any has memory."""
        self.model, self.layout = model, layout
        self.mesh = Mesh.create(world, layout, model.has_experts)
        self.partition = partition_model(model, layout)
        self._clip, self._seed, self._attention_backend = optimizer.clip_grad, seed, compute.attention_backend
        z_term = {Z_LOSS: Loss(weight=optimizer.z_loss_coeff)} if optimizer.z_loss_coeff else {}
        self._declared_terms = {**model.loss_terms(), **z_term}
        self._has_fused_loss = LOSS not in self._declared_terms
        self.terms = (_CROSS_ENTROPY if self._has_fused_loss else {}) | self._declared_terms
        self._group = TensorParallelGroup.of(self.mesh, layout.sequence_parallel, layout.tp_comm_overlap)
        self._like = torch.empty(0, dtype=DTYPES[compute.precision or "fp32"], device=world.device)
        blocks_by_stage = [self._build_blocks(rank, adapt) for rank in range(layout.pp)]
        modules = blocks_by_stage[self.mesh.pp.rank]
        self._modules = nn.ModuleList(modules.values())
        for module in self._modules.modules():
            for name, buffer in module.named_buffers(recurse=False):
                setattr(module, name, buffer.to(world.device))
        self._expert_load = ExpertLoad(modules, self._group)
        self._z_loss = attach_z_loss(self._modules, optimizer.z_loss_coeff)
        optimizer_class = optimizer_class or optimizer_named(optimizer.optimizer)
        self.zero = build_zero_engine(
            blocks_by_stage, self.mesh, self._like, layout, compute, optimizer, optimizer_class
        )
        blocks = {
            index: prepare_block(each, index, self.partition, layout, compute, self._group)
            for index, each in modules.items()
        }
        names = [block.name for block in self.partition.blocks]
        self._layer_grad_norms = LayerGradNorms(names, blocks_by_stage, self.zero)
        self._stages = {
            stage: Stage({index: blocks[index] for index in self.partition.stages[stage]}, names, self.zero)
            for stage in self.partition.stages_of(self.mesh.pp.rank)
        }
        self.teacher = _teacher_engine(model.teacher, world, layout, compute) if model.teacher else None
        teacher_stages = self.teacher._as_teacher() if self.teacher else None
        self._executor = Executor(
            self._stages, self.partition, self.mesh, self.zero, self._expected_inputs, teacher_stages
        )

    @property
    def further_terms(self) -> list[str]:
        """Returns the names of the terms that are logged beside the loss and the head's accuracy."""
        return [name for name in self._declared_terms if name != LOSS]

    def compute_gradients(
        self,
        batches: Sequence[HostBatch],
        to_maximise: Callable[[], Mapping[str, float]] = dict,
        loss_scale: float = 1.0,
        with_parameter_norm: bool = False,
        with_layer_grad_norms: bool = False,
    ) -> StepResult:
        """Runs forward and backward for this replica's micro-batches. Ends in the step's one wait for the device.

        `to_maximise` is called just before that, and must give the same keys on every rank.
        """
        # The true count of labels is known only at the end. Any weight near its inverse will do, if all ranks use it.
        # Under fp16 it decides which steps overflow, so it must not follow the layout either.
        token_weight = loss_scale / (batches[0].step_samples * self.model.seq_length)
        gradients = LossGradients(self._declared_terms, token_weight, batches, self.mesh)
        sums = NamedSums(self._declared_terms, gradients)
        schedule = training_schedule(self.layout.schedule, self.layout.pp, self.layout.stages, len(batches))
        results = self._run(schedule, [self._on_device(batch, token_weight, training=True) for batch in batches], sums)
        gradients.finish()
        with traced("finish gradients"):
            grad_squares = self.zero.finish_gradients()
        weight_squares = self.zero.squared_weights() if with_parameter_norm else torch.zeros_like(grad_squares)
        load = self._expert_load.measure(sums.tokens_per_expert)
        to_sum = {
            "layers": self._layer_grad_norms.local_squares() if with_layer_grad_norms else [],
            "squares": [grad_squares, weight_squares],
            "experts": load,
            "terms": self._local_sums(results, sums),
        }
        own = to_maximise()
        reduced = reduce_over_world(
            self.mesh.world, to_sum, self._local_counts(batches), [peak_memory_mib(self.mesh.device), *own.values()]
        )
        total_grad_squares, total_weight_squares = reduced.sums["squares"]
        memory, *maxima = reduced.maxima
        totals = Totals.of(self.terms, reduced.sums["terms"], reduced.counts)
        scale = 1 / (token_weight * max(totals.counts["label"], 1))
        weighted = {LOSS: totals.sums[LOSS] * scale} if self._has_fused_loss else {}
        if self._z_loss:
            weighted[Z_LOSS] = totals.sums[Z_LOSS] * scale
        layer_grad_norms = self._layer_grad_norms.norms(reduced.sums["layers"], scale) if with_layer_grad_norms else {}
        return StepResult(
            metrics=totals.means() | weighted | load_metrics(reduced.sums["experts"]),
            grad_norm=total_grad_squares**0.5 * scale,
            grad_scale=scale,
            parameter_norm=total_weight_squares**0.5,
            layer_grad_norms=layer_grad_norms,
            peak_memory_mib=memory,
            maxima=dict(zip(own, maxima, strict=True)),
        )

    def measure_first_load(self, batches: Sequence[HostBatch]) -> None:
        """Counts the experts' tokens before the first step, for a balancing loss that uses the previous step's."""
        if self.model.needs_last_load:
            sums = NamedSums(self._declared_terms)
            self.forward([self._on_device(batch, 1.0, training=False) for batch in batches], sums)
            self._expert_load.measure(sums.tokens_per_expert)
            self._expert_load.update_routers(moves_bias=False)

    def update(self, result: StepResult, lr: float, embedding_lr: float | None = None) -> None:
        clipping = min(1.0, self._clip / (result.grad_norm + 1e-6)) if self._clip else 1.0
        rates: Rates = {"matrix": lr, "vector": lr, "embedding": lr if embedding_lr is None else embedding_lr}
        self.zero.update(rates, result.grad_scale * clipping)
        self._expert_load.update_routers()

    @torch.no_grad()
    def forward(self, batches: Sequence[MicroBatch], sums: NamedSums | None = None) -> list[Activations]:
        """Returns the last block's result for each micro-batch, or nothing on a rank without that block."""
        schedule = forward_schedule(self.partition.placement, len(batches))
        return self._run(schedule, batches, sums or NamedSums(self._declared_terms))

    def outputs(self, batches: Sequence[HostBatch]) -> list[Activations]:
        """Returns what `forward` does, for micro-batches that are still on the host."""
        return self.forward([self._on_device(batch, 1.0, training=False) for batch in batches])

    def evaluate(self, rounds: Iterable[Sequence[HostBatch]]) -> Totals:
        """Sums every term over all samples. Each round of micro-batches goes through the pipeline as one."""
        sums, results, counts = NamedSums(self._declared_terms), [], np.zeros(len(COUNTED))
        for batches in rounds:
            results += self.forward([self._on_device(batch, 1.0, training=False) for batch in batches], sums)
            counts += self._local_counts(batches)
        reduced = reduce_over_world(self.mesh.world, {"terms": self._local_sums(results, sums)}, counts)
        return Totals.of(self.terms, reduced.sums["terms"], reduced.counts)

    @contextmanager
    def observing(self, observer: Observer) -> Iterator[None]:
        """Shows `observer` each block's inputs and outputs, within this context."""
        for stage in self._stages.values():
            stage.observer = observer
        yield
        for stage in self._stages.values():
            stage.observer = None

    def _as_teacher(self) -> TeacherStages:
        self._modules.eval()
        head = next((each for each in self._modules.modules() if isinstance(each, VocabParallelHead)), None)
        return TeacherStages(self._stages, self.partition, self.zero, self._expected_inputs, self.terms, head)

    def _build_blocks(self, pipeline_rank: int, adapt: Callable[[nn.Module], None] | None) -> dict[int, nn.Module]:
        # Another rank's blocks are only looked at, so not even their buffers get memory.
        with nullcontext() if pipeline_rank == self.mesh.pp.rank else torch.device("meta"):
            indices = self.partition.blocks_of(pipeline_rank)
            modules = {index: self.model.build_block(index, self._group) for index in indices}
            if adapt:
                for module in modules.values():
                    adapt(module)
        return modules

    def _run(self, schedule: Schedule, batches: Sequence[MicroBatch], sums: NamedSums) -> list[Activations]:
        if self._modules.training != torch.is_grad_enabled():
            self._modules.train(torch.is_grad_enabled())
        # cuDNN plans anew for each shape, which takes far longer than the call.
        shapes_vary = any(batch.lengths_vary or batch.cache is not None for batch in batches)
        with attention_kernel(self._attention_backend or ("flash" if shapes_vary else None)):
            results = self._executor.run(schedule, batches, sums)
        if self._z_loss and self._has_fused_loss:
            z_sums = self._z_loss.take_sums()
            require(z_sums or not (results and "labels" in batches[0].tensors), NEEDS_THE_HEAD)
            sums.values.setdefault(Z_LOSS, []).extend(z_sums)
        return results

    def _on_device(self, batch: HostBatch, token_weight: float, training: bool) -> MicroBatch:
        mesh = self.mesh
        arrays = batch.arrays | {"is_real": batch.is_real} if self.model.has_experts else batch.arrays
        moved = self.model.micro_batch(local_cp_tokens(arrays, mesh.cp), mesh.device)
        teacher = self.teacher._on_device(batch, 1.0, training=False) if self.teacher else None
        moved = replace(moved, token_weight=token_weight, lengths_vary=batch.lengths_vary, teacher=teacher)
        if not (training and self.model.has_dropout):
            return moved
        keys = [derive_seed(self._seed, "dropout", index) % 2**32 for index in batch.sample_indices]
        kernel_seed = derive_seed(keys[0], mesh.cp.rank * mesh.tp.size + mesh.tp.rank)  # other tokens or heads on each
        return replace(moved, dropout_keys=to_device(np.array(keys, np.int64), mesh.device), kernel_seed=kernel_seed)

    def _expected_inputs(self, block: int, batch: MicroBatch) -> Shapes:
        shapes = self.model.activation_shapes(block, batch, self._group) if block > batch.first_block else []
        return [(tuple(shape), self.model.activation_type(self._like.dtype)) for shape in shapes]

    def _local_sums(self, results: list[Activations], sums: NamedSums) -> list[Tensor]:
        """Sums each term over the micro-batches. Of what is replicated over TP, only TP rank 0 contributes."""
        is_first = self.mesh.tp.rank == 0
        values = dict(sums.values) if is_first or self._group.sequence_parallel else {}
        for result in results:
            self._require_head_outputs(result)
        if is_first:
            values |= dict(zip(_CROSS_ENTROPY, map(list, zip(*results, strict=True)), strict=False))
        zero = self._like.new_zeros((), dtype=torch.float64)
        return [torch.stack(values[name]).sum(dtype=torch.float64) if values.get(name) else zero for name in self.terms]

    def _require_head_outputs(self, result: Activations) -> None:
        shapes = [tuple(tensor.shape) for tensor in result]
        wanted = "the loss and the count that VocabParallelHead gives" if self._has_fused_loss else "nothing"
        require(
            shapes in ([[()], [(), ()]] if self._has_fused_loss else [[]]),
            f"The last block returns tensors of the shapes {shapes}, but must return {wanted}. Other losses and "
            "metrics go into a dict at the end, under the names of the model's loss_terms().",
        )

    def _local_counts(self, batches: Sequence[HostBatch]) -> np.ndarray:
        """Counts on the first rank of each replica, as all its ranks have the same batches."""
        is_first = self.mesh.tp.rank == self.mesh.cp.rank == self.mesh.pp.rank == 0
        return total_counts(batches) if is_first else np.zeros(len(COUNTED))


def _teacher_engine(teacher: Model, world: World, layout: LayoutConfig, compute: ComputeConfig) -> TrainEngine:
    """Returns a frozen engine for the teacher. It has no FP8, whose rounding would change what is taught."""
    plain = replace(compute, fp8_format=None)
    return TrainEngine(teacher, world, teacher_layout(teacher, layout), plain, OptimizerConfig(), adapt=freeze)
