"""Fused AdamW over flat fp32 tensors."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from megatron_lite.config.optimizer import OptimizerConfig

MOMENTS = ("exp_avg", "exp_avg_sq")


class AdamW:
    def __init__(self, masters: Sequence[Tensor], decayed: Sequence[bool], config: OptimizerConfig) -> None:
        self._masters, self._decayed, self._config = masters, decayed, config
        self.moments = {kind: [torch.zeros_like(master) for master in masters] for kind in MOMENTS}
        self.updates = 0

    def step(self, grads: Sequence[Tensor], lr: float, grad_scale: float) -> None:
        """The kernel scales the gradients as it reads them, so clipping costs no pass of its own."""
        config, device = self._config, self._masters[0].device
        for decayed in set(self._decayed):
            chosen = [number for number, flag in enumerate(self._decayed) if flag == decayed]
            masters, chosen_grads, means, squares = (
                [tensors[number] for number in chosen] for tensors in (self._masters, grads, *self.moments.values())
            )
            adamw(
                masters,
                chosen_grads,
                means,
                squares,
                max_exp_avg_sqs=[],
                state_steps=list(torch.full((len(chosen),), float(self.updates), device=device).unbind()),
                fused=True,
                grad_scale=torch.full((), 1 / grad_scale, device=device),
                amsgrad=False,
                beta1=config.adam_beta1,
                beta2=config.adam_beta2,
                lr=lr,
                weight_decay=config.weight_decay if decayed else 0.0,
                eps=config.adam_eps,
                maximize=False,
            )
        self.updates += 1
