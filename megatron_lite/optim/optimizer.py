"""What an engine needs of an optimizer: it updates flat fp32 tensors, and its state is laid out like them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from megatron_lite.config.optimizer import OptimizerConfig


class Optimizer(ABC):
    kinds: tuple[str, ...]  # the names of its moments in a checkpoint

    def __init__(self, masters: Sequence[Tensor], decayed: Sequence[bool], config: OptimizerConfig) -> None:
        self.config, self._masters, self._decayed = config, masters, decayed
        self.moments = {kind: [torch.zeros_like(master) for master in masters] for kind in self.kinds}
        self.updates = 0

    def step(self, grads: Sequence[Tensor], lr: float, grad_scale: float) -> None:
        """May overwrite the gradients."""
        for decayed in set(self._decayed):
            chosen = {number: grads[number] for number, flag in enumerate(self._decayed) if flag == decayed}
            self.step_some(chosen, lr, grad_scale)
        self.updates += 1

    def step_some(self, grads: Mapping[int, Tensor], lr: float, grad_scale: float) -> None:
        """Part of a step, for tensors that decay alike, by their number."""
        masters, *moments = ([each[number] for number in grads] for each in (self._masters, *self.moments.values()))
        decay = self.config.weight_decay * self._decayed[min(grads)]
        self.apply(masters, list(grads.values()), moments, lr, decay, grad_scale)

    @abstractmethod
    def apply(
        self,
        masters: list[Tensor],
        grads: list[Tensor],
        moments: list[list[Tensor]],
        lr: float,
        decay: float,
        scale: float,
    ) -> None: ...


NewOptimizer = Callable[[Sequence[Tensor], Sequence[bool]], Optimizer]
