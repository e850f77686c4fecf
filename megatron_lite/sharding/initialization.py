"""Initial weights that depend on seed, name and position alone, and so not on the layout."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from megatron_lite.config.layout import ComputeConfig
from megatron_lite.sharding.boxes import Box
from megatron_lite.sharding.parameters import Slice
from megatron_lite.utils.seeds import derive_seed

# For numpy, each tile of a logical tensor has a stream of its own, so a rank draws little more than it keeps.
_TILE = 256
# The elements that are drawn at once. They fit a CPU's cache, and give each of a GPU's launches enough work.
_CPU_CHUNK, _GPU_CHUNK = 1 << 16, 1 << 23
_SPLIT_MIX_STEP = 0x9E3779B97F4A7C15


@dataclass(frozen=True)
class RandomWeights:
    """Normal weights from a counter-based generator on `device`, or without a device from numpy's on the host.

    They are drawn there wherever they are kept, so that --offload does not change their rounding.
    """

    seed: int
    device: torch.device | None = None

    @classmethod
    def for_job(cls, seed: int, compute: ComputeConfig) -> Self:
        return cls(seed, None if compute.use_cpu_initialization else torch.device(compute.device or "cpu"))

    def read_into(self, out: Tensor, part: Slice) -> None:
        tensor, box = part.tensor, part.box
        if tensor.init_std == 0:
            out.fill_(tensor.init_mean)
        elif self.device is None:
            out.copy_(_numpy_normal(self.seed, part).mul_(tensor.init_std).add_(tensor.init_mean))
        else:
            seed = derive_seed(self.seed, tensor.name)
            for chunk in _chunks(box, _CPU_CHUNK if self.device.type == "cpu" else _GPU_CHUNK):
                values = _box_muller(random_bits(seed, tensor.shape, chunk, self.device))
                out[chunk.within(box)].copy_(values.mul_(tensor.init_std).add_(tensor.init_mean))


def random_bits(seed: int, shape: tuple[int, ...], box: Box, device: torch.device) -> Tensor:
    """Returns 64 random bits for each element of a box, as int64.

    Element n of the whole tensor, in row-major order, gets draw n of SplitMix64 (Steele, Lea and Flood). Products wrap
    round, and so all devices give the same bits.
    """
    bits = torch.full((), _as_int64(seed + _SPLIT_MIX_STEP), dtype=torch.int64, device=device)
    for dim, (start, stop) in enumerate(zip(box.starts, box.stops, strict=True)):
        step = _as_int64(_SPLIT_MIX_STEP * math.prod(shape[dim + 1 :]))
        bits = bits.unsqueeze(-1) + torch.arange(start, stop, device=device).mul_(step)
    _xor_shift(bits, 30).mul_(_as_int64(0xBF58476D1CE4E5B9))
    _xor_shift(bits, 27).mul_(_as_int64(0x94D049BB133111EB))
    return _xor_shift(bits, 31)


def _xor_shift(bits: Tensor, shift: int) -> Tensor:
    """Does `bits ^= bits >> shift` as for unsigned numbers. The mask removes the copies of the sign."""
    return bits.bitwise_xor_((bits >> shift).bitwise_and_(2 ** (64 - shift) - 1))


def _as_int64(number: int) -> int:
    """Returns the signed number that has the same low 64 bits."""
    return (number + 2**63) % 2**64 - 2**63


def _box_muller(bits: Tensor) -> Tensor:
    """Returns standard normal values in fp32. The low 32 bits give the radius, and the high 32 the angle."""
    # Devices differ in the last bit of a logarithm or a cosine. In fp64 that bit almost never reaches the result.
    radius = (bits & (2**32 - 1)).double().add_(0.5).mul_(2**-32).log_().mul_(-2).sqrt_()
    return radius.mul_((bits >> 32).double().mul_(math.pi * 2**-31).cos_()).float()


def _chunks(box: Box, most: int) -> Iterator[Box]:
    """Cuts a box into boxes of at most `most` elements."""
    if box.numel <= most:
        yield box
        return
    dim, size = next((dim, size) for dim, size in enumerate(box.shape) if size > 1)
    step = max(most // (box.numel // size), 1)
    for start in range(0, size, step):
        yield from _chunks(box.narrow(dim, range(start, min(start + step, size))), most)


def _numpy_normal(seed: int, part: Slice) -> Tensor:
    tensor, box = part.tensor, part.box
    values = np.empty(box.shape, np.float32)
    edges = [range(start - start % _TILE, stop, _TILE) for start, stop in zip(box.starts, box.stops, strict=True)]
    for corner in itertools.product(*edges):
        tile = Box(corner, tuple(min(_TILE, size - at) for size, at in zip(tensor.shape, corner, strict=True)))
        stream = np.random.Generator(np.random.PCG64(derive_seed(seed, tensor.name, *corner)))
        shared = tile.overlap(box)
        assert shared is not None
        values[shared.within(box)] = stream.standard_normal(tile.shape, np.float32)[shared.within(tile)]
    return torch.from_numpy(values)
