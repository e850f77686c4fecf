"""SGD with momentum. As in PyTorch and Megatron, its weight decay is added to the gradient."""

from torch import Tensor

from megatron_lite.optim.optimizer import Optimizer


class SGD(Optimizer):
    kinds = ("momentum",)

    def step(self, number: int, grad: Tensor, lr: float, grad_scale: float) -> None:
        master, momentum = self._masters[number], self.moments["momentum"][number]
        momentum.mul_(self.config.sgd_momentum).add_(grad, alpha=grad_scale)
        master.values.sub_(momentum.add_(master.values, alpha=self._decay(number)), alpha=lr)
        master.update_weights()
