"""The paired collectives of tensor parallelism.

Activations are [tokens, width], with batch and sequence flattened. Between layers, each rank holds either all tokens
or, under sequence parallelism, an equal run of them, padded at the end with rows that nothing reads.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from megatron_lite.distributed.collectives import all_gather, all_reduce, reduce_scatter, shift
from megatron_lite.distributed.groups import Group
from megatron_lite.distributed.pending import Pending

# A matmul with a smaller result leaves the device partly idle, which costs more than hiding a transfer gains.
# On an H100 that is a tile of 128 x 128 for each multiprocessor.
_SMALLEST_CPU_PIECE, _SMALLEST_GPU_PIECE = 2**7, 2**21


@dataclass(frozen=True)
class TensorParallelGroup(Group):
    """`gather` and `reduce` are each other's backward. Both can be pipelined with a matmul, a rank's rows at a time."""

    sequence_parallel: bool = False
    overlaps: bool = True

    @staticmethod
    def of(group: Group, sequence_parallel: bool, overlaps: bool = True) -> "TensorParallelGroup":
        return TensorParallelGroup(
            **vars(group), sequence_parallel=sequence_parallel and group.size > 1, overlaps=overlaps and group.size > 1
        )

    @property
    def everyone(self) -> range:
        return range(self.size)

    @property
    def only_me(self) -> range:
        return range(self.index, self.index + 1)

    def held_rows(self, tokens: int) -> int:
        return -(-tokens // self.size) if self.sequence_parallel else tokens

    def gathered_rows(self, held: int) -> int:
        return held * self.size if self.sequence_parallel else held

    def gather(self, held: Tensor, tokens: int) -> tuple[Tensor, Pending]:
        """[held rows, width] -> [tokens, width]."""
        if not self.sequence_parallel:
            return held, Pending()
        whole = held.new_empty(self.size * held.shape[0], held.shape[1])
        return whole[:tokens], all_gather(whole, held.contiguous(), self)

    def new_term(self, like: Tensor, tokens: int, width: int) -> Tensor:
        """A buffer for `reduce`. The caller fills its first `tokens` rows."""
        term = like.new_empty(self.gathered_rows(self.held_rows(tokens)), width)
        if term.shape[0] > tokens:
            term[tokens:].zero_()
        return term

    def reduce(self, term: Tensor) -> tuple[Tensor, Pending]:
        """This rank's term of a sum -> [held rows, width] of the sum."""
        if not self.sequence_parallel:
            return term, all_reduce(term, self)
        held = term.new_empty(term.shape[0] // self.size, term.shape[1])
        return held, reduce_scatter(held, term, self)

    def pipelined_gather(self, held: Tensor, tokens: int, channels: int) -> tuple[Tensor, Iterator[slice]]:
        """Starts a `gather`. The iterator, which must be used up, gives each run of rows once it has arrived.

        `channels` is the width of what the rows are multiplied into, over all ranks.
        """
        if not (self.sequence_parallel and self._is_worth_pipelining(held, len(held) * channels // self.size)):
            whole, gathering = self.gather(held, tokens)
            return whole, _as_they_arrive([(slice(0, tokens), gathering)])
        pieces, held = held.new_empty(self.size, *held.shape), held.contiguous()
        arrivals = [(self._rows_of(self.index, tokens), Pending())]
        for distance in range(1, self.size):
            source = (self.index - distance) % self.size
            arrivals.append((self._rows_of(source, tokens), shift(pieces[source], held, distance, self)))
        pieces[self.index].copy_(held)
        return pieces.flatten(0, 1)[:tokens], _as_they_arrive(arrivals)

    def pipelined_reduce(
        self, compute: Callable[[slice, Tensor], object], like: Tensor, tokens: int, width: int
    ) -> tuple[Tensor, Pending]:
        """A `reduce` of the term whose rows `compute(rows, out)` writes. Each run travels during the next."""
        held_rows = self.held_rows(tokens)
        if not self._is_worth_pipelining(like, (held_rows if self.sequence_parallel else tokens // 2) * width):
            term = self.new_term(like, tokens, width)
            compute(slice(0, tokens), term[:tokens])
            return self.reduce(term)
        held, transfers = like.new_empty(held_rows, width), []
        if not self.sequence_parallel:
            for rows in (slice(0, tokens // 2), slice(tokens // 2, tokens)):
                compute(rows, held[rows])
                transfers.append(all_reduce(held[rows], self))
            return held, Pending(transfers)
        terms = like.new_empty(self.size, held_rows, width)  # all ranks' terms of our rows
        for distance in (*range(1, self.size), 0):  # ours comes last, and hides the last transfer
            rows = self._rows_of((self.index + distance) % self.size, tokens)
            piece, filled = torch.empty_like(held) if distance else terms[0], rows.stop - rows.start
            compute(rows, piece[:filled])
            if filled < held_rows:
                piece[filled:].zero_()
            if distance:
                transfers.append(shift(terms[distance], piece, distance, self))
        return held, Pending(transfers, then=partial(torch.sum, terms, 0, out=held))

    def _rows_of(self, member: int, tokens: int) -> slice:
        """Without the padding."""
        held = self.held_rows(tokens)
        return slice(min(member * held, tokens), min((member + 1) * held, tokens))

    def _is_worth_pipelining(self, like: Tensor, piece_size: int) -> bool:
        """All ranks must decide alike, so `piece_size` may not depend on this rank's share."""
        return self.overlaps and piece_size >= (_SMALLEST_CPU_PIECE if like.is_cpu else _SMALLEST_GPU_PIECE)


def _as_they_arrive(arrivals: list[tuple[slice, Pending]]) -> Iterator[slice]:
    for rows, transfer in arrivals:
        transfer.wait()
        yield rows
