"""Weights that travel between data-parallel ranks together, as one flat buffer."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from megatron_lite.distributed.async_work import AsyncWork
from megatron_lite.sharding.main_grad import MainGrad, WeightGradStore
from megatron_lite.sharding.parameters import Slice, TensorSource
from megatron_lite.utils.ranges import split_range
from megatron_lite.zero.grouping import BucketPlan


@dataclass
class Shard:
    """The run of a bucket that one rank updates. Every engine describes its fp32 state in these."""

    plan: BucketPlan
    owned: range  # the elements of the bucket that `main` and `grad` hold
    unique: range  # those that this rank alone counts in the gradient norm and writes to checkpoints
    main: Tensor  # the fp32 main parameters; of frozen weights, the weights themselves
    grad: Tensor
    weights: Tensor | None = None  # `main` in the compute precision, where the optimizer is to write it

    def view(self, flat: Tensor, span: range) -> Tensor:
        """Takes those elements of the bucket from a tensor that is laid out like `main`."""
        return flat[span.start - self.owned.start : span.stop - self.owned.start]

    def unique_part(self, flat: Tensor) -> Tensor:
        return self.view(flat, self.unique)

    def narrowed(self, span: range) -> "Shard":
        """Returns the description of some of the owned elements, for tensors that hold only those."""
        unique = range(max(span.start, self.unique.start), min(span.stop, self.unique.stop))
        return Shard(self.plan, span, unique, self.view(self.main, span), self.view(self.grad, span))

    def fill(self, flat: Tensor, source: TensorSource) -> None:
        for part, view in self.pieces(flat, self.owned):
            source.read_into(view, part)

    def pieces(self, flat: Tensor, span: range) -> Iterator[tuple[Slice, Tensor]]:
        """Yields views of `flat`, each with the slice of a logical tensor that it holds."""
        for part, position in self.plan.slices(span):
            start = position - self.owned.start
            yield part, flat[start : start + part.box.numel].view(part.box.shape)


class Bucket(ABC):
    """One block's parameters in a flat buffer: the unit of all-gather and reduce-scatter.

    ZeRO-1 shards the fp32 main parameters, ZeRO-2 also the gradients, and ZeRO-3 also the compute weights.
    """

    shard: Shard
    has_gradient_on_device = False  # whether the shard's is complete, and on the device, once a reduction has ended

    def __init__(self, plan: BucketPlan, zero_stage: int, like: Tensor, wgrad_store: WeightGradStore) -> None:
        """`like` has the dtype and the device that blocks compute in."""
        self.plan = plan
        # Norms and biases are too small to be worth a transfer for each micro-batch.
        self.zero_stage = min(zero_stage, 1) if plan.holds_vectors else zero_stage
        local = split_range(plan.size, plan.shard_group.size, plan.shard_group.rank)
        self._owned = local if zero_stage else range(plan.size)
        self._unique = local if plan.is_first_replica else range(local.start, local.start)
        self._like = like
        self._grads: Tensor | None = None
        self._written: set[int] = set()  # the weights whose part of `_grads` holds gradients, and not leftovers
        self._gathering: AsyncWork | None = None
        self._parameters = [nn.Parameter(like.new_empty(0), requires_grad=not plan.is_frozen) for _ in plan.weights]
        for number, (weight, parameter) in enumerate(zip(plan.weights, self._parameters, strict=True)):
            if not plan.is_frozen:
                parameter.register_post_accumulate_grad_hook(partial(self._take_autograd_gradient, number))
            main_grad = MainGrad(partial(self._main_grad, number), wgrad_store, plan.is_frozen)
            for module, attribute in weight.users:
                module.bind(attribute, parameter, main_grad)

    @abstractmethod
    def prefetch(self) -> None:
        """Starts the all-gather of the weights, unless they are whole or on their way."""

    def whole_weights(self) -> Tensor:
        """Returns the flat buffer of compute weights. Under ZeRO-3 it is whole only while a block runs."""
        return self._parameters[0].data.as_strided((self.plan.size,), (1,))

    def wait_for_weights(self) -> None:
        if self._gathering is not None:
            self._gathering.wait()

    @abstractmethod
    def sync_params(self) -> None:
        """Makes the compute weights follow main parameters that something other than the optimizer has written."""

    @abstractmethod
    def release(self) -> None:
        """Frees the gathered weights under ZeRO-3."""

    @abstractmethod
    def reduce(self) -> AsyncWork:
        """Starts adding the shard group's new gradients to their owners' shards."""

    def _point_parameters_at(self, flat: Tensor) -> None:
        for weight, parameter in zip(self.plan.weights, self._parameters, strict=True):
            # Through .data it keeps a version counter of its own, so autograd does not take a gather for a change.
            parameter.data = flat[weight.span].view(weight.sharding.shape)

    def _grad_buffer(self) -> Tensor:
        if self._grads is None:
            self._grads = self._like.new_empty(self.plan.size, dtype=torch.float32)
        return self._grads

    def _main_grad(self, number: int) -> tuple[Tensor, bool]:
        """Returns that weight's fp32 gradient, and whether the caller must overwrite it instead of adding to it."""
        weight = self.plan.weights[number]
        is_unwritten = number not in self._written
        self._written.add(number)
        return self._grad_buffer()[weight.span].view(weight.sharding.shape), is_unwritten

    def _take_autograd_gradient(self, number: int, parameter: Tensor) -> None:
        """Moves a `.grad` into the main gradient. Autograd alone would accumulate in the weight's own precision."""
        if parameter.grad is not None:
            main_grad, is_unwritten = self._main_grad(number)
            if is_unwritten:
                main_grad.copy_(parameter.grad)
            else:
                main_grad.add_(parameter.grad)
            parameter.grad = None

    def _take_new_gradients(self) -> Tensor:
        """Returns the whole gradient buffer, with zeros in the padding and for weights that got no gradient."""
        grads, end = self._grad_buffer(), 0
        written = [self.plan.weights[number].span for number in sorted(self._written)]
        for span in (*written, slice(self.plan.size, self.plan.size)):
            if span.start > end:
                grads[end : span.start].zero_()
            end = span.stop
        self._written.clear()
        return grads
