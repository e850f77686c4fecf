"""Muon (Jordan et al., 2024) for the layers' matrices, and AdamW for all other tensors."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from megatron_lite.config.optimizer import OptimizerConfig
from megatron_lite.optim.adamw import AdamW
from megatron_lite.optim.optimizer import MatrixOptimizer, ParamGroup, Role

_COEFFICIENTS = (3.4445, -4.775, 2.0315)  # of the odd polynomial that each iteration applies to the singular values
_SMALLEST_NORM = 1e-7  # so that an expert without tokens gets no update


class Muon(AdamW, MatrixOptimizer):
    """Replaces each matrix's momentum by the nearest orthogonal matrix, approximately, and steps along that."""

    matrix_state_names = ("momentum",)
    state_names = (*AdamW.state_names, *matrix_state_names)
    options = (*AdamW.options, *(name for name in OptimizerConfig.options() if name.startswith("muon_")))
    continues = ()

    def __init__(
        self,
        groups: Sequence[ParamGroup],
        config: OptimizerConfig,
        uses_triton: bool = False,
        matrix_dtype: torch.dtype = torch.float32,
    ) -> None:
        super().__init__(groups, config, uses_triton)
        self.matrix_dtype = matrix_dtype

    @classmethod
    def state_bytes(cls, role: Role) -> float:
        return 4 * len(cls.state_names_of(is_whole_matrix=role == "matrix"))

    def precondition(self, group: ParamGroup, grad: Tensor, grad_scale: float) -> None:
        momentum, decay = group.state["momentum"], self.config.muon_momentum
        momentum.lerp_(grad.mul_(grad_scale), 1 - decay)
        if self.config.muon_use_nesterov:
            grad.lerp_(momentum, decay)
        else:
            grad.copy_(momentum)

    def transform(self, matrices: Tensor) -> None:
        _, rows, columns = matrices.shape
        torch.mul(newton_schulz(matrices, self.config.muon_num_ns_steps), self._scale(rows, columns), out=matrices)

    def update(self, group: ParamGroup, grad: Tensor, lr: float, grad_scale: float) -> None:
        if not group.is_whole_matrix:
            super().update(group, grad, lr, grad_scale)
            return
        group.main.mul_(1 - lr * group.weight_decay).sub_(grad, alpha=lr)
        group.sync_weights()

    def _scale(self, rows: int, columns: int) -> float:
        squares = {
            "spectral": max(rows, columns),
            "unit_rms_norm": rows / columns,
            "shape_scaling": max(1, rows / columns),
        }
        return self.config.muon_extra_scale_factor * math.sqrt(squares[self.config.muon_scale_mode])


def newton_schulz(matrices: Tensor, steps: int) -> Tensor:
    """Moves the singular values of each of [count, rows, columns] towards 1, and keeps its singular vectors."""
    linear, cubic, quintic = _COEFFICIENTS
    is_tall = matrices.shape[1] > matrices.shape[2]  # then the transpose has the smaller Gram matrix
    wide = matrices.mT if is_tall else matrices
    wide = wide / torch.linalg.vector_norm(wide, dim=(1, 2), keepdim=True).clamp_min(_SMALLEST_NORM)
    for _ in range(steps):
        gram = wide @ wide.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic)
        wide = torch.baddbmm(wide, polynomial, wide, beta=linear)
    return wide.mT if is_tall else wide
