"""AdamW, by our Triton kernel or by PyTorch's fused one."""

from collections.abc import Sequence
from typing import ClassVar

from torch import Tensor

from megatron_lite.config.optimizer import OptimizerConfig
from megatron_lite.kernels.adamw import AdamWStep
from megatron_lite.optim.optimizer import Optimizer, ParamGroup


class AdamW(Optimizer):
    state_names: ClassVar[tuple[str, ...]] = ("exp_avg", "exp_avg_sq")
    options: ClassVar[tuple[str, ...]] = ("adam_beta1", "adam_beta2", "adam_eps")
    continues: ClassVar[tuple[str, ...]] = ("adam", "adam8bit")

    def __init__(self, groups: Sequence[ParamGroup], config: OptimizerConfig, uses_triton: bool = False) -> None:
        super().__init__(groups, config)
        self._uses_triton = uses_triton

    def update(self, group: ParamGroup, grad: Tensor, lr: float, grad_scale: float) -> None:
        """Steps in one kernel, which scales the gradient as it reads it, so clipping costs no pass of its own."""
        config = self.config
        step = AdamWStep(
            lr, config.adam_beta1, config.adam_beta2, config.adam_eps, group.weight_decay, self.updates + 1, grad_scale
        )
        kernel = step.in_triton if self._uses_triton and not grad.is_cpu else step.in_pytorch
        kernel(group.main, grad, group.state["exp_avg"], group.state["exp_avg_sq"], group.weights)
