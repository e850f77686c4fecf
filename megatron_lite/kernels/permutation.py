"""Copies of tokens, sorted by the expert or the rank that each is for, and the sum that undoes the copying."""

import itertools
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from megatron_lite.kernels.operators import define_kernel

_sum_rows = define_kernel("sum_rows(Tensor rows, Tensor slots, Tensor(a!) out) -> ()", "permutation_triton")


@dataclass(frozen=True)
class Permutation:
    """Each token has several choices, and each choice with a destination gets a row.

    Where the host does not know their number, spare rows follow the last destination's. They may hold anything.
    """

    choices: Tensor  # [rows]: the flat index of each row's choice
    slots: Tensor  # [tokens, choices]: each choice's row, or -1
    ends: Tensor  # [destinations], int32: where each destination's rows end

    @staticmethod
    def of(destinations: Tensor, count: int, rows: int | None = None) -> "Permutation":
        """Sorts [tokens, choices] without waiting for the device. A choice whose destination is `count` gets no row."""
        in_order, choices = destinations.flatten().int().sort(stable=True)
        numbers = torch.arange(count, dtype=torch.int32, device=choices.device)
        ends = torch.searchsorted(in_order, numbers, right=True, out_int32=True)
        places = torch.arange(len(choices), device=choices.device).masked_fill_(in_order == count, -1)
        slots = torch.empty_like(choices).scatter_(0, choices, places).view(destinations.shape)
        return Permutation(choices[: int(ends[-1]) if ends.is_cpu else rows], slots, ends)

    @cached_property
    def tokens(self) -> Tensor:
        """The token that each row is a copy of."""
        return self.choices // self.slots.shape[1]

    @cached_property
    def destinations(self) -> Tensor:
        """Each row's destination. Spare rows have the last."""
        rows = torch.arange(len(self.choices), dtype=torch.int32, device=self.ends.device)
        return torch.searchsorted(self.ends, rows, right=True).clamp_(max=len(self.ends) - 1)

    @cached_property
    def runs(self) -> list[slice]:
        """Each destination's rows. On a GPU the host waits for them."""
        return list(itertools.starmap(slice, itertools.pairwise([0, *self.ends.tolist()])))

    def copy_tokens(self, per_token: Tensor) -> Tensor:
        """Maps [tokens, width] to [rows, width]."""
        return per_token.index_select(0, self.tokens)

    def to_choices(self, per_row: Tensor) -> Tensor:
        """Maps [rows] to [tokens, choices], with zeros for the choices that have no row."""
        return torch.cat([per_row, per_row.new_zeros(1)])[self.slots]

    def to_destinations(self, per_row: Tensor) -> Tensor:
        """Maps [rows] to [tokens, destinations]. Only zeros are added to a value, so their order does not matter."""
        table = per_row.new_zeros(len(self.slots), len(self.ends))
        return table.scatter_add_(1, self.to_choices(self.destinations), self.to_choices(per_row))

    def sum_rows(self, rows: Tensor, uses_triton: bool, out: Tensor | None = None) -> Tensor:
        """Adds up each token's rows in fp32, and in a fixed order: a GPU's `index_add_` would not repeat itself."""
        if out is None:
            out = rows.new_empty(len(self.slots), rows.shape[1])
        if not len(rows):
            return out.zero_()
        if uses_triton:
            _sum_rows(rows, self.slots, out)
        elif not rows.is_cpu:
            torch.sum(rows[self.slots].masked_fill_(self.slots[..., None] < 0, 0), 1, out=out)
        elif rows.dtype == torch.float32:
            out.zero_().index_add_(0, self.tokens, rows)
        else:
            out.copy_(torch.zeros(out.shape).index_add_(0, self.tokens, rows.float()))
        return out
