"""A bucket that the library itself gathers and reduces. Frozen weights are in these under every engine."""

from functools import partial

import torch
from torch import Tensor

from megatron_lite.distributed.collectives import Pending, all_gather, all_reduce, reduce_scatter
from megatron_lite.distributed.groups import Group
from megatron_lite.tensor_parallel.gradient_sink import Backlog
from megatron_lite.zero.bucket import Bucket
from megatron_lite.zero.grouping import BucketPlan
from megatron_lite.zero.shard import Shard


class NativeBucket(Bucket):
    def __init__(
        self, plan: BucketPlan, group: Group, stage: int, like: Tensor, backlog: Backlog, offload: bool
    ) -> None:
        super().__init__(plan, group, stage, like, backlog)
        self._own = slice(self._owned.start, self._owned.stop)
        self._weights = like.new_zeros(plan.size)
        self._point_parameters_at(self._weights)
        self._gathering = Pending()
        self._grads = like.new_zeros(plan.size, dtype=torch.float32) if self.stage < 2 and not plan.is_frozen else None
        place = "cpu" if offload else like.device
        new_shard = partial(torch.zeros, len(self._owned), device=place)
        # Wherever they can be, the shards are views of the whole buffers.
        is_pinned = offload and like.is_cuda  # as it is sent to the GPU for every pass
        self._own_weights = (
            new_shard(dtype=like.dtype, pin_memory=is_pinned) if self.stage == 3 else self._weights[self._own]
        )
        is_master = like.dtype == torch.float32 and (self.stage == 3 or not offload)
        self._reduces_in_place = self.stage < 2 and not offload
        if plan.is_frozen:
            master, grad = self._own_weights, like.new_empty(0)
        else:
            master = self._own_weights if is_master else new_shard()
            grad = self._grads[self._own] if self._grads is not None and self._reduces_in_place else new_shard()
        self.shard = Shard(plan, self._owned, self._unique, master, grad)
        self.release()

    def publish(self) -> None:
        if self._own_weights is not self.shard.master:
            self._own_weights.copy_(self.shard.master)
        if self.stage in (1, 2):
            self._gathering = all_gather(self._weights, self._own_weights, self._group)

    def prefetch(self) -> None:
        if self._gathering is None:
            self._weights.untyped_storage().resize_(self._weights.nbytes)
            own = self._own_weights.to(self._weights.device, non_blocking=True)
            self._gathering = all_gather(self._weights, own, self._group)

    def release(self) -> None:
        """Freeing the storage also frees it under the views that autograd has saved."""
        if self.stage == 3:
            self.wait_for_weights()
            self._weights.untyped_storage().resize_(0)
            self._gathering = None

    def reduce(self) -> Pending:
        grads = self._grads
        assert grads is not None
        part = grads[self._own]
        pending = reduce_scatter(part, grads, self._group) if self.stage else all_reduce(grads, self._group)
        if self.stage >= 2:
            self._grads = None
        if self._reduces_in_place:
            return pending
        return pending.followed_by(lambda: self.shard.grad.add_(part.to(self.shard.grad.device)))

    def clear_gradients(self) -> None:
        if self._grads is not None:
            self._grads.zero_()
        if not self._reduces_in_place:
            self.shard.grad.zero_()
