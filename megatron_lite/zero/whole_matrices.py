"""Sends each logical matrix's gradient to its owner, lets the optimizer transform it there, and sends it back.

Only the first replica of a shard takes part, and it then broadcasts the result to the others.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import chain, pairwise
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from megatron_lite.distributed.async_work import AsyncWork
from megatron_lite.distributed.collectives import all_gather, all_to_all, broadcast
from megatron_lite.distributed.mesh import Group, Mesh
from megatron_lite.optim.optimizer import MatrixOptimizer
from megatron_lite.sharding.boxes import Box
from megatron_lite.zero.bucket import Bucket
from megatron_lite.zero.matrix_owners import Matrix, Run, find_matrices, plan_rounds

Item = TypeVar("Item")


class _OwnedBox(NamedTuple):
    """A box of one of the matrices that this rank owns, which are stacked by shape."""

    shape: tuple[int, ...]
    number: int  # in the stack
    box: Box


class _Round:
    """This rank's part in one pair of all-to-alls. Both sides order a message's runs as the plan has them."""

    def __init__(self, matrices: Sequence[Matrix], stage: Group) -> None:
        self.held: list[Run] = []  # by owner
        self.held_sizes, self.owned_sizes = [0] * stage.size, [0] * stage.size
        self.stack_sizes: Counter[tuple[int, ...]] = Counter()
        owned_by_holder: dict[int, list[_OwnedBox]] = defaultdict(list)
        for matrix in sorted(matrices, key=lambda matrix: matrix.owner):
            shape = matrix.tensor.shape
            for run in matrix.runs:
                if run.holder == stage.rank:
                    self.held.append(run)
                    self.held_sizes[matrix.owner] += len(run.in_box)
                if matrix.owner == stage.rank:
                    boxes = run.box.flat_range(run.in_box.start, run.in_box.stop)
                    owned_by_holder[run.holder] += [_OwnedBox(shape, self.stack_sizes[shape], box) for box in boxes]
                    self.owned_sizes[run.holder] += len(run.in_box)
            if matrix.owner == stage.rank:
                self.stack_sizes[shape] += 1
        self.owned = [box for holder in sorted(owned_by_holder) for box in owned_by_holder[holder]]


class _Transfer(NamedTuple):
    round: _Round
    received: Tensor
    work: AsyncWork


class WholeMatrices:
    """Applies a matrix optimizer's `transform` to the gradient shards, once for each matrix in the whole job."""

    def __init__(
        self, buckets: Sequence[Bucket], names: Collection[str], mesh: Mesh, optimizer: MatrixOptimizer
    ) -> None:
        """Plans for the matrices with those names. All ranks of the stage call this together."""
        self._buckets, self._optimizer, self._device = buckets, optimizer, mesh.device
        self._stage = mesh.world.join_group(mesh.stage.ranks, "dp")
        plans = [bucket.plan for bucket in buckets]
        rounds = plan_rounds(find_matrices(plans, names, mesh), self._stage.size)
        self._rounds = [_Round(matrices, self._stage) for matrices in rounds]
        self._with_matrices = [any(name in names for name in plan.tensor_names) for plan in plans]
        self._ready_after: list[list[int]] = [[] for _ in range(len(rounds) + 1)]  # buckets, by the rounds they need
        self._shared_by_stages = []
        for number, plan in enumerate(plans):
            if self._with_matrices[number] and not set(plan.mp_replica_group.ranks) <= set(self._stage.ranks):
                self._shared_by_stages.append(number)
            else:  # it also waits for earlier blocks, so that weights are gathered in the order of their use
                block = -1 if plan.holds_vectors else min(plan.blocks)
                needed = [count for count, matrices in enumerate(rounds, start=1) if matrices[0].block <= block]
                self._ready_after[max(needed, default=0)].append(number)
        # These groups overlap, so all ranks go through them in one order.
        self._shared_by_stages.sort(key=lambda number: (plans[number].mp_replica_group.ranks, plans[number].name))

    def transform(self) -> Iterator[int]:
        """Yields the number of each bucket as soon as its gradient shard holds the result.

        Each phase runs a round ahead of the next, so that all transfers overlap with some round's arithmetic.
        """
        yield from self._ready_after[0]
        at_owners = _one_ahead(map(self._send_to_owners, self._rounds))
        at_holders = _one_ahead(map(self._transform_and_return, at_owners))
        for broadcasts in _one_ahead(map(self._store_and_broadcast, at_holders, self._ready_after[1:])):
            for number, work in broadcasts:
                work.wait()
                yield number
        for number in self._shared_by_stages:
            self._broadcast(number).wait()
            yield number

    def _send_to_owners(self, round: _Round) -> _Transfer:
        sent = torch.empty(sum(round.held_sizes), dtype=self._optimizer.matrix_dtype, device=self._device)
        _copy_all(*self._held_views(round, sent))
        return _Transfer(round, *all_to_all(sent, round.held_sizes, round.owned_sizes, self._stage))

    def _transform_and_return(self, transfer: _Transfer) -> _Transfer:
        round, received, work = transfer
        work.wait()
        stacks = {shape: received.new_empty(count, *shape) for shape, count in round.stack_sizes.items()}
        in_stacks = [stacks[shape][number][box.within(Box.whole(shape))] for shape, number, box in round.owned]
        flats = received.split([view.numel() for view in in_stacks]) if in_stacks else ()
        in_message = [flat.view_as(view) for flat, view in zip(flats, in_stacks, strict=True)]
        _copy_all(in_stacks, in_message)
        for stack in stacks.values():
            self._optimizer.transform(stack)
        _copy_all(in_message, in_stacks)
        return _Transfer(round, *all_to_all(received, round.owned_sizes, round.held_sizes, self._stage))

    def _store_and_broadcast(self, transfer: _Transfer, ready: Sequence[int]) -> list[tuple[int, AsyncWork]]:
        transfer.work.wait()
        in_message, in_shards = self._held_views(transfer.round, transfer.received)
        _copy_all(in_shards, in_message)
        return [(number, self._broadcast(number)) for number in ready]

    def _held_views(self, round: _Round, message: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        """Returns each run that this rank holds, as a view of the message and as one of its gradient shard."""
        shards = [self._buckets[run.bucket].shard for run in round.held]
        in_shards = [shard.view(shard.grad, run.in_bucket) for shard, run in zip(shards, round.held, strict=True)]
        return list(message.split([len(view) for view in in_shards]) if in_shards else ()), in_shards

    def _broadcast(self, number: int) -> AsyncWork:
        """Starts copying a gradient shard from the ranks that hold the result to all of their replicas."""
        bucket = self._buckets[number]
        shard, plan = bucket.shard, bucket.plan
        is_unsharded = len(shard.owned) > plan.size // plan.shard_group.size  # under ZeRO-0
        has_replicas = is_unsharded or plan.mp_replica_group.size > 1 or plan.dp_replica_group.size > 1
        if not (has_replicas and self._with_matrices[number]):
            return AsyncWork()
        grad = shard.grad.to(self._device)
        broadcast(grad, plan.mp_replica_group).wait()
        if is_unsharded:
            all_gather(grad, grad.chunk(plan.shard_group.size)[plan.shard_group.rank], plan.shard_group).wait()
        work = broadcast(grad, plan.dp_replica_group)
        return work if grad is shard.grad else work.followed_by(lambda: shard.grad.copy_(grad))


def _one_ahead(items: Iterable[Item]) -> Iterator[Item]:
    """Yields each item once the next one has been made."""
    for item, _ in pairwise(chain(items, [None])):
        assert item is not None
        yield item


def _copy_all(targets: list[Tensor], sources: list[Tensor]) -> None:
    """Copies with few launches. A copy to or from an offloaded shard blocks the host, which uses that shard next."""
    if targets and targets[0].device == sources[0].device:
        torch._foreach_copy_(targets, sources)
        return
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source)
