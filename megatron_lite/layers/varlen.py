"""Samples of different lengths, laid end to end. Layers then compute nothing for padding."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from megatron_lite.distributed.device import to_device

_ALIGNMENT = 16  # of the rows of a mask and of its gradient, in a GPU's attention kernel


@dataclass(frozen=True)
class VarlenBatch:
    lengths: tuple[int, ...]
    samples: Tensor  # [tokens]: the sample that each belongs to
    token_indices: Tensor  # [tokens]: its index there
    is_real: Tensor  # [batch, padded length]
    is_ragged: bool

    @staticmethod
    def of(lengths: Sequence[int], device: torch.device, varies: bool = False) -> "VarlenBatch":
        """If length `varies` over a run, every batch counts as ragged and is aligned, so that one graph serves all."""
        is_real = padding_mask(lengths, -(-max(lengths) // _ALIGNMENT) * _ALIGNMENT if varies else max(lengths))
        samples, token_indices = (to_device(np.ascontiguousarray(index), device) for index in is_real.nonzero())
        return VarlenBatch(
            tuple(lengths), samples, token_indices, to_device(is_real, device), varies or not is_real.all()
        )

    @property
    def tokens(self) -> int:
        return self.samples.shape[0]

    def padded(self, rows: Tensor) -> Tensor:
        """Pads [tokens, ...] with zeros to [batch, padded length, ...]."""
        shape = (*self.is_real.shape, *rows.shape[1:])
        return (
            rows.new_zeros(shape).index_put_((self.samples, self.token_indices), rows)
            if self.is_ragged
            else rows.view(shape)
        )

    def unpadded(self, grid: Tensor) -> Tensor:
        return grid[self.samples, self.token_indices] if self.is_ragged else grid.flatten(0, 1)


def padding_mask(lengths: Sequence[int] | np.ndarray, width: int) -> np.ndarray:
    """Returns [batch, width], which is true for the real tokens of rows that are padded on the right."""
    return np.arange(width) < np.asarray(lengths)[:, None]
