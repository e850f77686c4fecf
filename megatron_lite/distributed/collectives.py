"""Every transfer of tensors between ranks. Each call only starts one; the result is valid after `wait()`."""

from collections.abc import Sequence

import torch
from torch import Tensor

from megatron_lite.distributed.async_work import AsyncWork
from megatron_lite.distributed.mesh import Group


def all_reduce(tensor: Tensor, group: Group) -> AsyncWork:
    """Sums in place. Every member ends up with the same bits."""
    return AsyncWork() if group.size == 1 else group.backend.all_reduce(tensor, group)


def all_gather(whole: Tensor, part: Tensor, group: Group) -> AsyncWork:
    """Joins the members' equal parts along dimension 0. `part` may be this rank's own piece of `whole`."""
    return _copy(whole, part) if group.size == 1 else group.backend.all_gather(whole, part, group)


def reduce_scatter(part: Tensor, whole: Tensor, group: Group) -> AsyncWork:
    """Sums `whole` over the members and gives each its piece of dimension 0. `part` may be that piece of `whole`."""
    return _copy(part, whole) if group.size == 1 else group.backend.reduce_scatter(part, whole, group)


def all_gather_stack(row: Tensor, group: Group) -> Tensor:
    """[...] on each member -> [members, ...] on all, ready to use."""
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
    return received, group.backend.all_to_all(received, sent, received_rows, sent_rows, group)


def send(tensors: Sequence[Tensor], member: int, group: Group) -> AsyncWork:
    """Messages between two ranks match by their order alone, as NCCL has no tags."""
    return AsyncWork([group.backend.send(tensor, member, group) for tensor in tensors])


def receive(tensors: Sequence[Tensor], member: int, group: Group) -> AsyncWork:
    return AsyncWork([group.backend.receive(tensor, member, group) for tensor in tensors])


def shift(received: Tensor, sent: Tensor, distance: int, ring: Group) -> AsyncWork:
    """Every member sends to the one `distance` places ahead, and receives from the one as far behind."""
    return ring.backend.shift(received, sent, distance, ring)


def ring_send_recv(tensor: Tensor, ring: Group) -> tuple[Tensor, AsyncWork]:
    """Sends to the next member, and returns the previous one's."""
    if ring.size == 1:
        return tensor, AsyncWork()
    tensor = tensor.contiguous()
    received = torch.empty_like(tensor)
    return received, shift(received, tensor, 1, ring)


def _copy(target: Tensor, source: Tensor) -> AsyncWork:
    """In a group of one, a piece that shares the whole's storage is the whole."""
    if target.untyped_storage() is not source.untyped_storage():
        target.copy_(source)
    return AsyncWork()
