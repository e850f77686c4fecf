"""What all data-parallel engines share: the sums over copies, the gradient norm, and state by logical slice."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager

import torch
from torch import Tensor

from megatron_lite.distributed.collectives import all_reduce
from megatron_lite.optim.optimizer import Optimizer
from megatron_lite.tensor_parallel.gradient_sink import Backlog
from megatron_lite.tensor_parallel.sharding import WEIGHT, Slice, TensorSource
from megatron_lite.zero.grouping import ALIGNMENT
from megatron_lite.zero.shard import Shard

GRADIENT = "gradient"


class Engine(ABC):
    """Owns a rank's weights, gradients and optimizer state. A pipeline stage calls it through `BlockHooks`."""

    device: torch.device
    backlog: Backlog
    shards: list[Shard]
    optimizer: Optimizer

    @abstractmethod
    def running(self, block: int, following: int | None, backward: bool) -> AbstractContextManager[None]: ...

    @abstractmethod
    def gradients_ready(self, block: int, is_last: bool) -> None: ...

    @abstractmethod
    def reduce_gradients(self) -> None:
        """Afterwards each shard's gradient is the sum over the data-parallel ranks."""

    @abstractmethod
    def update(self, lr: float, grad_scale: float) -> None:
        """One optimizer step on the gradients times `grad_scale`, which also clears them."""

    @abstractmethod
    def clear_gradients(self) -> None: ...

    @abstractmethod
    def publish(self) -> None:
        """Makes the weights that blocks compute with follow the masters."""

    @abstractmethod
    def wait(self) -> None:
        """Ends all transfers in flight."""

    def finish_gradients(self) -> Tensor:
        """Completes the step's gradients, and returns this rank's term of their squared norm."""
        self.reduce_gradients()
        # Groups overlap, so all ranks go through them in one order.
        for shard in sorted(self.shards, key=lambda shard: (shard.plan.copies.ranks, shard.plan.name)):
            if shard.plan.copies.size > 1:
                total = shard.grad.to(self.device)
                all_reduce(total, shard.plan.copies).wait()
                # Copies that should be identical are averaged too, so that no kernel's rounding can part them.
                shard.grad.copy_(total.div_(shard.plan.identical_copies))
        return sum_of_squares([shard.unique_part(shard.grad) for shard in self.shards]).to(self.device)

    def load(self, kind: str, source: TensorSource) -> None:
        """Fills the weights or one of the optimizer's moments. Each rank reads only what it updates."""
        self.wait()
        for number, shard in enumerate(self.shards):
            for part, view in shard.pieces(self._flat(kind, number), shard.owned):
                source.read_into(view, part)
        if kind == WEIGHT:
            self.publish()

    def pieces(self, kind: str) -> Iterator[tuple[Slice, Tensor]]:
        """This rank's share of the weights, gradients or moments. All ranks' shares cover each element once."""
        for number, shard in enumerate(self.shards):
            yield from shard.pieces(self._flat(kind, number), shard.unique)

    def state(self) -> list[tuple[str, Slice, Tensor]]:
        """This rank's share of a checkpoint."""
        return [(kind, *piece) for kind in (WEIGHT, *self.optimizer.moments) for piece in self.pieces(kind)]

    def _flat(self, kind: str, number: int) -> Tensor:
        if kind in (WEIGHT, GRADIENT):
            return self.shards[number].master if kind == WEIGHT else self.shards[number].grad
        return self.optimizer.moments[kind][number]


def sum_of_squares(tensors: list[Tensor]) -> Tensor:
    """Short rows in fp32, then their sum in fp64: the error of one long fp32 sum would follow the layout."""
    rows = (flat.view(-1, ALIGNMENT) for flat in tensors)
    return torch.stack([torch.linalg.vector_norm(row, dim=1).square_().sum(dtype=torch.float64) for row in rows]).sum()
