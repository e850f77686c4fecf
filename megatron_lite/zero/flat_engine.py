"""ZeRO on flat buffers: decides when each bucket is gathered and reduced, so that transfers hide behind compute."""

from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from torch import Tensor

from megatron_lite.distributed.collectives import Pending
from megatron_lite.distributed.groups import Group
from megatron_lite.optim.optimizer import NewOptimizer
from megatron_lite.tensor_parallel.gradient_sink import Backlog
from megatron_lite.zero.bucket import Bucket
from megatron_lite.zero.engine import Engine
from megatron_lite.zero.grouping import BucketPlan

# A reduction in flight holds memory, and waiting for the newest would undo the overlap.
_REDUCTIONS_IN_FLIGHT = 2


class FlatEngine(Engine):
    def __init__(
        self,
        plans: Sequence[BucketPlan],
        group: Group,
        stage: int,
        like: Tensor,
        backlog: Backlog,
        new_optimizer: NewOptimizer,
        offload: bool = False,
    ) -> None:
        self.device, self.backlog = like.device, backlog
        self._buckets: list[Bucket] = []
        self._used_by: dict[int | None, list[Bucket]] = defaultdict(list)
        self._read_in_backward_by: dict[int | None, list[Bucket]] = defaultdict(list)
        for plan in plans:
            # Norms and biases are too small to be worth a transfer for each micro-batch.
            bucket = Bucket(plan, group, stage if plan.holds_matrices else min(stage, 1), like, offload)
            bucket.bind(backlog)
            self._buckets.append(bucket)
            is_read = any(module.backward_reads_weights for weight in plan.weights for module, _ in weight.users)
            for block in plan.blocks:
                self._used_by[block].append(bucket)
                self._read_in_backward_by[block] += [bucket] if is_read else []
        self.shards = [bucket.shard for bucket in self._buckets]
        decayed = [plan.holds_matrices for plan in plans]
        self.optimizer = new_optimizer([shard.master for shard in self.shards], decayed)
        self._unfinished: dict[Bucket, set[int]] = {}
        self._reductions: deque[Pending] = deque()

    @contextmanager
    def running(self, block: int, following: int | None, backward: bool) -> Iterator[None]:
        needs = self._read_in_backward_by if backward else self._used_by
        for bucket in (*needs[block], *needs[following]):
            bucket.prefetch()
        for bucket in needs[block]:
            bucket.wait_for_weights()
        yield
        for bucket in needs[block]:
            if bucket not in needs[following]:
                bucket.release()

    def gradients_ready(self, block: int, is_last: bool) -> None:
        for bucket in self._used_by[block]:
            if is_last or bucket.stage >= 2:
                if bucket not in self._unfinished:
                    self._unfinished[bucket] = bucket.plan.blocks
                self._unfinished[bucket].discard(block)
                if not self._unfinished[bucket]:
                    self._reduce(bucket)

    def reduce_gradients(self) -> None:
        for bucket in self._buckets:
            self._reduce(bucket)
        self.wait()

    def update(self, lr: float, grad_scale: float) -> None:
        self.optimizer.step([shard.grad for shard in self.shards], lr, grad_scale)
        self.publish()
        self.clear_gradients()

    def clear_gradients(self) -> None:
        for bucket in self._buckets:
            bucket.clear_gradients()

    def publish(self) -> None:
        """Only starts the gathers, in the order in which the next forward pass waits for them."""
        for bucket in self._buckets:
            bucket.publish()

    def wait(self) -> None:
        while self._reductions:
            self._reductions.popleft().wait()
        for bucket in self._buckets:
            bucket.wait_for_weights()

    def _reduce(self, bucket: Bucket) -> None:
        self._unfinished.pop(bucket, None)
        if bucket.has_new_gradients:
            while len(self._reductions) >= _REDUCTIONS_IN_FLIGHT:
                self._reductions.popleft().wait()
            self._reductions.append(bucket.reduce())
