"""Linear layers split by output rows (column-parallel) or by input columns (row-parallel)."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_lite.distributed.async_work import AsyncWork
from megatron_lite.kernels.fp8 import Fp8Matrix, scaled_matmul
from megatron_lite.kernels.gemm import matmul
from megatron_lite.sharding.parameters import LogicalTensor, ShardedModule, Sharding
from megatron_lite.tensor_parallel.fp8_wgrad import Wgrads
from megatron_lite.tensor_parallel.group import TensorParallelGroup
from megatron_lite.tensor_parallel.linear_op import ParallelLinearBase
from megatron_lite.utils.errors import require
from megatron_lite.utils.ranges import aligned_split_range

_FP16_LIMIT = 2.0**14  # what rows are scaled down to


def residual_dtype(dtype: torch.dtype) -> torch.dtype:
    """Returns a dtype that holds large activations. bf16 has the range of fp32, but fp16 ends at 65,504."""
    return torch.float32 if dtype == torch.float16 else dtype


@dataclass(frozen=True)
class Projection:
    """One linear map of the unsplit model, and this rank's channels of the side that is split."""

    name: str  # its tensors are NAME.weight and NAME.bias
    in_features: int
    out_features: int
    init_std: float = 0.02
    bias: bool = False
    share: range | None = None  # this rank's channels; by default, an even split
    holders: range | None = None  # the ranks that have these same channels, if there are several

    def local_channels(self, channels: int, group: TensorParallelGroup) -> range:
        local = aligned_split_range(channels, group.size, group.rank) if self.share is None else self.share
        require(local, f"--tp {group.size} leaves a rank without any channel of {self.name}. Use fewer.")
        return local

    def weight_tensor(self) -> LogicalTensor:
        return LogicalTensor(f"{self.name}.weight", (self.out_features, self.in_features), init_std=self.init_std)

    def bias_tensor(self) -> LogicalTensor:
        return LogicalTensor(f"{self.name}.bias", (self.out_features,))


class ColumnParallelLinear(ParallelLinearBase):
    """Several projections of one input. Neighbours that the same ranks hold are fused into one matmul."""

    def __init__(self, projections: Sequence[Projection], group: TensorParallelGroup) -> None:
        super().__init__()
        self.group, self.projections = group, projections
        self._channels = sum(each.out_features for each in projections)
        self.widths: list[list[int]] = []
        runs = itertools.groupby(projections, lambda each: (each.holders or group.this_rank, each.bias))
        for number, ((holders, has_bias), run) in enumerate(runs):
            fused = [(each, each.local_channels(each.out_features, group)) for each in run]
            self.widths.append([len(rows) for _, rows in fused])
            self.weight_names.append(f"weight{number}")
            weights = tuple(each.weight_tensor().slice(0, rows) for each, rows in fused)
            self.declare(f"weight{number}", Sharding(weights, holders, partial=True))
            if has_bias:
                biases = tuple(each.bias_tensor().slice(0, rows) for each, rows in fused)
                self.declare(f"bias{number}", Sharding(biases, holders, partial=True))

    def forward(self, hidden: Tensor, tokens: int) -> list[Tensor]:
        """Maps [local tokens, in] to [tokens, this rank's channels] for each projection."""
        outputs: list[Tensor] = []
        for number, product in enumerate(self.apply_weights(hidden, tokens)):
            bias = getattr(self, f"bias{number}", None)
            outputs += (product if bias is None else product + bias).split(self.widths[number], dim=1)
        return outputs

    def forward_impl(self, inputs: Tensor, weights: Sequence[Tensor], rows: int) -> list[Tensor]:
        gathered, arrivals = self.group.pipelined_gather(inputs, rows, self._channels)
        products = [inputs.new_empty(rows, len(weight)) for weight in weights]
        for arrived in arrivals:
            for weight, product in zip(weights, products, strict=True):
                matmul(gathered[arrived], weight.t(), out=product[arrived])
        return products

    def backward_impl(
        self, output_grads: Sequence[Tensor], inputs: Tensor, weights: Sequence[Tensor]
    ) -> list[Tensor | None]:
        def compute_dgrad(rows: slice, out: Tensor) -> None:
            for number, (grad, weight) in enumerate(zip(output_grads, weights, strict=True)):
                matmul(grad[rows], weight, out, accumulate=number > 0)

        # The inputs' gather hides behind the dgrad, and the dgrad's sum behind the wgrad.
        finish_wgrads = self.start_wgrads(output_grads, inputs)
        dgrad, reducing = self.group.pipelined_reduce(compute_dgrad, inputs, len(output_grads[0]), inputs.shape[1])
        wgrads = finish_wgrads()
        reducing.wait()
        return [dgrad, *wgrads]

    def start_wgrads(self, output_grads: Sequence[Tensor], inputs: Tensor) -> Wgrads:
        # Only the local tokens were kept.
        main_grads = [self.main_grads[name] for name in self.weight_names]
        is_frozen = all(main_grad.is_frozen for main_grad in main_grads)
        gathered, gathering = (inputs, AsyncWork()) if is_frozen else self.group.gather(inputs, len(output_grads[0]))

        def finish() -> list[Tensor | None]:
            gathering.wait()
            private = [] if gathered is inputs else [gathered]
            return [
                main_grad.accumulate_wgrad(grad, gathered, private)
                for main_grad, grad in zip(main_grads, output_grads, strict=True)
            ]

        return finish

    def fp8_forward_impl(self, inputs: Fp8Matrix, weight: Fp8Matrix, rows: int, like: Tensor) -> Tensor:
        gathered, arrivals = _pipelined_fp8_gather(self.group, inputs, rows, self._channels)
        product = like.new_empty(rows, len(weight.values))
        for arrived in arrivals:
            scaled_matmul(gathered.rows(arrived), weight, product[arrived], fast_accumulation=True)
        return product

    def fp8_backward_impl(
        self, grad: Fp8Matrix, weight: Fp8Matrix, start_wgrads: Callable[[], Wgrads], rows: int, like: Tensor
    ) -> list[Tensor | None]:
        def compute_dgrad(chunk: slice, out: Tensor) -> None:
            scaled_matmul(grad.rows(chunk), weight, out)

        finish_wgrads = start_wgrads()
        dgrad, reducing = self.group.pipelined_reduce(compute_dgrad, like, len(grad.values), len(weight.values))
        wgrads = finish_wgrads()
        reducing.wait()
        return [dgrad, *wgrads]


