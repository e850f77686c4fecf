"""What all ZeRO engines share: when buckets travel, the sums over replicas, the norm, and state by slice."""

from abc import ABC, abstractmethod
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from megatron_lite.distributed.async_work import AsyncWork
from megatron_lite.distributed.collectives import all_reduce
from megatron_lite.distributed.device import to_device
from megatron_lite.distributed.mesh import Mesh
from megatron_lite.optim.group_options import GroupOptions
from megatron_lite.optim.optimizer import MatrixOptimizer, OptimizerFactory, ParamGroup, Rates
from megatron_lite.sharding.main_grad import WeightGradStore
from megatron_lite.sharding.parameters import FROZEN, GRADIENT, STATISTICS, WEIGHT, Slice, TensorSource
from megatron_lite.zero.bucket import Bucket, Shard
from megatron_lite.zero.buffers import SavedBuffers
from megatron_lite.zero.grouping import ALIGNMENT
from megatron_lite.zero.param_groups import param_groups
from megatron_lite.zero.prefetch import Prefetcher
from megatron_lite.zero.whole_matrices import WholeMatrices

AnyBucket = TypeVar("AnyBucket", bound=Bucket)


class _Reduction(NamedTuple):
    bucket: Bucket
    work: AsyncWork
    is_last: bool  # of this bucket in this step


