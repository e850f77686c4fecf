"""ZeRO by DeepSpeed: it partitions, reduces, gathers and offloads, and our buckets are its parameters.

Each bucket is a parameter group of its own, so DeepSpeed's partitions are the same runs as the native engine's shards.
Its hooks expect one backward pass through a whole model, which a pipeline does not make, so we call it block by block.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from statistics import median_high
from typing import Any

import torch
from torch import Tensor

from megatron_lite.distributed.async_work import AsyncWork
from megatron_lite.distributed.mesh import Group, Mesh
from megatron_lite.optim.group_options import GroupOptions
from megatron_lite.optim.optimizer import OptimizerFactory, Rates
from megatron_lite.sharding.main_grad import WeightGradStore
from megatron_lite.sharding.parameters import WEIGHT
from megatron_lite.zero.bucket import Bucket, Shard
from megatron_lite.zero.buffers import SavedBuffers
from megatron_lite.zero.deepspeed_setup import start_deepspeed
from megatron_lite.zero.engine import ZeroEngine
from megatron_lite.zero.grouping import BucketPlan

_TRANSFER = "a transfer of DeepSpeed's"


def _waiting(group: Group) -> AbstractContextManager[None]:
    """Logs a call in which DeepSpeed may wait for other ranks. All of it counts as waiting."""
    return group.backend.waits.waiting(_TRANSFER, group.ranks)


class DeepSpeedBucket(Bucket):
    def attach(self, parts: Sequence[Any], main: Tensor, before_reducing: Callable[["DeepSpeedBucket"], None]) -> None:
        """`parts` are DeepSpeed's parameters, which lie one after another in its memory."""
        self.parts, self._before_reducing = parts, before_reducing
        self.shard = Shard(self.plan, self._owned, self._unique, main, grad=main.new_empty(0))
        self._is_sharded = hasattr(parts[0], "ds_tensor")

    def prefetch(self) -> None:
        if self._gathering is None:
            works = [self.parts[0].all_gather_coalesced(self.parts)] if self._is_sharded else []
            group = self.plan.shard_group
            gathering = group.backend.waits.watch(AsyncWork(works), _TRANSFER, group.ranks) if works else AsyncWork()
            self._gathering = gathering.followed_by(self._use_weights)

    def release(self) -> None:
        if self.zero_stage == 3:
            self.forget_weights()

    def sync_params(self) -> None:
        self.forget_weights()
        if self._is_sharded:
            self.parts[0].ds_tensor.data.copy_(self.shard.main)

    def forget_weights(self) -> None:
        self.wait_for_weights()
        if self._gathering is not None and self._is_sharded:
            self.parts[0].partition()
        self._gathering = None
        for parameter in self._parameters:
            parameter.data = self._like.new_empty(0)

    def reduce(self) -> AsyncWork:
        self._before_reducing(self)
        # DeepSpeed averages where we sum. Making up for that afterwards would lose fp16's small values.
        grads, self._grads = self._take_new_gradients().mul_(self.plan.shard_group.size).to(self.parts[0].dtype), None
        for part, grad in zip(self.parts, grads.chunk(len(self.parts)), strict=True):
            held = part.data
            part.data = grad  # autograd wants the whole shape, which a sharded parameter does not have
            with _waiting(self.plan.shard_group):
                part.backward(grad)
            part.data = held
        return AsyncWork()

    def _use_weights(self) -> None:
        self._point_parameters_at(self.parts[0].data.as_strided((self.plan.size,), (1,)).to(self._like.dtype))


