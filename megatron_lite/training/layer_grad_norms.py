"""Splits the gradient norm by block, for --log-layer-grad-norms."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from megatron_lite.sharding.parameters import declared_parameters
from megatron_lite.zero.bucket import Shard
from megatron_lite.zero.engine import ZeroEngine
from megatron_lite.zero.grouping import ALIGNMENT

LAYER_GRAD_NORM = "grad_norm/"  # a key in the logs is this and a block's name


class LayerGradNorms:
    """Computes each block's gradient norm.

    A weight that several blocks share counts in the first of them, so the squares add up to the whole norm's.
    """

    def __init__(
        self, names: Sequence[str], blocks_by_stage: Sequence[Mapping[int, nn.Module]], zero: ZeroEngine[Any]
    ) -> None:
        """`names` are those of all the model's blocks. Blocks of one name have one norm."""
        self._zero = zero
        keys = [LAYER_GRAD_NORM + name.replace(" ", "_") for name in names]
        self._keys = list(dict.fromkeys(keys))
        self._key_of: dict[str, str] = {}  # by the name of a trained weight
        blocks = {index: block for stage in blocks_by_stage for index, block in stage.items()}
        for index in sorted(blocks):
            for _, _, sharding in declared_parameters(blocks[index]):
                if not sharding.is_frozen:
                    self._key_of.setdefault(sharding.name, keys[index])

    def local_squares(self) -> list[Tensor]:
        """Returns this rank's part of each block's squared norm, once the step's gradients are finished."""
        device = self._zero.device
        totals = dict.fromkeys(self._keys, torch.zeros((), dtype=torch.float64, device=device))
        for shard in self._zero.shards:
            # Short rows in fp32 and their sum in fp64, as for the whole norm. No row holds parts of two weights.
            grad = shard.unique_part(shard.grad).to(device, non_blocking=True)
            squares = torch.linalg.vector_norm(grad.view(-1, ALIGNMENT), dim=1).square_()
            for key, rows in self._rows_by_key(shard):
                totals[key] = totals[key] + squares[rows].sum(dtype=torch.float64)
        return list(totals.values())

    def norms(self, squares: Sequence[float], scale: float) -> dict[str, float]:
        """Turns the sum of all ranks' `local_squares` into the norms. A block without trained weights has none."""
        trained = set(self._key_of.values())
        return {key: total**0.5 * scale for key, total in zip(self._keys, squares, strict=True) if key in trained}

    def _rows_by_key(self, shard: Shard) -> Iterator[tuple[str, slice]]:
        """Yields each run of rows of the shard's unique part that belongs to one block. The padding is zeros."""
        unique = shard.unique
        for key, group in itertools.groupby(shard.plan.weights, lambda weight: self._key_of[weight.sharding.name]):
            weights = list(group)
            start = max(weights[0].span.start, unique.start) - unique.start
            stop = min(weights[-1].span.stop, unique.stop) - unique.start
            if start < stop:
                yield key, slice(start // ALIGNMENT, -(-stop // ALIGNMENT))
