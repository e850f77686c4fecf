"""The all-to-all that takes tokens to their experts' ranks, and the one that brings the results back.

A token goes to a rank once, however many of that rank's experts it has chosen, and one weighted sum returns.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from megatron_lite.distributed.async_work import AsyncWork
from megatron_lite.distributed.collectives import all_to_all
from megatron_lite.distributed.mesh import Group
from megatron_lite.kernels.permutation import Permutation
from megatron_lite.utils.ranges import split_range


@dataclass(frozen=True)
class Dispatch:
    """Where one chunk of a micro-batch's tokens goes."""

    group: Group
    by_rank: Permutation
    sent_rows: list[int]
    received_rows: list[int]
    received_choices: int  # of this rank's experts, by all the tokens that it receives

    def send(self, per_token: Tensor) -> tuple[Tensor, AsyncWork]:
        """Maps this rank's [tokens, width] to the [received tokens, width] of its experts."""
        return all_to_all(self.by_rank.copy_tokens(per_token), self.sent_rows, self.received_rows, self.group)

    def combine(self, per_received: Tensor, out: Tensor, uses_triton: bool) -> AsyncWork:
        """Sends results back to their tokens' ranks, where each token's are summed into `out`."""
        rows, returning = all_to_all(per_received, self.received_rows, self.sent_rows, self.group)
        return returning.followed_by(lambda: self.by_rank.sum_rows(rows, uses_triton, out))


def plan_dispatches(chunks: Sequence[Tensor], owners: Tensor, group: Group) -> list[Dispatch]:
    """Exchanges the counts of all chunks, in the layer's one wait for the device.

    A chunk has its tokens' [tokens, top k] choices. `owners` maps a choice to its rank, or to `group.size` for none.
    """
    destinations, counts = [], []
    for choices in chunks:
        ranks = owners[choices]
        is_repeated = (ranks[:, :, None] == ranks[:, None, :]).tril(-1).any(2)
        destinations.append(ranks.masked_fill(is_repeated, group.size))
        counts += [_count(destinations[-1], group.size), _count(ranks, group.size)]
    outgoing, one_each = torch.stack(counts, dim=1), [1] * group.size  # [ranks, tokens and choices of each chunk]
    incoming, exchanging = all_to_all(outgoing, one_each, one_each, group)
    exchanging.wait()
    table = torch.stack([outgoing, incoming]).cpu()
    if owners.is_meta:
        table = _even_counts(chunks, len(owners) - 1, group)
    dispatches = []
    for number, ranks in enumerate(destinations):
        sent_rows, received_rows = table[:, :, 2 * number].tolist()
        received_choices = int(table[1, :, 2 * number + 1].sum())
        by_rank = Permutation.of(ranks, group.size, sum(sent_rows))
        dispatches.append(Dispatch(group, by_rank, sent_rows, received_rows, received_choices))
    return dispatches


def _count(destinations: Tensor, ranks: int) -> Tensor:
    """Counts each rank's entries. `bincount` would wait for the device, to learn the size of its result."""
    flat = destinations.flatten()
    return flat.new_zeros(ranks + 1).scatter_add_(0, flat, torch.ones_like(flat))[:ranks]


def _even_counts(chunks: Sequence[Tensor], experts: int, group: Group) -> Tensor:
    """Returns the counts of an even load, for a rehearsal, whose tensors have no values."""
    local = len(split_range(experts, group.size, group.rank))
    counts = []
    for tokens, top_k in (choices.shape for choices in chunks):
        counts += [round(tokens * chance_of_visit(experts, local, top_k)), round(tokens * top_k * local / experts)]
    return torch.tensor(counts).expand(2, group.size, -1)


def chance_of_visit(experts: int, local: int, top_k: int) -> float:
    """Returns the chance that a token's random choices include one of a rank's `local` experts."""
    return 1 - math.comb(experts - local, top_k) / math.comb(experts, top_k)
