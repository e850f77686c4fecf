"""What all data-parallel engines share: when buckets travel, the sums over copies, the norm, and state by slice."""

from abc import ABC, abstractmethod
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Generic, TypeVar

import torch
from torch import Tensor

from megatron_lite.distributed.collectives import all_reduce
from megatron_lite.distributed.device import to_device
from megatron_lite.distributed.pending import Pending
from megatron_lite.optim.optimizer import Master, NewOptimizer
from megatron_lite.tensor_parallel.gradient_sink import Backlog
from megatron_lite.tensor_parallel.sharding import WEIGHT, Slice, TensorSource
from megatron_lite.zero.bucket import Bucket
from megatron_lite.zero.grouping import ALIGNMENT
from megatron_lite.zero.native_bucket import NativeBucket
from megatron_lite.zero.prefetch import Prefetcher

GRADIENT, FROZEN = "gradient", "frozen"

AnyBucket = TypeVar("AnyBucket", bound=Bucket)


class Engine(ABC, Generic[AnyBucket]):
    """Owns a rank's weights, gradients and optimizer state. A pipeline stage calls it through `BlockHooks`."""

    def __init__(
        self,
        buckets: Sequence[AnyBucket],
        frozen: Sequence[NativeBucket],
        device: torch.device,
        backlog: Backlog,
        new_optimizer: NewOptimizer,
    ) -> None:
        self.buckets, self.frozen, self.device, self.backlog = buckets, frozen, device, backlog
        self.shards = [bucket.shard for bucket in buckets]
        self.optimizer = new_optimizer(
            [Master(s.master, s.plan.holds_matrices, s.plan.holds_tables, s.weights) for s in self.shards]
        )
        self._all: list[Bucket] = [*buckets, *frozen]
        self._used_by: dict[int, list[Bucket]] = defaultdict(list)
        for bucket in self._all:
            for block in bucket.plan.blocks:
                self._used_by[block].append(bucket)
        self._prefetcher = Prefetcher(self._used_by)
        self._unfinished: dict[Bucket, set[int]] = {}
        self._reductions: deque[tuple[int, Pending]] = deque()  # each with its size
        # A reduction in flight holds memory, and waiting for the newest would undo the overlap.
        self._most_in_flight = sum(sorted(bucket.plan.size for bucket in buckets)[-2:])

    @abstractmethod
    def update(self, lr: float, grad_scale: float) -> None:
        """One optimizer step on the gradients times `grad_scale`, which also clears them."""

    @abstractmethod
    def clear_gradients(self) -> None: ...

    @abstractmethod
    def publish(self) -> None:
        """Makes the weights that blocks compute with follow the masters."""

    def expect(self, passes: Iterable[tuple[int, bool]]) -> None:
        self._prefetcher.expect(passes)

    def running(self, block: int, backward: bool) -> AbstractContextManager[None]:
        return self._prefetcher.running(block, backward)

    def gradients_ready(self, block: int, is_last: bool) -> None:
        for bucket in self._used_by[block]:
            if is_last or bucket.stage >= 2:
                if bucket not in self._unfinished:
                    self._unfinished[bucket] = bucket.plan.blocks
                self._unfinished[bucket].discard(block)
                if not self._unfinished[bucket]:
                    self._reduce(bucket)

    def reduce_gradients(self) -> None:
        """Afterwards each shard's gradient is the sum over the data-parallel ranks."""
        for bucket in self.buckets:
            self._reduce(bucket)
        self.wait()

    def wait(self) -> None:
        """Ends all transfers in flight."""
        while self._reductions:
            self._reductions.popleft()[1].wait()
        for bucket in self._all:
            bucket.wait_for_weights()

    def finish_gradients(self) -> Tensor:
        """Completes the step's gradients, and returns this rank's term of their squared norm."""
        self.reduce_gradients()
        # Groups overlap, so all ranks go through them in one order.
        for shard in sorted(self.shards, key=lambda shard: (shard.plan.copies.ranks, shard.plan.name)):
            if shard.plan.copies.size > 1:
                total = shard.grad.to(self.device, non_blocking=True)
                all_reduce(total, shard.plan.copies).wait()
                # Copies that should be identical are averaged too, so that no kernel's rounding can part them.
                copies = shard.plan.identical_copies
                shard.grad.copy_(total if copies == 1 else total.div_(copies), non_blocking=True)
        return self._sum_of_squares(GRADIENT)

    def squared_weights(self) -> Tensor:
        """This rank's term of the trained parameters' squared norm."""
        return self._sum_of_squares(WEIGHT)

    def load(self, kind: str, source: TensorSource) -> None:
        """Fills the frozen weights, the others or one of the optimizer's moments. Each rank reads only its shard."""
        self.wait()
        if kind == FROZEN:
            for bucket in self.frozen:
                bucket.shard.fill(bucket.shard.master, source)
                bucket.publish()
            return
        for number, shard in enumerate(self.shards):
            shard.fill(flat := self._flat(kind, number), source)
            if kind != WEIGHT:
                self.optimizer.set_moment(kind, number, flat)
        if kind == WEIGHT:
            self.publish()

    def pieces(self, kind: str) -> Iterator[tuple[Slice, Tensor]]:
        """This rank's share of the weights, gradients or moments. All ranks' shares cover each element once."""
        for number, shard in enumerate(self.shards):
            yield from shard.pieces(self._flat(kind, number), shard.unique)

    def state(self, with_moments: bool = True) -> list[tuple[str, Slice, Tensor]]:
        """This rank's share of a checkpoint."""
        kinds = (WEIGHT, *self.optimizer.moments) if with_moments else (WEIGHT,)
        return [(kind, *piece) for kind in kinds for piece in self.pieces(kind)]

    def _reduce(self, bucket: Bucket) -> None:
        self._unfinished.pop(bucket, None)
        if bucket.has_new_gradients:
            while bucket.plan.size + sum(size for size, _ in self._reductions) > self._most_in_flight:
                self._reductions.popleft()[1].wait()
            self._reductions.append((bucket.plan.size, bucket.reduce()))

    def _flat(self, kind: str, number: int) -> Tensor:
        if kind in (WEIGHT, GRADIENT):
            return self.shards[number].master if kind == WEIGHT else self.shards[number].grad
        return self.optimizer.moment(kind, number)

    def _sum_of_squares(self, kind: str) -> Tensor:
        """Short rows in fp32, then their sum in fp64: the error of one long fp32 sum would follow the layout."""
        flats = (shard.unique_part(self._flat(kind, number)) for number, shard in enumerate(self.shards))
        if kind == GRADIENT:  # an offloaded one may still be on its way to the host, which must not wait for it
            flats = (flat.to(self.device, non_blocking=True) for flat in flats)
        norms = (torch.linalg.vector_norm(flat.view(-1, ALIGNMENT), dim=1) for flat in flats)
        if sums := [rows.square_().sum(dtype=torch.float64) for rows in norms]:
            total = torch.stack(sums).sum()
            return to_device(total.numpy(), self.device) if total.is_cpu else total
        return torch.zeros((), dtype=torch.float64, device=self.device)  # all that this rank holds is frozen
