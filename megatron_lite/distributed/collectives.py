"""Every transfer of tensors between ranks. Each call only starts one; the result is valid after `wait()`."""

from collections.abc import Sequence

import torch
from torch import Tensor

from megatron_lite.distributed.async_work import AsyncWork
from megatron_lite.distributed.backends import SUM, ReduceOp
from megatron_lite.distributed.mesh import Group


def all_reduce(tensor: Tensor, group: Group, op: ReduceOp = SUM) -> AsyncWork:
    """Sums in place, or takes the `MAX`. Every member ends up with the same bits."""
    if group.size == 1:
        return AsyncWork()
    return _watched(group.backend.all_reduce(tensor, group, op), "an all-reduce", group)


def broadcast(tensor: Tensor, group: Group) -> AsyncWork:
    """Overwrites every member's tensor with the first member's."""
    if group.size == 1:
        return AsyncWork()
    return _watched(group.backend.broadcast(tensor, group), "a broadcast", group)


def all_gather(whole: Tensor, part: Tensor, group: Group) -> AsyncWork:
    """Joins the members' equal parts along dimension 0. `part` may be this rank's own piece of `whole`."""
    if group.size == 1:
        return _copy(whole, part)
    return _watched(group.backend.all_gather(whole, part, group), "an all-gather", group)


def reduce_scatter(part: Tensor, whole: Tensor, group: Group) -> AsyncWork:
    """Sums `whole` over the members and gives each its piece of dimension 0. `part` may be that piece of `whole`."""
    if group.size == 1:
        return _copy(part, whole)
    return _watched(group.backend.reduce_scatter(part, whole, group), "a reduce-scatter", group)


def all_gather_stack(row: Tensor, group: Group) -> Tensor:
    """Returns the members' tensors, stacked along a new first dimension. It waits for the transfer."""
    if group.size == 1:
        return row[None]
    rows = row.new_empty(group.size, *row.shape)
    all_gather(rows, row[None], group).wait()
    return rows


def all_to_all(
    sent: Tensor, sent_rows: Sequence[int], received_rows: Sequence[int], group: Group
) -> tuple[Tensor, AsyncWork]:
    """Sends each member its run of rows, which may be empty, and returns the runs that the members send."""
    if group.size == 1:
        return sent, AsyncWork()
    received = sent.new_empty(sum(received_rows), *sent.shape[1:])
    work = group.backend.all_to_all(received, sent, received_rows, sent_rows, group)
    return received, _watched(work, "an all-to-all", group)


def send(tensors: Sequence[Tensor], member: int, group: Group) -> AsyncWork:
    """Sends tensors to one member. They match its receives by their order alone, as NCCL has no tags."""
    work = AsyncWork([group.backend.send(tensor, member, group) for tensor in tensors])
    return _watched(work, "a send", group, member)


def receive(tensors: Sequence[Tensor], member: int, group: Group) -> AsyncWork:
    work = AsyncWork([group.backend.receive(tensor, member, group) for tensor in tensors])
    return _watched(work, "a receive", group, member)


def shift(received: Tensor, sent: Tensor, distance: int, ring: Group) -> AsyncWork:
    """Every member sends to the one `distance` places ahead, and receives from the one as far behind."""
    return _watched(ring.backend.shift(received, sent, distance, ring), "a ring's hop", ring)


def ring_send_recv(tensor: Tensor, ring: Group) -> tuple[Tensor, AsyncWork]:
    """Sends to the next member, and returns the previous one's."""
    if ring.size == 1:
        return tensor, AsyncWork()
    tensor = tensor.contiguous()
    received = torch.empty_like(tensor)
    return received, shift(received, tensor, 1, ring)


def _watched(work: AsyncWork, kind: str, group: Group, member: int | None = None) -> AsyncWork:
    ranks = group.ranks if member is None else [group.ranks[member]]
    return group.backend.waits.watch(work, f"{kind} over {group.axis}", ranks)


def _copy(target: Tensor, source: Tensor) -> AsyncWork:
    """Does the transfer of a group of one, in which a piece that shares the whole's storage is the whole."""
    if target.untyped_storage() is not source.untyped_storage():
        target.copy_(source)
    return AsyncWork()
