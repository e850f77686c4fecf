"""The forward and backward passes of one rank's experts, on the tokens that have reached it."""

from dataclasses import dataclass

from torch import Tensor

from megatron_lite.kernels.grouped_gemm import grouped_matmul
from megatron_lite.kernels.permutation import Permutation
from megatron_lite.kernels.swiglu import weighted_swiglu, weighted_swiglu_backward
from megatron_lite.sharding.main_grad import MainGrad


@dataclass(frozen=True)
class ExpertActivations:
    """What backward needs beside the tokens, whose copies for each expert are made again."""

    by_expert: Permutation
    scales: Tensor  # [rows]: the routing weights
    gate_up: Tensor  # [rows, 2 x width]


@dataclass(frozen=True)
class WgradOperands:
    by_expert: Permutation
    tokens: Tensor
    gate_up_grad: Tensor
    inner: Tensor
    output_grad: Tensor


@dataclass(frozen=True)
class LocalExperts:
    gate_up: Tensor  # [experts, 2 x width, hidden]
    down: Tensor  # [experts, hidden, width]
    uses_triton: bool

    def forward(self, tokens: Tensor, weights: Tensor, by_expert: Permutation) -> tuple[Tensor, ExpertActivations]:
        """Returns the weighted sum of these experts' outputs for each token. `weights` is [tokens, top k]."""
        scales = weights.flatten().index_select(0, by_expert.choices)
        gate_up = grouped_matmul(by_expert.copy_tokens(tokens), self.gate_up.mT, by_expert, self.uses_triton)
        inner = weighted_swiglu(gate_up, scales, self.uses_triton)
        outputs = grouped_matmul(inner, self.down.mT, by_expert, self.uses_triton)
        return by_expert.sum_rows(outputs, self.uses_triton), ExpertActivations(by_expert, scales, gate_up)

    def backward(self, grad: Tensor, tokens: Tensor, kept: ExpertActivations) -> tuple[Tensor, Tensor, WgradOperands]:
        """Returns the gradients of the tokens and of the routing weights. The wgrads are left to the caller."""
        by_expert = kept.by_expert
        output_grad = by_expert.copy_tokens(grad)
        inner_grad = grouped_matmul(output_grad, self.down, by_expert, self.uses_triton)
        gate_up_grad, scales_grad, inner = weighted_swiglu_backward(
            kept.gate_up, kept.scales, inner_grad, self.uses_triton
        )
        dgrad = grouped_matmul(gate_up_grad, self.gate_up, by_expert, self.uses_triton)
        operands = WgradOperands(by_expert, tokens, gate_up_grad, inner, output_grad)
        return by_expert.sum_rows(dgrad, self.uses_triton), by_expert.to_choices(scales_grad), operands

    def accumulate_wgrads(self, operands: WgradOperands, gate_up: MainGrad, down: MainGrad) -> None:
        by_expert = operands.by_expert
        if not down.is_frozen:
            down.accumulate_grouped_wgrad(operands.output_grad, operands.inner, by_expert, self.uses_triton)
        if not gate_up.is_frozen:
            inputs = by_expert.copy_tokens(operands.tokens)
            gate_up.accumulate_grouped_wgrad(operands.gate_up_grad, inputs, by_expert, self.uses_triton)
