"""A bucket that the library itself gathers and reduces. Frozen weights are in these under every engine."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from megatron_lite.distributed.collectives import all_gather, all_reduce, reduce_scatter
from megatron_lite.distributed.device import host_zeros
from megatron_lite.distributed.groups import Group
from megatron_lite.distributed.pending import Pending, on_copy_stream
from megatron_lite.tensor_parallel.gradient_sink import Backlog
from megatron_lite.zero.bucket import Bucket
from megatron_lite.zero.grouping import BucketPlan
from megatron_lite.zero.shard import Shard


@dataclass(frozen=True)
class NativeOptions:
    stage: int
    offload: bool = False
    reduce_in_bf16: bool = False


class NativeBucket(Bucket):
    """With offload, every copy is between pinned memory and the device, so the host never waits for one.

    The host touches those buffers only in the update, which follows the step's one wait for the device.
    """

    def __init__(self, plan: BucketPlan, group: Group, options: NativeOptions, like: Tensor, backlog: Backlog) -> None:
        super().__init__(plan, group, options.stage, like, backlog)
        self.has_reduced = False  # whether the shard's gradient is of this step
        self._own = slice(self._owned.start, self._owned.stop)
        self._weights = like.new_zeros(plan.size)
        self._point_parameters_at(self._weights)
        self._gathering = Pending()
        self._is_offloaded = options.offload and (self.stage == 3 or not plan.is_frozen)
        self._reduces_in_bf16 = options.reduce_in_bf16
        # Wherever they can be, the shards are views of the whole buffers.
        is_apart = self.stage == 3 or self._is_offloaded
        self._own_weights = self._new_shard(like.dtype) if is_apart else self._weights[self._own]
        master, grad, weights = self._own_weights, like.new_empty(0), None
        if not plan.is_frozen:
            if self.stage < 2:
                self._grads = like.new_empty(plan.size, dtype=torch.float32)
            grad = self._new_shard(torch.float32) if self._grads is None or is_apart else self._grads[self._own]
            if like.dtype != torch.float32:
                master, weights = torch.zeros(len(self._owned), device=grad.device), self._own_weights
        self.shard = Shard(plan, self._owned, self._unique, master, grad, weights)
        self.release()

    def publish(self) -> None:
        """Makes the weights follow masters that something other than the optimizer has written."""
        if self.shard.weights is not None:
            self.shard.weights.copy_(self.shard.master)
        self.share_weights()

    def share_weights(self) -> None:
        """Starts gathering the new weights, unless they are whole only while they are used."""
        if self.stage in (1, 2):
            self._gather()

    def prefetch(self) -> None:
        if self._gathering is None:
            self._weights.untyped_storage().resize_(self._weights.nbytes)
            self._gather()

    def release(self) -> None:
        """Freeing the storage also frees it under the views that autograd has saved."""
        if self.stage == 3:
            self.wait_for_weights()
            self._weights.untyped_storage().resize_(0)
            self._gathering = None

    def reduce(self) -> Pending:
        grads = self._take_new_gradients()
        if self.stage >= 2:
            self._grads = None
        sent = grads.bfloat16() if self._reduces_in_bf16 else grads
        start = partial(self._start_reduction, sent, is_first=not self.has_reduced)
        self.has_reduced = True
        return on_copy_stream(grads.device, start) if self._is_offloaded else start()

    def _new_shard(self, dtype: torch.dtype) -> Tensor:
        if self._is_offloaded:
            return host_zeros(len(self._owned), dtype, self._like.device)
        return self._like.new_zeros(len(self._owned), dtype=dtype)

    def _gather(self) -> None:
        def upload_and_gather() -> Pending:
            own = self._weights[self._own].copy_(self._own_weights, non_blocking=True)
            return all_gather(self._weights, own, self._group)

        if self._is_offloaded:
            self._gathering = on_copy_stream(self._weights.device, upload_and_gather)
        else:
            self._gathering = all_gather(self._weights, self._own_weights, self._group)

    def _start_reduction(self, grads: Tensor, is_first: bool) -> Pending:
        part = grads[self._own]
        pending = reduce_scatter(part, grads, self._group) if self.stage else all_reduce(grads, self._group)
        if grads is self._grads and not self._is_offloaded:  # then `part` is the shard's gradient
            return pending
        return pending.followed_by(partial(self._add_to_shard, part, is_first))

    def _add_to_shard(self, part: Tensor, is_first: bool) -> None:
        """An offloaded sum makes a trip to the device, as the host could add only after waiting."""
        grad = self.shard.grad
        if self._is_offloaded:
            total = part.float() if is_first else grad.to(part.device, non_blocking=True).add_(part)
            grad.copy_(total, non_blocking=True)
        elif is_first:
            grad.copy_(part)
        else:
            grad.add_(part)
