"""Randomness as a function of names and positions, so that no generator's state is ever shared or saved."""

import torch
from torch import Tensor

_LOW_32 = 2**32 - 1


def scramble(values: Tensor) -> Tensor:
    """Hashes the low 32 bits of each int64 into 32 new ones. No product overflows, so all devices agree."""
    values = values & _LOW_32
    for odd in (0x6B43A9B5, 0x52DCE729):
        values = ((values ^ (values >> 16)) * odd) & _LOW_32
    return values ^ (values >> 15)


def dropout(hidden: Tensor, rate: float, row_keys: Tensor) -> Tensor:
    """Dropout on [rows, width], where a row's mask follows from its key alone, whichever rank holds that row."""
    offsets = scramble(row_keys)[:, None]
    slopes = (scramble(offsets + 1) >> 2) | 1
    columns = scramble(torch.arange(1, hidden.shape[1] + 1, device=hidden.device))
    kept = ((slopes * columns + offsets) & _LOW_32) >= int(rate * 2**32)
    return hidden * kept * (1 / (1 - rate))


def seed_kernels(device: torch.device, seed: int) -> None:
    """For fused kernels that can only draw from PyTorch's own generator."""
    generator = torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
    generator.manual_seed(seed)
