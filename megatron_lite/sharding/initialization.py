"""Initial weights that depend on seed, name and position alone, and so not on the layout."""

import itertools
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from megatron_lite.sharding.boxes import Box
from megatron_lite.sharding.parameters import Slice
from megatron_lite.utils.seeds import derive_seed

# Each tile of a logical tensor has a stream of its own, so a rank draws little more than it keeps.
_TILE = 256


@dataclass(frozen=True)
class RandomWeights:
    seed: int

    def read_into(self, out: Tensor, part: Slice) -> None:
        tensor, box = part.tensor, part.box
        if tensor.init_std == 0:
            out.fill_(tensor.init_mean)
            return
        values = np.empty(box.shape, np.float32)
        edges = [range(start - start % _TILE, stop, _TILE) for start, stop in zip(box.starts, box.stops, strict=True)]
        for corner in itertools.product(*edges):
            tile = Box(corner, tuple(min(_TILE, size - at) for size, at in zip(tensor.shape, corner, strict=True)))
            stream = np.random.Generator(np.random.PCG64(derive_seed(self.seed, tensor.name, *corner)))
            shared = tile.overlap(box)
            assert shared is not None
            values[shared.within(box)] = stream.standard_normal(tile.shape, np.float32)[shared.within(tile)]
        out.copy_(torch.from_numpy(values).mul_(tensor.init_std).add_(tensor.init_mean))
