"""The calls to torch.distributed that carry out each transfer, among two or more ranks."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_lite.distributed.async_work import AsyncWork
from megatron_lite.distributed.waits import WaitLog

if TYPE_CHECKING:
    from megatron_lite.distributed.mesh import Group

ReduceOp = dist.ReduceOp.RedOpType
SUM, MAX = dist.ReduceOp.SUM, dist.ReduceOp.MAX
_CPU = torch.device("cpu")
# PyTorch 2.13 renamed these two, and warns about the old names.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


class Backend:
    """The calls that NCCL gets. The functions of collectives.py say what each does."""

    def __init__(self, device: torch.device = _CPU) -> None:
        self.device, self.waits = device, WaitLog(device)

    def all_reduce(self, tensor: Tensor, group: "Group", op: ReduceOp = SUM) -> AsyncWork:
        return AsyncWork([dist.all_reduce(tensor, op, group=group.process_group, async_op=True)], keep=tensor)

    def broadcast(self, tensor: Tensor, group: "Group") -> AsyncWork:
        work = dist.broadcast(tensor, group.ranks[0], group=group.process_group, async_op=True)
        return AsyncWork([work], keep=tensor)

    def all_gather(self, whole: Tensor, part: Tensor, group: "Group") -> AsyncWork:
        return AsyncWork([_all_gather(whole, part, group=group.process_group, async_op=True)], keep=(whole, part))

    def reduce_scatter(self, part: Tensor, whole: Tensor, group: "Group") -> AsyncWork:
        return AsyncWork([_reduce_scatter(part, whole, group=group.process_group, async_op=True)], keep=(whole, part))

    def all_to_all(
        self, received: Tensor, sent: Tensor, received_rows: Sequence[int], sent_rows: Sequence[int], group: "Group"
    ) -> AsyncWork:
        sizes = list(received_rows), list(sent_rows)
        work = dist.all_to_all_single(received, sent, *sizes, group=group.process_group, async_op=True)
        return AsyncWork([work], keep=(received, sent))

    def send(self, tensor: Tensor, member: int, group: "Group") -> AsyncWork:
        return AsyncWork([dist.isend(tensor, group.ranks[member], group=group.process_group)], keep=tensor)

    def receive(self, tensor: Tensor, member: int, group: "Group") -> AsyncWork:
        return AsyncWork([dist.irecv(tensor, group.ranks[member], group=group.process_group)], keep=tensor)

    def shift(self, received: Tensor, sent: Tensor, distance: int, group: "Group") -> AsyncWork:
        """Sends and receives in one batch, as NCCL's sends would otherwise all block."""
        target, source = (group.ranks[(group.rank + step) % group.size] for step in (distance, -distance))
        pair = [
            dist.P2POp(dist.irecv, received, source, group.process_group),
            dist.P2POp(dist.isend, sent, target, group.process_group),
        ]
        return AsyncWork(dist.batch_isend_irecv(pair), keep=pair)

    def gather_objects(self, value: Any, group: "Group") -> list[Any]:
        values = [value] * group.size
        dist.all_gather_object(values, value, group=group.process_group)
        return values

    def first_value(self, value: Any, group: "Group") -> Any:
        member = torch.tensor([group.size if value is None else group.rank], device=self.device)
        dist.all_reduce(member, dist.ReduceOp.MIN, group=group.process_group)
        if (source := int(member)) == group.size:
            return None
        values = [value]
        dist.broadcast_object_list(values, group.ranks[source], group=group.process_group)
        return values[0]


class GlooBackend(Backend):
    """The CPU's back end. It builds collectives from sends, as gloo's own, all-reduce apart, are far slower."""

    def all_gather(self, whole: Tensor, part: Tensor, group: "Group") -> AsyncWork:
        parts = whole.view(group.size, *part.shape).unbind()
        exchange = self._exchange(parts, [part] * group.size, group)
        if parts[group.rank].data_ptr() != part.data_ptr():
            parts[group.rank].copy_(part)
        return exchange

    def reduce_scatter(self, part: Tensor, whole: Tensor, group: "Group") -> AsyncWork:
        parts = whole.view(group.size, *part.shape).unbind()
        terms = [piece if member == group.rank else torch.empty_like(part) for member, piece in enumerate(parts)]

        def add_up() -> None:
            own = terms.pop(group.rank)
            torch.add(own, terms.pop(), out=part)
            for term in terms:
                part.add_(term)

        return self._exchange(terms, parts, group).followed_by(add_up)

    def all_to_all(
        self, received: Tensor, sent: Tensor, received_rows: Sequence[int], sent_rows: Sequence[int], group: "Group"
    ) -> AsyncWork:
        incoming, outgoing = received.split(list(received_rows)), sent.split(list(sent_rows))
        exchange = self._exchange(incoming, outgoing, group)
        incoming[group.rank].copy_(outgoing[group.rank])
        return exchange

    def _exchange(self, incoming: Sequence[Tensor], outgoing: Sequence[Tensor], group: "Group") -> AsyncWork:
        """Sends and receives one tensor for each other member. gloo's sends never block, so they need no batch."""
        others = [member for member in range(group.size) if member != group.rank]
        receives = [self.receive(incoming[member], member, group) for member in others if incoming[member].numel()]
        sends = [self.send(outgoing[member], member, group) for member in others if outgoing[member].numel()]
        return AsyncWork(receives + sends)
