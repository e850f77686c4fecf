"""AdamW, by our Triton kernel or by PyTorch's fused one."""

from collections.abc import Sequence

from torch import Tensor

from megatron_lite.config.optimizer import OptimizerConfig
from megatron_lite.kernels.adamw import AdamWStep
from megatron_lite.optim.optimizer import Master, Optimizer


class AdamW(Optimizer):
    kinds = ("exp_avg", "exp_avg_sq")

    def __init__(self, masters: Sequence[Master], config: OptimizerConfig, uses_triton: bool = False) -> None:
        super().__init__(masters, config)
        self._uses_triton = uses_triton

    def step(self, number: int, grad: Tensor, lr: float, grad_scale: float) -> None:
        """The kernel scales the gradient as it reads it, so clipping costs no pass of its own."""
        config, master = self.config, self._masters[number]
        step = AdamWStep(
            lr, config.adam_beta1, config.adam_beta2, config.adam_eps, self._decay(number), self.updates + 1, grad_scale
        )
        kernel = step.in_triton if self._uses_triton and not grad.is_cpu else step.in_pytorch
        mean, variance = (self.moments[kind][number] for kind in self.kinds)
        kernel(master.values, grad, mean, variance, master.weights)
