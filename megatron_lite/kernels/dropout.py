"""Dropout whose masks are hashes of keys and positions, so that no generator's state is ever shared or saved."""

from typing import Any

import torch
from torch import Tensor

_LOW_32 = 2**32 - 1


def hash32(values: Tensor) -> Tensor:
    """Hashes the low 32 bits of each int64 into 32 new ones. No product overflows, so all devices agree."""
    values = values & _LOW_32
    for odd in (0x6B43A9B5, 0x52DCE729):
        values = ((values ^ (values >> 16)) * odd) & _LOW_32
    values = values ^ (values >> 15)
    # Inductor stores what as_strided views. Inlined, nested hashes grow eightfold each, and compile for many minutes.
    return values.as_strided(values.shape, values.stride())


def dropout(hidden: Tensor, rate: float, row_keys: Tensor, first_column: int = 0) -> Tensor:
    """Applies dropout to [rows, width]. A row's mask follows from its key alone, whichever rank holds that row."""
    offsets = hash32(row_keys)[:, None]
    slopes = (hash32(offsets + 1) >> 2) | 1
    columns = hash32(torch.arange(first_column + 1, first_column + hidden.shape[1] + 1, device=hidden.device))
    # In int32, which wraps round, and in place: uncompiled, each pass over the whole tensor counts.
    draws = (slopes.int() * columns.int()).add_((offsets - 2**31).int())
    return _Masked.apply(hidden, draws.ge_(int(rate * 2**32) - 2**31).to(torch.uint8), 1 / (1 - rate))


class _Masked(torch.autograd.Function):
    """Applies a dropout mask. It saves one byte for each element, and avoids the CPU's slow products with bool."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, is_kept: Tensor, scale: float) -> Tensor:
        ctx.save_for_backward(is_kept)
        ctx.scale = scale
        return (is_kept.to(hidden.dtype) * hidden).mul_(scale)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return ctx.saved_tensors[0].to(grad.dtype).mul_(grad).mul_(ctx.scale), None, None


def seed_kernels(device: torch.device, seed: int) -> None:
    """Seeds PyTorch's own generator, for the fused kernels that can draw only from that."""
    generator = torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
    generator.manual_seed(seed)