class RowParallelLinear(ParallelLinearBase):
    """Takes the split output of a `ColumnParallelLinear`, and sums the ranks' products.

    An fp32 input to an fp16 weight gives an fp32 result, and neither need fit fp16. The matmul itself stays fp16.
    """

    bias: Tensor | None

    def __init__(self, projection: Projection, group: TensorParallelGroup) -> None:
        super().__init__()
        self.group, self.projection = group, projection
        columns = projection.local_channels(projection.in_features, group)
        self.weight_names.append("weight")
        self.declare("weight", Sharding((projection.weight_tensor().slice(1, columns),), group.this_rank, partial=True))
        if projection.bias:
            self.declare("bias", replicated(projection.bias_tensor(), group))
        else:
            self.bias = None

    def forward(self, inputs: Tensor) -> Tensor:
        """Maps [tokens, this rank's channels] to [local tokens, out]."""
        (product,) = self.apply_weights(inputs, self.group.local_tokens(inputs.shape[0]))
        return product if self.bias is None else product + self.bias

    def forward_impl(self, inputs: Tensor, weights: Sequence[Tensor], rows: int) -> list[Tensor]:
        (weight,) = weights

        def compute(chunk: slice, out: Tensor) -> None:
            if inputs.dtype == weight.dtype:
                matmul(inputs[chunk], weight.t(), out)
            else:
                scaled_inputs, scales = _scale_to_fp16(inputs[chunk])
                matmul(scaled_inputs, weight.t(), out).mul_(scales)

        product, reducing = self.group.pipelined_reduce(compute, inputs, len(inputs), len(weight))
        reducing.wait()
        return [product]

    def backward_impl(
        self, output_grads: Sequence[Tensor], inputs: Tensor, weights: Sequence[Tensor]
    ) -> list[Tensor | None]:
        (local_grad,), (weight,) = output_grads, weights
        main_grad = self.main_grads["weight"]
        if inputs.dtype == weight.dtype:
            grad, arrivals = self.group.pipelined_gather(local_grad, len(inputs), self.projection.in_features)
            dgrad = inputs.new_empty(inputs.shape)
            for arrived in arrivals:
                matmul(grad[arrived], weight, out=dgrad[arrived])
            return [dgrad, main_grad.accumulate_wgrad(grad, inputs, private=[] if grad is local_grad else [grad])]
        grad, gathering = self.group.gather(local_grad, len(inputs))
        gathering.wait()
        scaled_inputs, scales = _scale_to_fp16(inputs)
        grad = (grad * scales).to(weight.dtype)  # an overflow here is the loss scale's to mend
        dgrad = matmul(grad, weight, out=inputs.new_empty(inputs.shape)).div_(scales)
        return [dgrad, main_grad.accumulate_wgrad(grad, scaled_inputs, private=[grad, scaled_inputs])]

    def start_wgrads(self, output_grads: Sequence[Tensor], inputs: Tensor) -> Wgrads:
        (local_grad,), main_grad = output_grads, self.main_grads["weight"]
        grad, gathering = (
            (local_grad, AsyncWork()) if main_grad.is_frozen else self.group.gather(local_grad, len(inputs))
        )

        def finish() -> list[Tensor | None]:
            gathering.wait()
            return [main_grad.accumulate_wgrad(grad, inputs, private=[] if grad is local_grad else [grad])]

        return finish

    def fp8_forward_impl(self, inputs: Fp8Matrix, weight: Fp8Matrix, rows: int, like: Tensor) -> Tensor:
        def compute(chunk: slice, out: Tensor) -> None:
            scaled_matmul(inputs.rows(chunk), weight, out, fast_accumulation=True)

        product, reducing = self.group.pipelined_reduce(compute, like, len(inputs.values), len(weight.values))
        reducing.wait()
        return product

    def fp8_backward_impl(
        self, grad: Fp8Matrix, weight: Fp8Matrix, start_wgrads: Callable[[], Wgrads], rows: int, like: Tensor
    ) -> list[Tensor | None]:
        gathered, arrivals = _pipelined_fp8_gather(self.group, grad, rows, self.projection.in_features)
        finish_wgrads = start_wgrads()
        dgrad = like.new_empty(rows, len(weight.values))
        for arrived in arrivals:
            scaled_matmul(gathered.rows(arrived), weight, dgrad[arrived])
        return [dgrad, *finish_wgrads()]


