"""Every transfer of tensors between ranks. Each call only starts one; the result is valid after `wait()`.

On a GPU, `wait()` makes the current stream wait and returns at once, so nothing here synchronises with the host.
gloo's own all-gather and reduce-scatter are several times slower than its sends, so on CPU they are made of sends.
"""

from collections.abc import Callable, Iterable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_lite.distributed.groups import Group

# PyTorch 2.13 renamed these two, and warns about the old names.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


class Pending:
    """A transfer in flight. It keeps its tensors alive until it has been waited for."""

    def __init__(self, works: Iterable[dist.Work | None] = (), then: Callable[[], object] | None = None) -> None:
        self._works = [work for work in works if work is not None]
        self._then = then

    def wait(self) -> None:
        # A second wait for one of gloo's sends would never return, so each is forgotten here.
        works, then = self._works, self._then
        self._works, self._then = [], None
        for work in works:
            work.wait()
        if then:
            then()

    def followed_by(self, action: Callable[[], object]) -> "Pending":
        def finish() -> None:
            self.wait()
            action()

        return Pending(then=finish)


def all_reduce(tensor: Tensor, group: Group) -> Pending:
    """Sums in place. Every member ends up with the same bits."""
    if group.size == 1:
        return Pending()
    return Pending([dist.all_reduce(tensor, group=group.handle, async_op=True)])


def all_gather(whole: Tensor, part: Tensor, group: Group) -> Pending:
    """Joins the members' equal parts along dimension 0. `part` may be this rank's own piece of `whole`."""
    if whole.is_cuda and group.size > 1:
        return Pending([_all_gather(whole, part, group=group.handle, async_op=True)])
    parts = whole.view(group.size, *part.shape)
    works = _exchange([part] * group.size, parts.unbind(), group)
    if parts[group.index].data_ptr() != part.data_ptr():
        parts[group.index].copy_(part)
    return Pending(works)


def reduce_scatter(part: Tensor, whole: Tensor, group: Group) -> Pending:
    """Sums `whole` over the members and gives each its piece of dimension 0. `part` may be that piece of `whole`."""
    if group.size == 1 and part.data_ptr() == whole.data_ptr():
        return Pending()
    if whole.is_cuda and group.size > 1:
        return Pending([_reduce_scatter(part, whole, group=group.handle, async_op=True)])
    parts = whole.view(group.size, *part.shape).unbind()
    terms = [piece if member == group.index else torch.empty_like(part) for member, piece in enumerate(parts)]

    def add_up() -> None:
        own = terms.pop(group.index)
        if terms:
            torch.add(own, terms.pop(), out=part)
        else:
            part.copy_(own)
        for term in terms:
            part.add_(term)

    return Pending(_exchange(parts, terms, group), then=add_up)


def gather_rows(row: Tensor, group: Group) -> Tensor:
    """[...] on each member -> [members, ...] on all, ready to use."""
    rows = row.new_empty(group.size, *row.shape)
    all_gather(rows, row[None], group).wait()
    return rows


def send(tensors: Sequence[Tensor], member: int, group: Group) -> Pending:
    """Messages between two ranks match by their order alone, as NCCL has no tags."""
    return Pending([dist.isend(tensor, group.ranks[member], group=group.handle) for tensor in tensors])


def receive(tensors: Sequence[Tensor], member: int, group: Group) -> Pending:
    return Pending([dist.irecv(tensor, group.ranks[member], group=group.handle) for tensor in tensors])


def pass_on(tensor: Tensor, ring: Group) -> tuple[Tensor, Pending]:
    """Sends to the next member, and returns the previous one's. As one batch, or NCCL's sends would all block."""
    if ring.size == 1:
        return tensor, Pending()
    tensor = tensor.contiguous()
    received = torch.empty_like(tensor)
    following, previous = (ring.ranks[(ring.index + step) % ring.size] for step in (1, -1))
    pair = [
        dist.P2POp(dist.irecv, received, previous, ring.handle),
        dist.P2POp(dist.isend, tensor, following, ring.handle),
    ]
    return received, Pending(dist.batch_isend_irecv(pair), then=pair.clear)  # `then` keeps both tensors alive


def _exchange(outgoing: Sequence[Tensor], incoming: Sequence[Tensor], group: Group) -> list[dist.Work | None]:
    """All-to-all for gloo, whose sends never block."""
    others = [(member, rank) for member, rank in enumerate(group.ranks) if member != group.index]
    receives = [dist.irecv(incoming[member], rank, group=group.handle) for member, rank in others]
    return receives + [dist.isend(outgoing[member], rank, group=group.handle) for member, rank in others]