class DeepSpeedEngine(ZeroEngine[DeepSpeedBucket]):
    def __init__(
        self,
        plans: Sequence[BucketPlan],
        frozen: Sequence[Bucket],
        buffers: SavedBuffers,
        mesh: Mesh,
        like: Tensor,
        wgrad_store: WeightGradStore,
        new_optimizer: OptimizerFactory,
        options: Mapping[str, GroupOptions],
        zero: Mapping[str, Any],
        reduce_in_bf16: bool,
    ) -> None:
        """`zero` is DeepSpeed's zero_optimization section."""
        self._stage = zero["stage"]
        self._group = group = plans[0].shard_group
        # Stage 2 keeps the whole gradient of any parameter that it owns a part of, so each rank's shard is one.
        count = group.size if self._stage == 2 else 1
        zero = {
            "reduce_bucket_size": median_high(plan.size for plan in plans),
            **zero,
            "stage3_param_persistence_threshold": 0,
        }
        self._deepspeed, parameters = start_deepspeed(
            [[plan.size // count] * count for plan in plans],
            group,
            like if self._stage else like.float(),  # without ZeRO, its parameters are the main ones
            zero,
            reduce_in_bf16,
            lambda groups: _Relay(groups, self._step_group),
        )
        self._zero = self._deepspeed.optimizer
        buckets = [DeepSpeedBucket(plan, self._stage, like, wgrad_store) for plan in plans]
        for number, (bucket, parts) in enumerate(zip(buckets, parameters, strict=True)):
            bucket.attach(parts, self._partition(number, parts).data, self._before_reducing)
        super().__init__(buckets, frozen, buffers, mesh, wgrad_store, new_optimizer, options, reduce_in_bf16)
        self._handed_over: set[Bucket] = set()
        self._step: tuple[Rates, float] | None = None
        self._set_boundary(False)

    def reduce_gradients(self) -> None:
        super().reduce_gradients()
        self._set_boundary(True)
        self._end_pass()
        if self.device.type == "cuda":
            with _waiting(self._group):
                torch.cuda.synchronize()  # DeepSpeed reduces and offloads on streams of its own
        for number, shard in enumerate(self.shards):
            shard.grad = self._reduced(number).detach().view(-1).float()

    def update(self, rates: Rates, grad_scale: float) -> None:
        list(self._prepare_updates(grad_scale))  # all at once, as DeepSpeed decides the order of the updates
        self._take_step((rates, grad_scale))
        self.optimizer.updates += 1

    def clear_gradients(self) -> None:
        self._take_step(None)  # the one call that resets all of its buffers

    def _after_loading(self, state_name: str) -> None:
        if state_name == WEIGHT and self._stage in (1, 2):
            self._zero.update_lp_params()

    def _take_step(self, step: tuple[Rates, float] | None) -> None:
        for bucket in self.buckets:
            bucket.forget_weights()
        self._step = step
        with _waiting(self._group):
            self._deepspeed.step()
        for shard in self.shards:
            shard.grad = shard.main.new_empty(0)
        self._set_boundary(False)

    def _step_group(self, number: int) -> None:
        if self._step:
            self._update_shard(number, *self._step)

    def _before_reducing(self, bucket: Bucket) -> None:
        """Ends DeepSpeed's pass if it has had this bucket, as it takes one gradient for each parameter in a pass."""
        if bucket in self._handed_over:
            self._end_pass()
        self._handed_over.add(bucket)

    def _end_pass(self) -> None:
        with _waiting(self._group):
            self._deepspeed.allreduce_gradients()
        self._handed_over.clear()

    def _set_boundary(self, is_boundary: bool) -> None:
        self._deepspeed.set_gradient_accumulation_boundary(is_boundary)

    def _partition(self, number: int, parts: Sequence[Any]) -> Tensor:
        if self._stage == 0:
            return parts[0]
        zero = self._zero
        return (zero.fp32_partitioned_groups_flat if self._stage == 3 else zero.single_partition_of_fp32_groups)[number]

    def _reduced(self, number: int) -> Tensor:
        """Finds a reduced gradient: with its main parameter without ZeRO or on the host, and otherwise in a list."""
        grad = self._partition(number, self.buckets[number].parts).grad
        is_with_main = self._stage == 0 or self._deepspeed.zero_use_cpu_optimizer()
        return grad if is_with_main and grad is not None else self._zero.averaged_gradients[number][0]


class _Relay(torch.optim.Optimizer):
    """The optimizer that DeepSpeed sees. It is stepped one group at a time, and passes each call on to ours."""

    def __init__(self, groups: list[dict[str, Any]], step_group: Callable[[int], None]) -> None:
        super().__init__(groups, {"lr": 0.0})
        self._step_group = step_group

    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            if group["params"]:
                self._step_group(group["number"])
