"""Reads DeepSeek's FP8 and gpt-oss's MXFP4 weights as fp32, a box at a time."""

import json
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from megatron_lite.checkpoint.stored_tensors import StoredTensor, runs_of_rows
from megatron_lite.sharding.boxes import Box
from megatron_lite.utils.errors import UserError, require

_MX_BLOCK = 32  # values that share a scale, two in a byte
_E2M1_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # by the low three bits; the fourth is the sign
_E8M0_BIAS = 127


class Quantisation(ABC):
    """A way to store a tensor as narrow values and their scales."""

    title: ClassVar[str]

    @abstractmethod
    def dequantised(
        self, tensors: Mapping[str, StoredTensor], dtypes: Mapping[str, str]
    ) -> Iterator[tuple[str, StoredTensor, tuple[str, str]]]:
        """Yields the name of each quantised tensor, the tensor, and the names of its values and its scales."""


def read_quantisation(stored: Mapping[str, Any]) -> Quantisation | None:
    """Reads the quantization_config of a config.json."""
    settings = stored.get("quantization_config")
    if not settings:
        return None
    method = settings.get("quant_method") if isinstance(settings, dict) else None
    if method == "mxfp4":
        return _Mxfp4()
    require(
        method == "fp8",
        f"quantization_config has the quant_method {json.dumps(method)}, which is not supported, only fp8 and mxfp4. "
        "Use unquantised weights.",
    )
    for key, usual in {"activation_scheme": "dynamic", "fmt": "e4m3", "expert_dtype": "fp8"}.items():
        value = settings.get(key) or usual
        require(value == usual, f"{key} in quantization_config is {json.dumps(value)}. Only {usual} is supported.")
    block = settings.get("weight_block_size", [128, 128])
    require(
        isinstance(block, list) and len(block) == 2 and all(type(size) is int and size > 0 for size in block),
        f"weight_block_size in quantization_config is {json.dumps(block)}, but must be two whole numbers above 0.",
    )
    return _Fp8((block[0], block[1]))


@dataclass(frozen=True)
class _Fp8(Quantisation):
    """`X` is E4M3, and `X_scale_inv` has a factor for each block of its last two dimensions."""

    title = "FP8"
    block: tuple[int, int]

    def dequantised(
        self, tensors: Mapping[str, StoredTensor], dtypes: Mapping[str, str]
    ) -> Iterator[tuple[str, StoredTensor, tuple[str, str]]]:
        for name, values in tensors.items():
            if dtypes[name] != "e4m3":
                continue
            require(len(values.shape) >= 2, f"{name} is in FP8, but is no matrix.")
            block = (*[1] * (len(values.shape) - 2), *self.block)
            grid = tuple(math.ceil(size / side) for size, side in zip(values.shape, block, strict=True))
            scales = _scales(tensors, dtypes, f"{name}_scale_inv", grid, ("fp32", "bf16", "fp16"))
            yield name, _Fp8Tensor(values.shape, (), values, scales, block), (name, f"{name}_scale_inv")


@dataclass(frozen=True)
class _Fp8Tensor(StoredTensor):
    narrow: StoredTensor
    scales: StoredTensor
    block: tuple[int, ...]  # a side for each dimension; the last block of each may be cut short

    def read_box(self, box: Box) -> Iterator[tuple[Box, Tensor]]:
        for some in runs_of_rows(box):
            blocks = [
                torch.arange(*span) // side for *span, side in zip(some.starts, some.stops, self.block, strict=True)
            ]
            grid = Box(tuple(int(each[0]) for each in blocks), tuple(int(each[-1] - each[0]) + 1 for each in blocks))
            scales = self.scales.values(grid).float()
            for dim in reversed(range(len(blocks))):  # the last first, while the table is still small
                scales = scales.index_select(dim, blocks[dim] - grid.starts[dim])
            yield some, scales.mul_(self.narrow.values(some).float())


class _Mxfp4(Quantisation):
    """Stacked experts `X` [experts, in, out] are `X_blocks` [experts, out, in / 32, 16] and `X_scales`, all bytes."""

    title = "MXFP4"

    def dequantised(
        self, tensors: Mapping[str, StoredTensor], dtypes: Mapping[str, str]
    ) -> Iterator[tuple[str, StoredTensor, tuple[str, str]]]:
        for key, blocks in tensors.items():
            if not (key.endswith("_blocks") and dtypes[key] == "bytes"):
                continue
            require(
                blocks.shape[3:] == (_MX_BLOCK // 2,),
                f"{key} has the shape {list(blocks.shape)}, but MXFP4's is [experts, rows, blocks, {_MX_BLOCK // 2}].",
            )
            name, (experts, rows, count, _) = key.removesuffix("_blocks"), blocks.shape
            scales = _scales(tensors, dtypes, f"{name}_scales", blocks.shape[:3], ("bytes",))
            yield name, _Mxfp4Tensor((experts, count * _MX_BLOCK, rows), (), blocks, scales), (key, f"{name}_scales")


@dataclass(frozen=True)
class _Mxfp4Tensor(StoredTensor):
    blocks: StoredTensor
    scales: StoredTensor

    def read_box(self, box: Box) -> Iterator[tuple[Box, Tensor]]:
        table = torch.tensor([*_E2M1_MAGNITUDES, *(-each for each in _E2M1_MAGNITUDES)])
        for some in runs_of_rows(box):
            (expert, column, row), (experts, columns, rows) = some.starts, some.shape
            first, skipped = divmod(column, _MX_BLOCK)
            grid = Box((expert, row, first), (experts, rows, math.ceil((skipped + columns) / _MX_BLOCK)))
            packed = self.blocks.values(Box((*grid.starts, 0), (*grid.shape, _MX_BLOCK // 2)))
            codes = torch.stack([packed & 0xF, packed >> 4], dim=-1).flatten(-2)  # the low half of a byte comes first
            values = table[codes.int()] * (self.scales.values(grid).float() - _E8M0_BIAS).exp2()[..., None]
            yield some, values.flatten(-2)[..., skipped : skipped + columns].mT


def _scales(
    tensors: Mapping[str, StoredTensor],
    dtypes: Mapping[str, str],
    name: str,
    shape: tuple[int, ...],
    allowed: tuple[str, ...],
) -> StoredTensor:
    if name not in tensors:
        raise UserError(f"The weight files lack {name}, the scales of a quantised tensor.")
    require(dtypes[name] in allowed, f"{name} has the type {dtypes[name]}, but must have {' or '.join(allowed)}.")
    require(
        tensors[name].shape == shape,
        f"{name} has the shape {list(tensors[name].shape)}, but its tensor and quantization_config give {list(shape)}.",
    )
    return tensors[name]
