"""One rank of a job of any size, with no GPU and no other ranks."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import FakeProcessGroup

from megatron_lite.distributed.async_work import AsyncWork
from megatron_lite.distributed.backends import SUM, Backend, ReduceOp
from megatron_lite.distributed.mesh import Group, World
from megatron_lite.rehearsal.device import META, RehearsalError, RehearsedDevice
from megatron_lite.rehearsal.fused_kernels import fused_kernels_on_meta
from megatron_lite.rehearsal.inductor import counting_inductor

# PyTorch's own "fake" back end, registered for the meta device.
_FAKE_BACKEND = "rehearsal"
dist.Backend.register_backend(
    _FAKE_BACKEND,
    lambda group, options: FakeProcessGroup._create_internal(group.group_rank, group.group_size),
    extended_api=True,
    devices=["meta", "cpu"],
)


@contextmanager
def rehearsed_rank(rank: int, world_size: int) -> Iterator[tuple[World, RehearsedDevice]]:
    """Yields one rank's world and its device. The process must have no process group of its own meanwhile."""
    dist.init_process_group(_FAKE_BACKEND, store=dist.HashStore(), rank=rank, world_size=world_size)
    try:
        with counting_inductor(), fused_kernels_on_meta(), RehearsedDevice() as device:
            group = Group(tuple(range(world_size)), rank, dist.group.WORLD, backend=_CountingBackend(device))
            yield World(META, group), device
    finally:
        dist.destroy_process_group()


class _CountingBackend(Backend):
    """Makes NCCL's calls on PyTorch's fake process group, and counts the bytes that a ring algorithm would send."""

    def __init__(self, device: RehearsedDevice) -> None:
        super().__init__(META)
        self._device = device

    def all_reduce(self, tensor: Tensor, group: Group, op: ReduceOp = SUM) -> AsyncWork:
        self._count(2 * tensor.nbytes * (group.size - 1) // group.size, group, tensor)
        return super().all_reduce(tensor, group, op)

    def broadcast(self, tensor: Tensor, group: Group) -> AsyncWork:
        self._count(tensor.nbytes, group, tensor)
        return super().broadcast(tensor, group)

    def all_gather(self, whole: Tensor, part: Tensor, group: Group) -> AsyncWork:
        self._count(whole.nbytes - part.nbytes, group, whole, part)
        return super().all_gather(whole, part, group)

    def reduce_scatter(self, part: Tensor, whole: Tensor, group: Group) -> AsyncWork:
        self._count(whole.nbytes - part.nbytes, group, whole, part)
        return super().reduce_scatter(part, whole, group)

    def all_to_all(
        self, received: Tensor, sent: Tensor, received_rows: Sequence[int], sent_rows: Sequence[int], group: Group
    ) -> AsyncWork:
        self._count(sent[sent_rows[group.rank] :].nbytes, group, received, sent)
        return super().all_to_all(received, sent, received_rows, sent_rows, group)

    def send(self, tensor: Tensor, member: int, group: Group) -> AsyncWork:
        self._count(tensor.nbytes, group, tensor)
        return super().send(tensor, member, group)

    def receive(self, tensor: Tensor, member: int, group: Group) -> AsyncWork:
        self._count(0, group, tensor)
        return super().receive(tensor, member, group)

    def shift(self, received: Tensor, sent: Tensor, distance: int, group: Group) -> AsyncWork:
        self._count(sent.nbytes, group, received, sent)
        return super().shift(received, sent, distance, group)

    def gather_objects(self, value: Any, group: Group) -> list[Any]:
        """Takes all members to have this value, and counts a wait, as NCCL carries objects through the GPU."""
        self._device.counts.waits["gathering objects"] += 1
        return [value] * group.size

    def first_value(self, value: Any, group: Group) -> Any:
        return self.gather_objects(value, group)[0]

    def _count(self, sent: int, group: Group, *tensors: Tensor) -> None:
        if not all(
            tensor.is_meta and tensor.is_contiguous() and tensor.dtype == tensors[0].dtype for tensor in tensors
        ):
            found = ", ".join(f"{each.dtype} with strides {each.stride()} on {each.device}" for each in tensors)
            raise RehearsalError(
                f"NCCL takes contiguous GPU tensors of one dtype, but a {group.axis} transfer has {found}."
            )
        self._device.counts.sent[group.axis] += sent
