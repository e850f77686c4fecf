"""AdamW's step on one flat fp32 tensor."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from megatron_lite.kernels.operators import define_kernel

_adamw = define_kernel(
    "adamw(Tensor(a!) main, Tensor grad, Tensor(b!) mean, Tensor(c!) variance, Tensor(d!)? weights, float lr, "
    "float beta1, float beta2, float eps, float decay, int number, float grad_scale) -> ()",
    "adamw_triton",
)


@dataclass(frozen=True)
class AdamWStep:
    """One step's settings.

    Both methods also scale the gradient, and copy the new main parameters into `weights` if there are any.
    """

    lr: float
    beta1: float
    beta2: float
    eps: float
    decay: float
    number: int  # from 1
    grad_scale: float

    def in_pytorch(self, main: Tensor, grad: Tensor, mean: Tensor, variance: Tensor, weights: Tensor | None) -> None:
        """Steps with PyTorch's fused kernel, which writes the scaled gradient back and needs another pass to cast."""
        adamw(
            [main],
            [grad],
            exp_avgs=[mean],
            exp_avg_sqs=[variance],
            max_exp_avg_sqs=[],
            state_steps=[torch.full((), self.number - 1.0, device=main.device)],
            fused=True,
            grad_scale=torch.full((), 1 / self.grad_scale, device=main.device),
            amsgrad=False,
            beta1=self.beta1,
            beta2=self.beta2,
            lr=self.lr,
            weight_decay=self.decay,
            eps=self.eps,
            maximize=False,
        )
        if weights is not None:
            weights.copy_(main)

    def in_triton(self, main: Tensor, grad: Tensor, mean: Tensor, variance: Tensor, weights: Tensor | None) -> None:
        """Steps in one pass, which reads 16 bytes for each parameter and writes 14."""
        numbers = (self.lr, self.beta1, self.beta2, self.eps, self.decay, self.number, self.grad_scale)
        _adamw(main, grad, mean, variance, weights, *numbers)
