"""AdamW's step on one flat fp32 tensor."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from megatron_lite.kernels.operators import define_kernel

_adamw = define_kernel(
    "adamw(Tensor(a!) master, Tensor grad, Tensor(b!) mean, Tensor(c!) variance, Tensor(d!)? weights, float lr, "
    "float beta1, float beta2, float eps, float decay, int number, float grad_scale) -> ()",
    "adamw_triton",
)


@dataclass(frozen=True)
class AdamWStep:
    """Both methods also scale the gradient, and copy the new master into `weights` if there are any."""

    lr: float
    beta1: float
    beta2: float
    eps: float
    decay: float
    number: int  # from 1
    grad_scale: float

    def in_pytorch(self, master: Tensor, grad: Tensor, mean: Tensor, variance: Tensor, weights: Tensor | None) -> None:
        """PyTorch's fused kernel writes the scaled gradient back, and leaves the cast to a pass of its own."""
        adamw(
            [master],
            [grad],
            exp_avgs=[mean],
            exp_avg_sqs=[variance],
            max_exp_avg_sqs=[],
            state_steps=[torch.full((), self.number - 1.0, device=master.device)],
            fused=True,
            grad_scale=torch.full((), 1 / self.grad_scale, device=master.device),
            amsgrad=False,
            beta1=self.beta1,
            beta2=self.beta2,
            lr=self.lr,
            weight_decay=self.decay,
            eps=self.eps,
            maximize=False,
        )
        if weights is not None:
            weights.copy_(master)

    def in_triton(self, master: Tensor, grad: Tensor, mean: Tensor, variance: Tensor, weights: Tensor | None) -> None:
        """One pass, which reads 16 bytes for each parameter and writes 14."""
        numbers = (self.lr, self.beta1, self.beta2, self.eps, self.decay, self.number, self.grad_scale)
        _adamw(master, grad, mean, variance, weights, *numbers)
