"""Holds real gloo ranks to NCCL's rules, which gloo itself lets a program break."""

from collections import deque
from dataclasses import replace
from typing import NamedTuple

import torch

from megatron_lite.distributed.async_work import AsyncWork
from megatron_lite.distributed.backends import Backend
from megatron_lite.tensor_parallel import group as tp_group
from tests.ranks import joined, on_ranks, read_flags, train_on_this_rank


class Call(NamedTuple):
    """The same in the logs of all ranks that take part."""

    ranks: tuple[int, ...]
    communicator: str
    kind: str
    elements: int
    dtype: torch.dtype


class StrictBackend(Backend):
    """Makes NCCL's calls on copies of the tensors.

    Until the wait, whatever a transfer writes holds NaN, and none of its tensors may change.
    """

    def __init__(self):
        super().__init__()
        self.log, self.in_flight = [], 0

    def all_reduce(self, tensor, group, op):
        start = super().all_reduce
        return self._transfer("all-reduce", group.ranks, group, tensor, tensor, lambda out, _: start(out, group, op))

    def broadcast(self, tensor, group):
        start = super().broadcast
        return self._transfer("broadcast", group.ranks, group, tensor, tensor, lambda out, _: start(out, group))

    def all_gather(self, whole, part, group):
        start = super().all_gather
        return self._transfer("all-gather", group.ranks, group, whole, part, lambda *own: start(*own, group))

    def reduce_scatter(self, part, whole, group):
        start = super().reduce_scatter
        return self._transfer("reduce-scatter", group.ranks, group, part, whole, lambda *own: start(*own, group))

    def all_to_all(self, received, sent, received_rows, sent_rows, group):
        def start(*own):
            return Backend.all_to_all(self, *own, received_rows, sent_rows, group)

        return self._transfer("all-to-all", group.ranks, group, received, sent, start)

    def shift(self, received, sent, distance, group):
        start, kind = super().shift, f"shift by {distance}"
        return self._transfer(kind, group.ranks, group, received, sent, lambda *own: start(*own, distance, group))

    def send(self, tensor, member, group):
        start, ends = super().send, (group.ranks[group.rank], group.ranks[member])
        return self._transfer("message", ends, group, None, tensor, lambda own: start(own, member, group))

    def receive(self, tensor, member, group):
        start, ends = super().receive, (group.ranks[member], group.ranks[group.rank])
        return self._transfer("message", ends, group, tensor, None, lambda own: start(own, member, group))

    def gather_objects(self, value, group):
        self.log.append(Call(group.ranks, group.process_group.group_name, "gather of objects", 0, torch.uint8))
        return super().gather_objects(value, group)

    def first_value(self, value, group):
        self.log.append(Call(group.ranks, group.process_group.group_name, "barrier", 0, torch.uint8))
        return super().first_value(value, group)

    def _transfer(self, kind, ranks, group, target, source, start):
        tensors = [each.data for each in (target, source) if each is not None]
        assert all(each.is_contiguous() for each in tensors), f"{kind} of a tensor that is not contiguous"
        elements = tensors[0].shape[1:].numel() if kind == "all-to-all" else tensors[0].numel()  # ranks' rows differ
        self.log.append(Call(ranks, group.process_group.group_name, kind, elements, tensors[0].dtype))
        copies = [each.clone() for each in tensors]
        transfer = start(*copies)
        if target is not None:
            tensors[0].fill_(torch.nan if target.is_floating_point() else -1)
        if kind == "all-gather":  # a rank may go on reading the part that it gave
            tensors[1].copy_(copies[1])
        before = [_bits(each).clone() for each in tensors]
        self.in_flight += 1

        def finish():
            for tensor, bits in zip(tensors, before, strict=True):
                assert tensor.untyped_storage().nbytes() >= tensor.nbytes, f"a buffer was freed during a {kind}"
                assert _bits(tensor).equal(bits), f"a buffer was written during a {kind}"
            if target is not None:
                tensors[0].copy_(copies[0])
            self.in_flight -= 1

        return AsyncWork([transfer], then=finish)


def _bits(tensor):
    return tensor.flatten().view(torch.uint8)


def replay(logs):
    """A call ends only once all its ranks stand at it. NCCL may be that strict, as its kernels block the GPU."""
    queues = [deque(log) for log in logs]
    while any(queues):
        heads = {rank: queue[0] for rank, queue in enumerate(queues) if queue}
        ready = [call for call in heads.values() if all(heads.get(rank) == call for rank in call.ranks)]
        assert ready, f"NCCL could deadlock with the ranks at {heads}"
        for rank in ready[0].ranks:
            queues[rank].popleft()


def _train_strictly(plant_fault, arguments, world):
    if plant_fault:
        plant_fault(world)  # the process ends with the job
    backend = StrictBackend()
    result = train_on_this_rank(*arguments, replace(world, group=replace(world.group, backend=backend)))
    history = result[0]
    assert torch.tensor([step[:2] for step in history]).isfinite().all(), "a buffer was read before its wait"
    assert not backend.in_flight, "a transfer was never waited for"
    return result, backend.log


def train_under_nccl_rules(flags, steps=3, plant_fault=None, **sample_options):
    count = read_flags(flags).layout.world_size
    results, logs = zip(
        *on_ranks(count, _train_strictly, plant_fault, (flags, steps, 1.0, sample_options)), strict=True
    )
    replay(logs)
    return joined(results)


def train_pipelining_everything(flags, world):
    """A GPU would not pipeline the transfers of a tiny model. The process ends with the job."""
    tp_group._SMALLEST_GPU_CHUNK = 1
    return train_on_this_rank(flags, 3, 1.0, {}, world)
