"""The library's own ZeRO, stages 0 to 3. Frozen weights are in its buckets under every engine."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from megatron_lite.distributed.async_work import AsyncWork, on_copy_stream
from megatron_lite.distributed.collectives import all_gather, all_reduce, reduce_scatter
from megatron_lite.distributed.device import host_zeros
from megatron_lite.optim.optimizer import Rates
from megatron_lite.sharding.main_grad import WeightGradStore
from megatron_lite.zero.bucket import Bucket, Shard
from megatron_lite.zero.engine import ZeroEngine
from megatron_lite.zero.grouping import BucketPlan


@dataclass(frozen=True)
class NativeOptions:
    zero_stage: int
    offload: bool = False
    reduce_in_bf16: bool = False


class NativeBucket(Bucket):
    """A bucket that the library itself gathers and reduces.

    With offload, every copy is between pinned memory and the device, so the host never waits for one. The host touches
    those buffers only in the update, which follows the step's one wait for the device.
    """

    def __init__(self, plan: BucketPlan, options: NativeOptions, like: Tensor, wgrad_store: WeightGradStore) -> None:
        super().__init__(plan, options.zero_stage, like, wgrad_store)
        self.has_reduced = False  # whether the shard's gradient is of this step
        self._group = plan.shard_group
        self._local = slice(self._owned.start, self._owned.stop)
        self._weights = like.new_zeros(plan.size)
        self._point_parameters_at(self._weights)
        self._gathering = AsyncWork()
        self._is_offloaded = options.offload and (self.zero_stage == 3 or not plan.is_frozen)
        self._reduces_in_bf16 = options.reduce_in_bf16
        self.has_gradient_on_device = not self._is_offloaded
        # Wherever they can be, the shards are views of the whole buffers.
        is_apart = self.zero_stage == 3 or self._is_offloaded
        self._local_weights = self._new_shard(like.dtype) if is_apart else self._weights[self._local]
        self.shard = Shard(plan, self._owned, self._unique, main=self._local_weights, grad=like.new_empty(0))
        if not plan.is_frozen:
            whole_grads = self._grad_buffer() if self.zero_stage < 2 else None
            is_view = whole_grads is not None and not is_apart
            self.shard.grad = self._grad_buffer()[self._local] if is_view else self._new_shard(torch.float32)
            if like.dtype != torch.float32:
                self.shard.main = torch.zeros(len(self._owned), device=self.shard.grad.device)
                self.shard.weights = self._local_weights
        self.release()

    def sync_params(self) -> None:
        if self.shard.weights is not None:
            self.shard.weights.copy_(self.shard.main)
        self.gather_new_weights()

    def gather_new_weights(self) -> None:
        """Starts the all-gather after an update, unless the weights are whole only while they are used."""
        if self.zero_stage in (1, 2):
            self._gather()

    def prefetch(self) -> None:
        if self._gathering is None:
            self._weights.untyped_storage().resize_(self._weights.nbytes)
            self._gather()

    def release(self) -> None:
        if self.zero_stage == 3:
            self.wait_for_weights()
            # Freeing the storage also frees it under the views that autograd has saved.
            self._weights.untyped_storage().resize_(0)
            self._gathering = None

    def reduce(self) -> AsyncWork:
        grads = self._take_new_gradients()
        if self.zero_stage >= 2:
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
        def upload_and_gather() -> AsyncWork:
            local = self._weights[self._local].copy_(self._local_weights, non_blocking=True)
            return all_gather(self._weights, local, self._group)

        if self._is_offloaded:
            self._gathering = on_copy_stream(self._weights.device, upload_and_gather)
        else:
            self._gathering = all_gather(self._weights, self._local_weights, self._group)

    def _start_reduction(self, grads: Tensor, is_first: bool) -> AsyncWork:
        part = grads[self._local]
        work = reduce_scatter(part, grads, self._group) if self.zero_stage else all_reduce(grads, self._group)
        if grads is self._grads and not self._is_offloaded:  # then `part` is the shard's gradient
            return work
        return work.followed_by(partial(self._add_to_shard, part, is_first))

    def _add_to_shard(self, part: Tensor, is_first: bool) -> None:
        """Adds a reduced gradient to the shard's. An offloaded one is added on the device, so the host never waits."""
        grad = self.shard.grad
        if self._is_offloaded:
            total = part.float() if is_first else grad.to(part.device, non_blocking=True).add_(part)
            grad.copy_(total, non_blocking=True)
        elif is_first:
            grad.copy_(part)
        else:
            grad.add_(part)


class NativeEngine(ZeroEngine[NativeBucket]):
    def update(self, rates: Rates, grad_scale: float) -> None:
        # Each bucket's all-gather starts as soon as it is updated, in the order in which the next forward needs them.
        for number in self._prepare_updates(grad_scale):
            self._update_shard(number, rates, grad_scale)
            self.buckets[number].gather_new_weights()
        self.optimizer.updates += 1
        self.clear_gradients()

    def clear_gradients(self) -> None:
        """Marks the gradients as stale. It touches no memory, as the next ones overwrite them."""
        for bucket in self.buckets:
            bucket.has_reduced = False
