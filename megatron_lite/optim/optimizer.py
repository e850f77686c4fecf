"""What an engine needs of an optimizer: it updates flat fp32 tensors, and its state is laid out like them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from megatron_lite.config.optimizer import OptimizerConfig


@dataclass(frozen=True)
class Master:
    values: Tensor
    holds_matrices: bool  # only those decay
    holds_tables: bool  # embeddings, most of whose rows get no gradient in a step
    weights: Tensor | None = None  # a copy in the compute precision, which each step brings up to date

    def update_weights(self) -> None:
        if self.weights is not None:
            self.weights.copy_(self.values)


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

    @abstractmethod
    def step(self, number: int, grad: Tensor, lr: float, grad_scale: float) -> None:
        """Updates one master and its weights, and may overwrite `grad`. The caller then counts `updates`."""

    def _decay(self, number: int) -> float:
        return self.config.weight_decay if self._masters[number].holds_matrices else 0.0


NewOptimizer = Callable[[Sequence[Master]], Optimizer]
