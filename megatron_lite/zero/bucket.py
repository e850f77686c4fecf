"""Weights that travel between data-parallel ranks together, as one flat buffer."""

from abc import ABC, abstractmethod
from functools import partial

import torch
from torch import Tensor, nn

from megatron_lite.distributed.groups import Group
from megatron_lite.distributed.pending import Pending
from megatron_lite.tensor_parallel.gradient_sink import Backlog, GradientSink
from megatron_lite.tensor_parallel.splits import even_share
from megatron_lite.zero.grouping import BucketPlan
from megatron_lite.zero.shard import Shard


class Bucket(ABC):
    """Stage 1 shards the masters, 2 also the gradients, 3 also the weights. What is sharded is whole only briefly."""

    shard: Shard

    def __init__(self, plan: BucketPlan, group: Group, stage: int, like: Tensor, backlog: Backlog) -> None:
        """`like` has the dtype and the device that blocks compute in."""
        self.plan = plan
        # Norms and biases are too small to be worth a transfer for each micro-batch.
        self.stage = stage if plan.holds_matrices else min(stage, 1)
        share = even_share(plan.size, group.size, group.index)
        self._owned = share if stage else range(plan.size)
        self._unique = share if plan.copies.index == 0 else range(share.start, share.start)
        self._group, self._like = group, like
        self._grads: Tensor | None = None
        self._written: set[int] = set()  # the weights whose part of `_grads` holds gradients, and not leftovers
        self._gathering: Pending | None = None
        self._parameters = [nn.Parameter(like.new_empty(0), requires_grad=not plan.is_frozen) for _ in plan.weights]
        for number, (weight, parameter) in enumerate(zip(plan.weights, self._parameters, strict=True)):
            if not plan.is_frozen:
                parameter.register_post_accumulate_grad_hook(partial(self._take_gradient, number))
            for module, attribute in weight.users:
                module.bind(
                    attribute, parameter, GradientSink(partial(self._main_grad, number), backlog, plan.is_frozen)
                )

    @property
    def has_new_gradients(self) -> bool:
        return bool(self._written)

    @abstractmethod
    def prefetch(self) -> None:
        """Starts gathering the weights, unless they are whole or on their way."""

    def wait_for_weights(self) -> None:
        if self._gathering is not None:
            self._gathering.wait()

    @abstractmethod
    def release(self) -> None:
        """The weights are not needed for now."""

    @abstractmethod
    def reduce(self) -> Pending:
        """Starts adding the new gradients of all data-parallel ranks to their owners' shards."""

    def _point_parameters_at(self, flat: Tensor) -> None:
        for weight, parameter in zip(self.plan.weights, self._parameters, strict=True):
            # Through .data it keeps a version counter of its own, so autograd does not take a gather for a change.
            parameter.data = flat[weight.span].view(weight.sharding.shape)

    def _main_grad(self, number: int) -> tuple[Tensor, bool]:
        """Returns that weight's fp32 gradient, and whether the caller must overwrite it instead of adding to it."""
        if self._grads is None:
            self._grads = self._like.new_empty(self.plan.size, dtype=torch.float32)
        weight, is_unwritten = self.plan.weights[number], number not in self._written
        self._written.add(number)
        return self._grads[weight.span].view(weight.sharding.shape), is_unwritten

    def _take_gradient(self, number: int, parameter: Tensor) -> None:
        """For parameters that do not use their sink. Autograd alone would accumulate in the weight's own precision."""
        if parameter.grad is not None:
            main_grad, is_unwritten = self._main_grad(number)
            if is_unwritten:
                main_grad.copy_(parameter.grad)
            else:
                main_grad.add_(parameter.grad)
            parameter.grad = None

    def _take_new_gradients(self) -> Tensor:
        """Returns the whole buffer, with zeros in the padding and for weights that got no gradient."""
        grads, end = self._grads, 0
        assert grads is not None
        written = [self.plan.weights[number].span for number in sorted(self._written)]
        for span in (*written, slice(self.plan.size, self.plan.size)):
            if span.start > end:
                grads[end : span.start].zero_()
            end = span.stop
        self._written.clear()
        return grads
