"""What an engine needs of an optimizer: it updates flat fp32 tensors, and its state is laid out like them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from megatron_lite.config.optimizer import OptimizerConfig


@dataclass(frozen=True)
class Master:
    values: Tensor
    holds_matrices: bool  # only those decay
    holds_tables: bool  # embeddings, most of whose rows get no gradient in a step


class Optimizer(ABC):
    kinds: tuple[str, ...]  # the names of its moments in a checkpoint

    def __init__(self, masters: Sequence[Master], config: OptimizerConfig) -> None:
        self.config, self._masters = config, masters
        self.moments = {kind: [self.new_moment(master) for master in masters] for kind in self.kinds}
        self.updates = 0

    def new_moment(self, master: Master) -> Tensor:
        return torch.zeros_like(master.values)

    def moment(self, kind: str, number: int) -> Tensor:
        """In fp32. It may be a copy, so a change to it counts only after `set_moment`."""
        return self.moments[kind][number]

    def set_moment(self, kind: str, number: int, values: Tensor) -> None:
        self.moments[kind][number] = values

    def step(self, grads: Sequence[Tensor], lr: float, grad_scale: float) -> None:
        """May overwrite the gradients."""
        for decays in (True, False):
            if chosen := {n: grad for n, grad in enumerate(grads) if self._masters[n].holds_matrices == decays}:
                self.step_some(chosen, lr, grad_scale)
        self.updates += 1

    def step_some(self, grads: Mapping[int, Tensor], lr: float, grad_scale: float) -> None:
        """Part of a step, for tensors that decay alike, by their number."""
        masters = [self._masters[number].values for number in grads]
        moments = [[each[number] for number in grads] for each in self.moments.values()]
        decay = self.config.weight_decay * self._masters[min(grads)].holds_matrices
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


NewOptimizer = Callable[[Sequence[Master]], Optimizer]