class ReplicatedLinear(ShardedModule):
    """A linear map of the local tokens, whose whole weight every tensor-parallel rank holds."""

    weight: Tensor

    def __init__(self, projection: Projection, group: TensorParallelGroup) -> None:
        super().__init__()
        self.declare("weight", replicated(projection.weight_tensor(), group))

    def forward(self, local: Tensor) -> Tensor:
        return F.linear(local, self.weight.to(local.dtype))


class LocalLinear(ParallelLinearBase):
    """A `ReplicatedLinear` for large weights: its wgrad goes straight into the main gradient and can be deferred."""

    bias: Tensor | None

    def __init__(self, projection: Projection, group: TensorParallelGroup) -> None:
        super().__init__()
        self.group, self.projection = group, projection
        self.weight_names.append("weight")
        self.declare("weight", replicated(projection.weight_tensor(), group))
        if projection.bias:
            self.declare("bias", replicated(projection.bias_tensor(), group))
        else:
            self.bias = None

    def forward(self, local: Tensor) -> Tensor:
        (product,) = self.apply_weights(local, local.shape[0])
        return product if self.bias is None else product + self.bias

    def forward_impl(self, inputs: Tensor, weights: Sequence[Tensor], rows: int) -> list[Tensor]:
        (weight,) = weights
        return [matmul(inputs, weight.t(), inputs.new_empty(rows, len(weight), dtype=self.output_dtype))]

    def backward_impl(
        self, output_grads: Sequence[Tensor], inputs: Tensor, weights: Sequence[Tensor]
    ) -> list[Tensor | None]:
        grad = output_grads[0].to(inputs.dtype)
        return [matmul(grad, weights[0]), self.main_grads["weight"].accumulate_wgrad(grad, inputs)]

    def start_wgrads(self, output_grads: Sequence[Tensor], inputs: Tensor) -> Wgrads:
        return lambda: [self.main_grads["weight"].accumulate_wgrad(output_grads[0], inputs)]

    def fp8_forward_impl(self, inputs: Fp8Matrix, weight: Fp8Matrix, rows: int, like: Tensor) -> Tensor:
        return scaled_matmul(inputs, weight, like.new_empty(rows, len(weight.values)), fast_accumulation=True)

    def fp8_backward_impl(
        self, grad: Fp8Matrix, weight: Fp8Matrix, start_wgrads: Callable[[], Wgrads], rows: int, like: Tensor
    ) -> list[Tensor | None]:
        finish_wgrads = start_wgrads()
        return [scaled_matmul(grad, weight, like.new_empty(rows, len(weight.values))), *finish_wgrads()]


class Fp32OutputLinear(LocalLinear):
    """A router's `LocalLinear`, whose sums are not rounded. Its matmuls still run in the weight's precision."""

    output_dtype = torch.float32


def replicated(tensor: LogicalTensor, group: TensorParallelGroup) -> Sharding:
    """Returns the sharding of a tensor that every rank holds whole, and applies to its local tokens."""
    return Sharding((tensor.whole(),), group.all_ranks, partial=group.sequence_parallel)


def _pipelined_fp8_gather(
    group: TensorParallelGroup, local: Fp8Matrix, tokens: int, channels: int
) -> tuple[Fp8Matrix, Iterator[slice]]:
    """Starts a `pipelined_gather` of an FP8 matrix. A scale for the whole matrix is already the same on all ranks."""
    scales, gathering = group.gather(local.scales, tokens) if local.scales.ndim else (local.scales, AsyncWork())
    # As bytes, since gloo has no FP8, and NCCL has it only from Hopper on.
    values, arrivals = group.pipelined_gather(local.values.view(torch.int8), tokens, channels)
    gathering.wait()
    return Fp8Matrix(values.view(local.values.dtype), scales), arrivals


def _scale_to_fp16(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Casts fp32 rows to fp16 without overflow. Returns the scaled rows and each row's scale, [rows, 1]."""
    scales = (rows.abs().amax(1, keepdim=True) / _FP16_LIMIT).clamp_(min=1)
    return (rows / scales).half(), scales
