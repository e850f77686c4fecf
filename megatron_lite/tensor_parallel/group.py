"""The collectives of tensor parallelism.

Activations are [tokens, width], with batch and sequence flattened. Between layers a rank holds its local tokens: all of
them or, under sequence parallelism, an equal run, padded at the end with rows that nothing reads.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_lite.distributed.async_work import AsyncWork
from megatron_lite.distributed.collectives import all_gather, all_reduce, reduce_scatter, shift
from megatron_lite.distributed.mesh import Group, Mesh

# A matmul with a smaller result leaves the device partly idle, which costs more than hiding a transfer gains.
# On an H100 that is a tile of 128 x 128 for each multiprocessor.
_SMALLEST_CPU_CHUNK, _SMALLEST_GPU_CHUNK = 2**7, 2**21


@dataclass(frozen=True)
class TensorParallelGroup(Group):
    """The ranks that share each layer. Its `gather` and `reduce` are each other's backward."""

    sequence_parallel: bool = False
    overlaps: bool = True  # whether transfers may be pipelined with matmuls
    mesh: Mesh = field(default_factory=Mesh, compare=False)  # for layers that need the other axes

    @staticmethod
    def of(mesh: Mesh, sequence_parallel: bool, overlaps: bool = True) -> "TensorParallelGroup":
        is_split = mesh.tp.size > 1
        return TensorParallelGroup(
            **vars(mesh.tp), sequence_parallel=sequence_parallel and is_split, overlaps=overlaps and is_split, mesh=mesh
        )

    @property
    def all_ranks(self) -> range:
        return range(self.size)

    @property
    def this_rank(self) -> range:
        return range(self.rank, self.rank + 1)

    def local_tokens(self, tokens: int) -> int:
        """Returns how many rows a rank holds between layers, padding included."""
        return -(-tokens // self.size) if self.sequence_parallel else tokens

    # Release 0.1.0's names.
    index = property(lambda self: self.rank)
    everyone = all_ranks
    only_me = this_rank
    held_rows = local_tokens

    def gathered_tokens(self, local_tokens: int) -> int:
        """Returns how many rows all ranks hold together, padding included."""
        return local_tokens * self.size if self.sequence_parallel else local_tokens

    def local_part(self, per_token: Tensor) -> Tensor:
        """Takes this rank's rows, [tokens] -> [local tokens], with zeros for the padding."""
        if not self.sequence_parallel:
            return per_token
        tokens = per_token.shape[0]
        local = self.local_tokens(tokens)
        return F.pad(per_token, (0, local * self.size - tokens)).view(self.size, local)[self.rank]

    def gather(self, local: Tensor, tokens: int) -> tuple[Tensor, AsyncWork]:
        """Starts the all-gather of sequence parallelism, [local tokens, width] -> [tokens, width]."""
        if not self.sequence_parallel:
            return local, AsyncWork()
        gathered = local.new_empty(self.size * local.shape[0], local.shape[1])
        return gathered[:tokens], all_gather(gathered, local.contiguous(), self)

    def new_partial_buffer(self, like: Tensor, tokens: int, width: int) -> Tensor:
        """Allocates an input for `reduce`. The caller fills its first `tokens` rows."""
        buffer = like.new_empty(self.gathered_tokens(self.local_tokens(tokens)), width)
        if buffer.shape[0] > tokens:
            buffer[tokens:].zero_()
        return buffer

    def reduce(self, partial_sum: Tensor) -> tuple[Tensor, AsyncWork]:
        """Starts summing partial outputs: an all-reduce, or under sequence parallelism a reduce-scatter by token."""
        if not self.sequence_parallel:
            return partial_sum, all_reduce(partial_sum, self)
        local = partial_sum.new_empty(partial_sum.shape[0] // self.size, partial_sum.shape[1])
        return local, reduce_scatter(local, partial_sum, self)

    def pipelined_gather(self, local: Tensor, tokens: int, channels: int) -> tuple[Tensor, Iterator[slice]]:
        """Starts a `gather`, and returns an iterator that gives each rank's rows once they have arrived.

        The iterator must be used up. `channels` is the width of what the rows are multiplied into, over all ranks.
        """
        if not (self.sequence_parallel and self._is_worth_pipelining(local, len(local) * channels // self.size)):
            gathered, gathering = self.gather(local, tokens)
            return gathered, _as_they_arrive([(slice(0, tokens), gathering)])
        local = local.contiguous()
        chunks = local.new_empty(self.size, *local.shape)
        arrivals = [(self._rows_of(self.rank, tokens), AsyncWork())]
        for distance in range(1, self.size):
            source = (self.rank - distance) % self.size
            arrivals.append((self._rows_of(source, tokens), shift(chunks[source], local, distance, self)))
        chunks[self.rank].copy_(local)
        return chunks.flatten(0, 1)[:tokens], _as_they_arrive(arrivals)

    def pipelined_reduce(
        self, compute: Callable[[slice, Tensor], object], like: Tensor, tokens: int, width: int
    ) -> tuple[Tensor, AsyncWork]:
        """Reduces the partial output that `compute(rows, out)` writes. Each chunk travels behind the next."""
        local_tokens = self.local_tokens(tokens)
        if not self._is_worth_pipelining(like, (local_tokens if self.sequence_parallel else tokens // 2) * width):
            partial_sum = self.new_partial_buffer(like, tokens, width)
            compute(slice(0, tokens), partial_sum[:tokens])
            return self.reduce(partial_sum)
        local = like.new_empty(local_tokens, width)
        transfers = []
        if not self.sequence_parallel:
            for rows in (slice(0, tokens // 2), slice(tokens // 2, tokens)):
                compute(rows, local[rows])
                transfers.append(all_reduce(local[rows], self))
            return local, AsyncWork(transfers)
        partial_sums = like.new_empty(self.size, local_tokens, width)  # of our rows, from every rank
        for distance in (*range(1, self.size), 0):  # ours comes last, and hides the last transfer
            rows = self._rows_of((self.rank + distance) % self.size, tokens)
            chunk = torch.empty_like(local) if distance else partial_sums[0]
            filled = rows.stop - rows.start
            compute(rows, chunk[:filled])
            if filled < local_tokens:
                chunk[filled:].zero_()
            if distance:
                transfers.append(shift(partial_sums[distance], chunk, distance, self))
        return local, AsyncWork(transfers, then=partial(torch.sum, partial_sums, 0, out=local))

    def _rows_of(self, rank: int, tokens: int) -> slice:
        """Returns the tokens that a rank holds, without its padding."""
        local = self.local_tokens(tokens)
        return slice(min(rank * local, tokens), min((rank + 1) * local, tokens))

    def _is_worth_pipelining(self, like: Tensor, chunk_size: int) -> bool:
        """Returns whether chunks are large enough. All ranks must agree, so their size may not depend on the shard."""
        return self.overlaps and chunk_size >= (_SMALLEST_CPU_CHUNK if like.is_cpu else _SMALLEST_GPU_CHUNK)


def _as_they_arrive(arrivals: list[tuple[slice, AsyncWork]]) -> Iterator[slice]:
    for rows, transfer in arrivals:
        transfer.wait()
        yield rows
