"""Casts a parallel linear layer's operands to FP8, to the values that they would have in the unsplit layer."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megatron_lite.distributed.backends import MAX
from megatron_lite.distributed.mesh import Group
from megatron_lite.kernels.fp8 import E4M3, Fp8Matrix, maxima, padded, quantise
from megatron_lite.tensor_parallel.all_reduce import AllReduce


class Fp8Recipe(NamedTuple):
    gradient_dtype: torch.dtype
    is_rowwise: bool  # otherwise each operand has one scale
    has_fp8_wgrad: bool  # which needs the latter, as it sums over tokens


class OutputPart(NamedTuple):
    """This rank's channels of one projection of a column-parallel layer."""

    start: int
    stop: int
    channels: int  # of the whole projection
    is_replicated: bool  # whether any of the projection's channels is on several ranks, be this one among them or not
    holders: int  # how many ranks have this part
    place: int  # of this rank among them


class Fp8Casts(nn.Module):
    """A layer's casts to FP8. They run outside its operators, so that each fuses with the kernel that feeds it."""

    def __init__(
        self, group: Group, recipe: Fp8Recipe, split_side: str | None, parts: Sequence[OutputPart] = ()
    ) -> None:
        """`split_side` is "input" or "output", or None if every rank has the whole weight."""
        super().__init__()
        self.gradient_dtype, self.is_rowwise, self.has_fp8_wgrad = recipe
        self.split_side = split_side
        self.parts = tuple(parts) if any(part.is_replicated for part in parts) else ()
        self.largest_over_ranks, self.sum_over_ranks = AllReduce([group], MAX), AllReduce([group])

    def for_forward(self, inputs: Tensor, weights: Sequence[Tensor]) -> tuple[Fp8Matrix, Fp8Matrix]:
        """Returns [tokens, in] and [out, in], padded. Several weights are stacked, and so take one matmul."""
        return self._cast(inputs, _joined(weights, 0), E4M3, is_sum_split=self.split_side == "input")

    def for_dgrad(self, output_grads: Sequence[Tensor], weights: Sequence[Tensor]) -> tuple[Fp8Matrix, Fp8Matrix]:
        """Returns [tokens, out] and [in, out], padded."""
        grad = _joined(output_grads, 1)
        grad = self._summed_over_holders(grad) if self.parts else grad
        return self._cast(grad, _joined(weights, 0).t(), self.gradient_dtype, is_sum_split=self.split_side == "output")

    def _cast(
        self, rows: Tensor, weight: Tensor, dtype: torch.dtype, is_sum_split: bool
    ) -> tuple[Fp8Matrix, Fp8Matrix]:
        rows, weight = padded(rows), padded(weight, pads_rows=True)
        of_rows, of_weight = maxima(rows, self.is_rowwise), maxima(weight, self.is_rowwise)
        if self.largest_over_ranks.is_needed and (is_sum_split or not self.is_rowwise):
            both = self.largest_over_ranks(torch.cat([of_weight.flatten(), of_rows.flatten()]))
            of_weight, of_rows = (
                both[: of_weight.numel()].view_as(of_weight),
                both[of_weight.numel() :].view_as(of_rows),
            )
        return quantise(rows, of_rows, dtype), quantise(weight, of_weight, E4M3)

    def _summed_over_holders(self, grad: Tensor) -> Tensor:
        """Sums the gradient of a replicated KV head over its holders, as rounded terms do not sum to the rounded sum.

        The holders then take turns over the channels, so that each counts once.
        """
        pieces = grad.split([part.stop - part.start for part in self.parts], dim=1)
        replicated = [(number, part) for number, part in enumerate(self.parts) if part.is_replicated]
        terms = [F.pad(pieces[number], (part.start, part.channels - part.stop)) for number, part in replicated]
        sums = self.sum_over_ranks(torch.cat(terms, dim=1)).split([part.channels for _, part in replicated], dim=1)
        summed = list(pieces)
        for (number, part), whole in zip(replicated, sums, strict=True):
            is_own = torch.arange(part.start, part.stop, device=grad.device) % part.holders == part.place
            summed[number] = torch.where(is_own, whole[:, part.start : part.stop], 0)
        return torch.cat(summed, dim=1)


def _joined(tensors: Sequence[Tensor], dim: int) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(list(tensors), dim)
