"""Linear layers split by output rows (column-parallel) or by input columns (row-parallel)."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from megatron_lite.distributed.pending import Pending
from megatron_lite.errors import require
from megatron_lite.kernels.gemm import multiply
from megatron_lite.tensor_parallel.group import TensorParallelGroup
from megatron_lite.tensor_parallel.linear_op import OpaqueLinear
from megatron_lite.tensor_parallel.sharding import LogicalTensor, Sharding
from megatron_lite.tensor_parallel.splits import aligned_share

_LARGEST_NARROWED = 2.0**14


def wide_type(dtype: torch.dtype) -> torch.dtype:
    """One that holds large activations. bf16 has the range of fp32, but fp16 ends at 65,504."""
    return torch.float32 if dtype == torch.float16 else dtype


@dataclass(frozen=True)
class Projection:
    """One linear map of the unsplit model, and this rank's share of the side that is split."""

    name: str  # its tensors are NAME.weight and NAME.bias
    in_features: int
    out_features: int
    init_std: float = 0.02
    bias: bool = False
    share: range | None = None  # default: an even share
    holders: range | None = None  # the ranks that have this same share, if there are several

    def own_share(self, channels: int, group: TensorParallelGroup) -> range:
        share = aligned_share(channels, group.size, group.index) if self.share is None else self.share
        require(share, f"--tp {group.size} leaves a rank without any channel of {self.name}. Use fewer.")
        return share

    def weight_tensor(self) -> LogicalTensor:
        return LogicalTensor(f"{self.name}.weight", (self.out_features, self.in_features), init_std=self.init_std)

    def bias_tensor(self) -> LogicalTensor:
        return LogicalTensor(f"{self.name}.bias", (self.out_features,))


class ColumnParallelLinear(OpaqueLinear):
    """Several projections of one input. Neighbours that the same ranks hold are fused into one matmul."""

    def __init__(self, projections: Sequence[Projection], group: TensorParallelGroup) -> None:
        super().__init__()
        self.group, self.projections = group, projections
        self._channels = sum(each.out_features for each in projections)
        self.widths: list[list[int]] = []
        runs = itertools.groupby(projections, lambda each: (each.holders or group.only_me, each.bias))
        for number, ((holders, has_bias), run) in enumerate(runs):
            fused = [(each, each.own_share(each.out_features, group)) for each in run]
            self.widths.append([len(rows) for _, rows in fused])
            self.weight_names.append(f"weight{number}")
            weights = tuple(each.weight_tensor().slice(0, rows) for each, rows in fused)
            self.declare(f"weight{number}", Sharding(weights, holders, partial=True))
            if has_bias:
                biases = tuple(each.bias_tensor().slice(0, rows) for each, rows in fused)
                self.declare(f"bias{number}", Sharding(biases, holders, partial=True))

    def forward(self, hidden: Tensor, tokens: int) -> list[Tensor]:
        """[held rows, in] -> [tokens, this rank's share] for each projection."""
        outputs: list[Tensor] = []
        for number, product in enumerate(self.products(hidden, tokens)):
            bias = getattr(self, f"bias{number}", None)
            outputs += (product if bias is None else product + bias).split(self.widths[number], dim=1)
        return outputs

    def multiply(self, inputs: Tensor, weights: Sequence[Tensor], rows: int) -> list[Tensor]:
        whole, arrivals = self.group.pipelined_gather(inputs, rows, self._channels)
        products = [inputs.new_empty(rows, len(weight)) for weight in weights]
        for run in arrivals:
            for weight, product in zip(weights, products, strict=True):
                multiply(whole[run], weight.t(), out=product[run])
        return products

    def differentiate(
        self, output_grads: Sequence[Tensor], inputs: Tensor, weights: Sequence[Tensor]
    ) -> list[Tensor | None]:
        def compute_dgrad(rows: slice, out: Tensor) -> None:
            for number, (grad, weight) in enumerate(zip(output_grads, weights, strict=True)):
                multiply(grad[rows], weight, out, accumulate=number > 0)

        # Only our own rows were kept. Their gather hides behind the dgrad, and the dgrad's sum behind the wgrad.
        tokens, sinks = output_grads[0].shape[0], [self.sinks[name] for name in self.weight_names]
        is_frozen = all(sink.is_frozen for sink in sinks)
        whole, gathering = (inputs, Pending()) if is_frozen else self.group.gather(inputs, tokens)
        input_grad, reducing = self.group.pipelined_reduce(compute_dgrad, inputs, tokens, inputs.shape[1])
        gathering.wait()
        own = None if whole is inputs else whole
        weight_grads = [sink.add_product(grad, whole, own) for sink, grad in zip(sinks, output_grads, strict=True)]
        reducing.wait()
        return [input_grad, *weight_grads]


