"""PyTorch's fused AdamW."""

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from megatron_lite.optim.optimizer import Optimizer


class AdamW(Optimizer):
    kinds = ("exp_avg", "exp_avg_sq")

    def apply(
        self,
        masters: list[Tensor],
        grads: list[Tensor],
        moments: list[list[Tensor]],
        lr: float,
        decay: float,
        scale: float,
    ) -> None:
        """The kernel scales the gradients as it reads them, so clipping costs no pass of its own."""
        device = masters[0].device
        adamw(
            masters,
            grads,
            exp_avgs=moments[0],
            exp_avg_sqs=moments[1],
            max_exp_avg_sqs=[],
            state_steps=[torch.full((), float(self.updates), device=device) for _ in masters],
            fused=True,
            grad_scale=torch.full((), 1 / scale, device=device),
            amsgrad=False,
            beta1=self.config.adam_beta1,
            beta2=self.config.adam_beta2,
            lr=lr,
            weight_decay=decay,
            eps=self.config.adam_eps,
            maximize=False,
        )
