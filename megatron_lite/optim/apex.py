"""NVIDIA Apex's FusedAdam, for users who have built Apex."""

from torch import Tensor

from megatron_lite.optim.adamw import AdamW
from megatron_lite.optim.optimizer import ParamGroup


class ApexAdamW(AdamW):
    def update(self, group: ParamGroup, grad: Tensor, lr: float, grad_scale: float) -> None:
        from apex.optimizers import FusedAdam

        # The state is ours, so this object is only a way to call the kernel.
        betas = (self.config.adam_beta1, self.config.adam_beta2)
        optimizer = FusedAdam([group.main], lr, betas=betas, eps=self.config.adam_eps, weight_decay=group.weight_decay)
        optimizer.param_groups[0]["step"] = self.updates
        optimizer.state[group.main] = dict(group.state)
        group.main.grad = grad.mul_(grad_scale)
        optimizer.step()
        group.sync_weights()