class RowParallelLinear(OpaqueLinear):
    """Takes the split output of a `ColumnParallelLinear`, and sums the ranks' products.

    An fp32 input to an fp16 weight gives an fp32 result, and neither need fit fp16. The matmul itself stays fp16.
    """

    bias: Tensor | None

    def __init__(self, projection: Projection, group: TensorParallelGroup) -> None:
        super().__init__()
        self.group, self.projection = group, projection
        columns = projection.own_share(projection.in_features, group)
        self.weight_names.append("weight")
        self.declare("weight", Sharding((projection.weight_tensor().slice(1, columns),), group.only_me, partial=True))
        if projection.bias:
            whole = (projection.bias_tensor().whole(),)
            self.declare("bias", Sharding(whole, group.everyone, partial=group.sequence_parallel))
        else:
            self.bias = None

    def forward(self, inputs: Tensor) -> Tensor:
        """[tokens, this rank's share] -> [held rows, out]."""
        (product,) = self.products(inputs, self.group.held_rows(inputs.shape[0]))
        return product if self.bias is None else product + self.bias

    def multiply(self, inputs: Tensor, weights: Sequence[Tensor], rows: int) -> list[Tensor]:
        def compute(run: slice, out: Tensor) -> None:
            if inputs.dtype == weights[0].dtype:
                multiply(inputs[run], weights[0].t(), out)
            else:
                narrow, scale = _narrowed(inputs[run], weights[0].dtype)
                multiply(narrow, weights[0].t(), out).mul_(scale)

        product, reducing = self.group.pipelined_reduce(compute, inputs, len(inputs), len(weights[0]))
        reducing.wait()
        return [product]

    def differentiate(
        self, output_grads: Sequence[Tensor], inputs: Tensor, weights: Sequence[Tensor]
    ) -> list[Tensor | None]:
        if inputs.dtype == weights[0].dtype:
            grad, arrivals = self.group.pipelined_gather(output_grads[0], len(inputs), self.projection.in_features)
            input_grad = inputs.new_empty(inputs.shape)
            for run in arrivals:
                multiply(grad[run], weights[0], out=input_grad[run])
            own = None if grad is output_grads[0] else grad
            return [input_grad, self.sinks["weight"].add_product(grad, inputs, own)]
        grad, gathering = self.group.gather(output_grads[0], len(inputs))
        gathering.wait()
        narrow, scale = _narrowed(inputs, weights[0].dtype)
        grad = (grad * scale).to(narrow.dtype)  # an overflow here is the loss scale's to mend
        input_grad = multiply(grad, weights[0], out=inputs.new_empty(inputs.shape)).div_(scale)
        return [input_grad, self.sinks["weight"].add_product(grad, narrow, grad)]


def _narrowed(rows: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Each row is divided by just enough to fit. Returns those divisors too, [rows, 1]."""
    scale = (rows.abs().amax(1, keepdim=True) / _LARGEST_NARROWED).clamp_(min=1)
    return (rows / scale).to(dtype), scale
