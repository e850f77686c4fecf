"""SGD with momentum. As in PyTorch and Megatron, its weight decay is added to the gradient."""

from torch import Tensor

from megatron_lite.optim.optimizer import Optimizer, ParamGroup


class SGD(Optimizer):
    state_names = ("momentum",)
    options = ("sgd_momentum",)

    def update(self, group: ParamGroup, grad: Tensor, lr: float, grad_scale: float) -> None:
        momentum = group.state["momentum"]
        momentum.mul_(self.config.sgd_momentum).add_(grad, alpha=grad_scale)
        momentum.add_(group.main, alpha=group.weight_decay)
        group.main.sub_(momentum, alpha=lr)
        group.sync_weights()
