"""The forward and backward passes of one rank's experts, on the tokens that have reached it."""

from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor

from megatron_lite.kernels.gemm import matmul
from megatron_lite.kernels.grouped_gemm import grouped_matmul
from megatron_lite.kernels.permutation import Permutation
from megatron_lite.kernels.swiglu import SwigluOptions, weighted_swiglu, weighted_swiglu_backward
from megatron_lite.sharding.main_grad import MainGrad


@dataclass(frozen=True)
class ExpertActivations:
    """What backward needs beside the tokens, whose copies for each expert are made again."""

    by_expert: Permutation
    scales: Tensor  # [rows]: the routing weights
    gate_up: Tensor  # [rows, 2 x width], without biases


@dataclass(frozen=True)
class WgradOperands:
    by_expert: Permutation
    tokens: Tensor
    gate_up_grad: Tensor
    inner: Tensor
    output_grad: Tensor
    scales: Tensor


@dataclass(frozen=True)
class LocalExperts:
    gate_up: Tensor  # [experts, 2 x width, hidden]
    down: Tensor  # [experts, hidden, width]
    uses_triton: bool
    gate_up_bias: Tensor | None = None  # [experts, 2 x width]
    down_bias: Tensor | None = None  # [experts, hidden]
    swiglu_limit: float | None = None

    def forward(self, tokens: Tensor, weights: Tensor, by_expert: Permutation) -> tuple[Tensor, ExpertActivations]:
        """Returns the weighted sum of these experts' outputs for each token. `weights` is [tokens, top k]."""
        scales = weights.flatten().index_select(0, by_expert.choices)
        gate_up = grouped_matmul(by_expert.copy_tokens(tokens), self.gate_up.mT, by_expert, self.uses_triton)
        inner = weighted_swiglu(gate_up, scales, self._swiglu_options(by_expert), self.uses_triton)
        output = by_expert.sum_rows(grouped_matmul(inner, self.down.mT, by_expert, self.uses_triton), self.uses_triton)
        if self.down_bias is not None:  # one small matmul for each token, in place of a pass over all its rows
            matmul(by_expert.to_destinations(scales).to(output.dtype), self.down_bias, output, accumulate=True)
        return output, ExpertActivations(by_expert, scales, gate_up)

    def backward(self, grad: Tensor, tokens: Tensor, kept: ExpertActivations) -> tuple[Tensor, Tensor, WgradOperands]:
        """Returns the gradients of the tokens and of the routing weights. The wgrads are left to the caller."""
        by_expert = kept.by_expert
        output_grad = by_expert.copy_tokens(grad)
        inner_grad = grouped_matmul(output_grad, self.down, by_expert, self.uses_triton)
        gate_up_grad, scales_grad, inner = weighted_swiglu_backward(
            kept.gate_up, kept.scales, inner_grad, self._swiglu_options(by_expert), self.uses_triton
        )
        if self.down_bias is not None:
            products = matmul(grad, self.down_bias.t(), scales_grad.new_empty(len(grad), len(self.down_bias)))
            scales_grad += products[by_expert.tokens, by_expert.destinations]
        dgrad = grouped_matmul(gate_up_grad, self.gate_up, by_expert, self.uses_triton)
        operands = WgradOperands(by_expert, tokens, gate_up_grad, inner, output_grad, kept.scales)
        return by_expert.sum_rows(dgrad, self.uses_triton), by_expert.to_choices(scales_grad), operands

    def accumulate_wgrads(self, operands: WgradOperands, main_grads: Mapping[str, MainGrad]) -> None:
        """`main_grads` has the names of this class's weights."""
        by_expert, gate_up_grad, output_grad = operands.by_expert, operands.gate_up_grad, operands.output_grad
        trained = {name: main_grad for name, main_grad in main_grads.items() if not main_grad.is_frozen}
        if "down" in trained:
            trained["down"].accumulate_grouped_wgrad(output_grad, operands.inner, by_expert, self.uses_triton)
        if "gate_up" in trained:
            inputs = by_expert.copy_tokens(operands.tokens)
            trained["gate_up"].accumulate_grouped_wgrad(gate_up_grad, inputs, by_expert, self.uses_triton)
        # A bias is a matrix with one column, whose input is what the bias is multiplied by.
        if "down_bias" in trained:
            scales = operands.scales[:, None].to(output_grad.dtype)
            trained["down_bias"].accumulate_grouped_wgrad(output_grad, scales, by_expert, self.uses_triton)
        if "gate_up_bias" in trained:
            ones = gate_up_grad.new_ones(len(gate_up_grad), 1)
            trained["gate_up_bias"].accumulate_grouped_wgrad(gate_up_grad, ones, by_expert, self.uses_triton)

    def _swiglu_options(self, by_expert: Permutation) -> SwigluOptions:
        experts = None if self.gate_up_bias is None else by_expert.destinations
        return SwigluOptions(self.gate_up_bias, experts, self.swiglu_limit)
