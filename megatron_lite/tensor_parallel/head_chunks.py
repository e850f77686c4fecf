"""Which tokens a head computes logits for and how many at a time, and how their gradients are put together."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from megatron_lite.data.samples import IGNORED_LABEL
from megatron_lite.distributed.device import to_device
from megatron_lite.kernels.gemm import aligned_runs, matmul
from megatron_lite.tensor_parallel.embedding import VocabParallelTable
from megatron_lite.tensor_parallel.group import TensorParallelGroup

# Each chunk reads and writes the whole fp32 weight gradient, which a GPU hides only behind a large matmul.
_CPU_LOGITS_PER_CHUNK, _GPU_LOGITS_PER_CHUNK = 2**24, 2**29
_ROW_ALIGNMENT = 8
_MOST_LABELLED = 7 / 8  # of the tokens. With more, picking them out costs what it saves.


class HeadTokens(NamedTuple):
    """The tokens of a micro-batch that get logits: all of them, or only `rows`."""

    total: int
    rows: Tensor | None = None

    @property
    def picked(self) -> int:
        return self.total if self.rows is None else len(self.rows)

    def pick(self, of_all: Tensor) -> Tensor:
        return of_all if self.rows is None else of_all[self.rows]

    def spread(self, of_picked: Tensor) -> Tensor:
        """Undoes `pick` on a vector, with zeros for the other tokens."""
        if self.rows is None:
            return of_picked
        return of_picked.new_zeros(self.total).index_copy_(0, self.rows, of_picked)

    def local_sum(self, of_picked: Tensor, group: TensorParallelGroup) -> Tensor:
        """Sums a value of each picked token over this rank's local tokens."""
        return group.local_part(self.spread(of_picked)).sum()


def labelled_rows(labels: np.ndarray, device: torch.device) -> Tensor | None:
    """Returns the tokens that need logits, if those are few. The host knows them, so it need not wait for the device.

    Some without a label fill them up to an aligned count, which is never 0.
    """
    lacks_label = labels.ravel() == IGNORED_LABEL
    count = max(1, -(-int(np.count_nonzero(~lacks_label)) // _ROW_ALIGNMENT)) * _ROW_ALIGNMENT
    if count > _MOST_LABELLED * len(lacks_label):
        return None
    return to_device(np.argsort(lacks_label, kind="stable")[:count], device)


def tokens_per_chunk(tokens: int, width: int, device: str, budget: int | None = None) -> int:
    """Returns the size of near-equal chunks whose logits, `width` for each token, fit in the budget."""
    budget = budget or (_CPU_LOGITS_PER_CHUNK if device == "cpu" else _GPU_LOGITS_PER_CHUNK)
    count = -(-tokens // max(1, budget // width))
    return -(-tokens // count)


class HeadGradients:
    """Turns the gradients of a head's logits, chunk by chunk, into its dgrad and its wgrad."""

    def __init__(self, head: VocabParallelTable, hidden: Tensor, tokens: HeadTokens) -> None:
        self._head, self._tokens = head, tokens
        self._partial_dgrad = head.group.new_partial_buffer(hidden, tokens.total, hidden.shape[1])
        is_whole = tokens.rows is None
        self._picked_dgrad = self._partial_dgrad if is_whole else hidden.new_empty(tokens.picked, hidden.shape[1])
        self._wgrad: Tensor | None = None

    def add(self, chunk: slice, logits_grad: Tensor, inputs: Tensor, cap_slopes: Tensor | None) -> None:
        weight = self._head.weight.detach()
        if cap_slopes is not None:
            logits_grad[:, : len(weight)].mul_(cap_slopes)
        for run in aligned_runs(len(weight)):
            matmul(logits_grad[:, run], weight[run], self._picked_dgrad[chunk], accumulate=run.start > 0)
        if chunk.stop == self._tokens.picked:  # the sum hides behind the last wgrad
            if self._tokens.rows is not None:
                self._partial_dgrad.zero_().index_copy_(0, self._tokens.rows, self._picked_dgrad)
            self._dgrad, self._reducing = self._head.group.reduce(self._partial_dgrad)
        wgrad = self._head.accumulate_wgrad(logits_grad[:, : len(weight)], inputs)
        if wgrad is not None:
            self._wgrad = wgrad if self._wgrad is None else self._wgrad.float().add_(wgrad)

    def finish(self) -> tuple[Tensor, Tensor | None]:
        self._reducing.wait()
        return self._dgrad, self._wgrad
