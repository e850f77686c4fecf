"""SGD with momentum. As in PyTorch and Megatron, its weight decay is added to the gradient."""

from torch import Tensor

from megatron_lite.optim.optimizer import Optimizer


class SGD(Optimizer):
    kinds = ("momentum",)

    def apply(
        self,
        masters: list[Tensor],
        grads: list[Tensor],
        moments: list[list[Tensor]],
        lr: float,
        decay: float,
        scale: float,
    ) -> None:
        for master, grad, momentum in zip(masters, grads, moments[0], strict=True):
            momentum.mul_(self.config.sgd_momentum).add_(grad, alpha=scale).add_(master, alpha=decay)
            master.sub_(momentum, alpha=lr)