class ZeroEngine(ABC, Generic[AnyBucket]):
    """Owns a rank's weights, gradients and optimizer state. A pipeline stage calls it through `BlockHooks`.

    Which collectives it starts follows from the schedule alone, never from which weights got a gradient.
    """

    def __init__(
        self,
        buckets: Sequence[AnyBucket],
        frozen: Sequence[Bucket],
        buffers: SavedBuffers,
        mesh: Mesh,
        wgrad_store: WeightGradStore,
        new_optimizer: OptimizerFactory,
        options: Mapping[str, GroupOptions],
        reduce_in_bf16: bool,
    ) -> None:
        self.buckets, self.frozen, self.device, self.wgrad_store = buckets, frozen, mesh.device, wgrad_store
        self.shards = [bucket.shard for bucket in buckets]
        # Each shard's parameter groups, with the elements of the bucket that they have.
        self.groups = [list(param_groups(shard, options)) for shard in self.shards]
        self.optimizer = new_optimizer([group for groups in self.groups for _, group in groups])
        if isinstance(self.optimizer, MatrixOptimizer):
            whole = {name for name, each in options.items() if each.is_whole_matrix}
            self._whole_matrices = WholeMatrices(buckets, whole, mesh, self.optimizer)
        self._buffers, self._reduce_in_bf16 = buffers, reduce_in_bf16
        self._all_buckets: list[Bucket] = [*buckets, *frozen]
        self._used_by: dict[int, list[Bucket]] = defaultdict(list)
        for bucket in self._all_buckets:
            for block in bucket.plan.blocks:
                self._used_by[block].append(bucket)
        self._prefetcher = Prefetcher(self._used_by)
        self._awaited_blocks: dict[Bucket, set[int]] = {}  # before a bucket's next reduction
        self._finished_blocks: set[int] = set()  # that have no more gradients in this step
        self._reductions: deque[_Reduction] = deque()
        self._replica_sums: dict[Bucket, AsyncWork] = {}
        # A reduction in flight holds memory, and waiting for the newest would undo the overlap.
        self._most_in_flight = sum(sorted(bucket.plan.nominal_size for bucket in buckets)[-2:])

    @abstractmethod
    def update(self, rates: Rates, grad_scale: float) -> None:
        """Takes one optimizer step on the gradients times `grad_scale`, and clears them."""

    @abstractmethod
    def clear_gradients(self) -> None: ...

    def expect(self, passes: Iterable[tuple[int, bool]]) -> None:
        self._prefetcher.expect(passes)

    def running(self, block: int, backward: bool) -> AbstractContextManager[None]:
        return self._prefetcher.running(block, backward)

    def gradients_ready(self, block: int, is_last: bool) -> None:
        if is_last:
            self._finished_blocks.add(block)
        for bucket in self._used_by[block]:
            if bucket.plan.is_frozen or not (is_last or bucket.zero_stage >= 2):
                continue
            if bucket not in self._awaited_blocks:
                self._awaited_blocks[bucket] = bucket.plan.blocks
            self._awaited_blocks[bucket].discard(block)
            if not self._awaited_blocks[bucket]:
                self._start_reduction(bucket)

    def reduce_gradients(self) -> None:
        """Makes each shard's gradient the sum over its shard group."""
        for bucket in self.buckets:
            if bucket in self._awaited_blocks:
                self._start_reduction(bucket)
        self._finished_blocks.clear()
        self.wait()

    def finish_gradients(self) -> Tensor:
        """Completes the step's gradients, and returns this rank's part of their squared norm."""
        self.reduce_gradients()
        for bucket in self.buckets:
            (self._replica_sums.pop(bucket, None) or self._sum_over_dp_replicas(bucket.shard)).wait()
        # These groups overlap, so all ranks go through them in one order.
        for shard in sorted(self.shards, key=lambda shard: (shard.plan.mp_replica_group.ranks, shard.plan.name)):
            if shard.plan.mp_replica_group.size > 1:
                total = shard.grad.to(self.device, non_blocking=True)
                all_reduce(total, shard.plan.mp_replica_group).wait()
                # Replicas that should be identical are averaged too, so that no kernel's rounding can part them.
                count = shard.plan.identical_replicas
                shard.grad.copy_(total if count == 1 else total.div_(count), non_blocking=True)
        return self._sum_of_squares(GRADIENT)

    def wait(self) -> None:
        """Ends all reductions and all-gathers in flight."""
        while self._reductions:
            self._end_oldest_reduction()
        for bucket in self._all_buckets:
            bucket.wait_for_weights()

    def squared_weights(self) -> Tensor:
        """Returns this rank's part of the trained parameters' squared norm."""
        return self._sum_of_squares(WEIGHT)

    def load(self, state_name: str, source: TensorSource) -> None:
        """Fills one state, such as the trained weights or a moment. Each rank reads only its shard."""
        self.wait()
        self._buffers.load(state_name, source)
        if state_name == STATISTICS:
            return
        if state_name in (FROZEN, WEIGHT):
            buckets = self.frozen if state_name == FROZEN else self.buckets
            for bucket in buckets:
                bucket.shard.fill(bucket.shard.main, source)
                bucket.sync_params()
            self._after_loading(state_name)
            return
        for shard, group in self._groups_with(state_name):
            values = self.optimizer.read_state(group, state_name)
            shard.fill(values, source)
            self.optimizer.write_state(group, state_name, values)

    def pieces(self, state_name: str) -> Iterator[tuple[Slice, Tensor]]:
        """Yields this rank's pieces of one state. All ranks' pieces together cover each element once."""
        yield from self._buffers.pieces(state_name)
        if state_name != STATISTICS:
            for shard, flat in self._flat_tensors(state_name):
                yield from shard.pieces(flat, shard.unique)

    def checkpoint_pieces(self, with_optimizer: bool, with_frozen: bool) -> list[tuple[str, Slice, Tensor]]:
        """Returns what this rank writes to a checkpoint, where frozen weights are weights like the others."""
        names = (WEIGHT, STATISTICS, *self.optimizer.state_names) if with_optimizer else (WEIGHT,)
        pieces = [(name, *piece) for name in names for piece in self.pieces(name)]
        return pieces + [(WEIGHT, *piece) for piece in self.pieces(FROZEN) if with_frozen]

    def _after_loading(self, state_name: str) -> None:
        """Lets an engine refresh what it keeps beside the buckets."""

    def _prepare_updates(self, grad_scale: float) -> Iterator[int]:
        """Yields the number of each bucket as soon as `_update_shard` may take it."""
        if not isinstance(self.optimizer, MatrixOptimizer):
            yield from range(len(self.buckets))
            return
        for shard, groups in zip(self.shards, self.groups, strict=True):
            for span, group in groups:
                if group.is_whole_matrix:
                    self.optimizer.precondition(group, shard.view(shard.grad, span), grad_scale)
        yield from self._whole_matrices.transform()

    def _update_shard(self, number: int, rates: Rates, grad_scale: float) -> None:
        shard = self.shards[number]
        for span, group in self.groups[number]:
            self.optimizer.update(group, shard.view(shard.grad, span), rates[group.role] * group.lr_mult, grad_scale)

    def _groups_with(self, state_name: str) -> Iterator[tuple[Shard, ParamGroup]]:
        """Yields the groups that have one of the optimizer's states, each with its part of a shard."""
        for shard, groups in zip(self.shards, self.groups, strict=True):
            for span, group in groups:
                if state_name in self.optimizer.state_names_of(group.is_whole_matrix):
                    yield shard.narrowed(span), group

    def _start_reduction(self, bucket: Bucket) -> None:
        del self._awaited_blocks[bucket]
        room = self._most_in_flight - bucket.plan.nominal_size
        while sum(each.bucket.plan.nominal_size for each in self._reductions) > room:
            self._end_oldest_reduction()
        self._reductions.append(_Reduction(bucket, bucket.reduce(), bucket.plan.blocks <= self._finished_blocks))

    def _end_oldest_reduction(self) -> None:
        bucket, work, is_last = self._reductions.popleft()
        work.wait()
        if is_last and bucket.has_gradient_on_device:  # its all-reduce can then hide behind the rest of backward
            self._replica_sums[bucket] = self._sum_over_dp_replicas(bucket.shard)

    def _sum_over_dp_replicas(self, shard: Shard) -> AsyncWork:
        if shard.plan.dp_replica_group.size == 1:
            return AsyncWork()
        total = shard.grad.to(self.device, non_blocking=True)
        total = total.bfloat16() if self._reduce_in_bf16 else total
        work = all_reduce(total, shard.plan.dp_replica_group)
        return work if total is shard.grad else work.followed_by(lambda: shard.grad.copy_(total.float(), True))

    def _flat_tensors(self, state_name: str) -> Iterator[tuple[Shard, Tensor]]:
        if state_name == FROZEN:
            yield from ((bucket.shard, bucket.shard.main) for bucket in self.frozen)
        elif state_name in (WEIGHT, GRADIENT):
            yield from ((shard, shard.main if state_name == WEIGHT else shard.grad) for shard in self.shards)
        else:
            for shard, group in self._groups_with(state_name):
                yield shard, self.optimizer.read_state(group, state_name)

    def _sum_of_squares(self, state_name: str) -> Tensor:
        """Sums short rows in fp32 and then their sums in fp64: one long fp32 sum's error would follow the layout."""
        flats = (shard.unique_part(flat) for shard, flat in self._flat_tensors(state_name))
        if state_name == GRADIENT:  # an offloaded one may still be on its way to the host, which must not wait for it
            flats = (flat.to(self.device, non_blocking=True) for flat in flats)
        norms = (torch.linalg.vector_norm(flat.view(-1, ALIGNMENT), dim=1) for flat in flats)
        if sums := [rows.square_().sum(dtype=torch.float64) for rows in norms]:
            total = torch.stack(sums).sum()
            return to_device(total.numpy(), self.device) if total.is_cpu else total
        return torch.zeros((), dtype=torch.float64, device=self.device)  # all that this rank holds is frozen
