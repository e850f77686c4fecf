"""The memory of one bucket, and its transfers between data-parallel ranks."""

from functools import partial

import torch
from torch import Tensor, nn

from megatron_lite.distributed.collectives import Pending, all_gather, all_reduce, reduce_scatter
from megatron_lite.distributed.groups import Group
from megatron_lite.tensor_parallel.gradient_sink import Backlog, GradientSink
from megatron_lite.tensor_parallel.splits import even_share
from megatron_lite.zero.grouping import BucketPlan, Weight
from megatron_lite.zero.shard import Shard


class Bucket:
    """Stage 1 shards the masters, 2 also the gradients, 3 also the weights. What is sharded is whole only briefly."""

    def __init__(self, plan: BucketPlan, group: Group, stage: int, like: Tensor, offload: bool) -> None:
        """`like` has the dtype and the device that blocks compute in."""
        self.plan, self.stage, self._group = plan, stage, group
        share = even_share(plan.size, group.size, group.index)
        owned = share if stage else range(plan.size)
        self._owned = slice(owned.start, owned.stop)
        self._weights = like.new_zeros(plan.size)
        self._grads = like.new_zeros(plan.size, dtype=torch.float32) if stage < 2 else None
        self._gathering: Pending | None = None if stage == 3 else Pending()
        home = partial(torch.zeros, len(owned), device="cpu" if offload else like.device)
        home = partial(home, pin_memory=offload and like.is_cuda)
        self._own_weights = home(dtype=like.dtype) if stage == 3 else self._weights[self._owned]
        is_master = like.dtype == torch.float32 and (stage == 3 or not offload)
        self.shard = Shard(
            plan,
            owned,
            unique=share if plan.copies.index == 0 else range(share.start, share.start),
            master=self._own_weights if is_master else home(dtype=torch.float32),
            grad=home(dtype=torch.float32) if self._grads is None or offload else self._grads[self._owned],
        )
        self.has_new_gradients = False

    def bind(self, backlog: Backlog) -> None:
        """Points the modules' parameters and gradient sinks into this bucket."""
        for weight in self.plan.weights:
            parameter = nn.Parameter(self._weights.new_empty(0))
            # Through .data it keeps a version counter of its own, so autograd does not take a gather for a change.
            parameter.data = self._weights[weight.span].view(weight.sharding.shape)
            parameter.register_post_accumulate_grad_hook(partial(self._take_gradient, weight))
            for module, attribute in weight.users:
                module.bind(attribute, parameter, GradientSink(partial(self._gradient, weight), backlog))
        if self.stage == 3:
            self._weights.untyped_storage().resize_(0)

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

    def wait_for_weights(self) -> None:
        if self._gathering is not None:
            self._gathering.wait()

    def release(self) -> None:
        """Freeing the storage also frees it under the views that autograd has saved."""
        if self.stage == 3:
            self.wait_for_weights()
            self._weights.untyped_storage().resize_(0)
            self._gathering = None

    def reduce(self) -> Pending:
        grads, self.has_new_gradients = self._grads, False
        assert grads is not None
        part = grads[self._owned]
        pending = reduce_scatter(part, grads, self._group) if self.stage else all_reduce(grads, self._group)
        if self.stage >= 2:
            self._grads = None
        if part.data_ptr() == self.shard.grad.data_ptr():
            return pending
        return pending.followed_by(lambda: self.shard.grad.add_(part.to(self.shard.grad.device)))

    def clear_gradients(self) -> None:
        if self._grads is not None:
            self._grads.zero_()
        if self._grads is None or self.shard.grad._base is not self._grads:
            self.shard.grad.zero_()

    def _gradient(self, weight: Weight) -> Tensor:
        if self._grads is None:
            self._grads = torch.zeros(self.plan.size, device=self._weights.device)
        self.has_new_gradients = True
        return self._grads[weight.span].view(weight.sharding.shape)

    def _take_gradient(self, weight: Weight, parameter: Tensor) -> None:
        """For parameters that do not use their sink. Autograd alone would accumulate in the weight's own precision."""
        if parameter.grad is not None:
            self._gradient(weight).add_(parameter.grad)
            parameter.grad = None
