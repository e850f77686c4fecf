"""The paired collectives of tensor parallelism.

Activations are [tokens, width], with batch and sequence flattened. Between layers, each rank holds either all tokens
or, under sequence parallelism, an equal run of them, padded at the end with rows that nothing reads.
"""

from dataclasses import dataclass

from torch import Tensor

from megatron_lite.distributed.collectives import Pending, all_gather, all_reduce, reduce_scatter
from megatron_lite.distributed.groups import Group


@dataclass(frozen=True)
class TensorParallelGroup(Group):
    """`gather` and `reduce` are each other's backward."""

    sequence_parallel: bool = False

    @staticmethod
    def of(group: Group, sequence_parallel: bool) -> "TensorParallelGroup":
        return TensorParallelGroup(group.ranks, group.index, group.handle, sequence_parallel and group.size > 1)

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
        term = like.new_empty(self.size * self.held_rows(tokens) if self.sequence_parallel else tokens, width)
        if term.shape[0] > tokens:
            term[tokens:].zero_()
        return term

    def reduce(self, term: Tensor) -> tuple[Tensor, Pending]:
        """This rank's term of a sum -> [held rows, width] of the sum."""
        if not self.sequence_parallel:
            return term, all_reduce(term, self)
        held = term.new_empty(term.shape[0] // self.size, term.shape[1])
        return held, reduce_scatter(held, term, self)
