"""Casts to FP8, which are plain PyTorch so that Inductor fuses them, and the matmul of their results."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_lite.utils.errors import UserError

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
ALIGNMENT = 16  # of both sides of a weight, in elements
# Keeps a row of zeros from being divided by zero. It lies far below any gradient, and its scale is a normal fp32.
SMALLEST_MAXIMUM = 2.0**-60
_LARGEST_EXPONENT = {E4M3: 8, E5M2: 15}  # each format ends at 1.75 times this power of two
_EXPONENT_BITS, _QUARTER_OF_MANTISSA = 0x7F800000, 0x200000  # of an fp32
_OLDEST_GPU = (8, 9)


class Fp8Matrix(NamedTuple):
    """The matrix `values * scales`. The dimension that a matmul sums over is the last, and is contiguous."""

    values: Tensor  # [rows, depth]
    scales: Tensor  # fp32: [rows, 1], or a scalar for the whole matrix

    def rows(self, rows: slice) -> "Fp8Matrix":
        if self.scales.ndim == 0:
            return Fp8Matrix(self.values[rows], self.scales)
        scales = self.scales[rows]
        # A GPU loads the scales 16 bytes at a time.
        return Fp8Matrix(self.values[rows], scales.clone() if scales.storage_offset() % 4 else scales)

    def transposed(self) -> "Fp8Matrix":
        """Copies a matrix that has one scale, so that a matmul sums over its rows."""
        return Fp8Matrix(self.values.t().contiguous(), self.scales)


def padded(matrix: Tensor, pads_rows: bool = False) -> Tensor:
    """Appends zeros to each row up to the alignment, and with `pads_rows` also rows of zeros."""
    columns, rows = -matrix.shape[1] % ALIGNMENT, -matrix.shape[0] % ALIGNMENT if pads_rows else 0
    return F.pad(matrix, (0, columns, 0, rows)) if columns or rows else matrix


def maxima(matrix: Tensor, is_rowwise: bool) -> Tensor:
    """Returns the largest magnitude in fp32: of each row as [rows, 1], or else of all as a scalar."""
    magnitudes = matrix.abs()
    return (magnitudes.amax(1, keepdim=True) if is_rowwise else magnitudes.amax()).float()


def quantise(matrix: Tensor, largest: Tensor, dtype: torch.dtype) -> Fp8Matrix:
    """Scales by the least power of two that brings `largest` within the format's range, and rounds.

    Such a division is exact. So noise in a maximum moves no value, apart from those that the format barely reaches.
    """
    # Mantissas above 1.75 carry into the exponent. Unlike log2, this is exact on every device, and keeps infinity.
    bits = largest.clamp(min=SMALLEST_MAXIMUM).view(torch.int32)
    powers = ((bits + (_QUARTER_OF_MANTISSA - 1)) & _EXPONENT_BITS).view(torch.float32)
    scales = powers * 2.0 ** -_LARGEST_EXPONENT[dtype]
    return Fp8Matrix((matrix.float() / scales).to(dtype, memory_format=torch.contiguous_format), scales)


def scaled_matmul(left: Fp8Matrix, right: Fp8Matrix, out: Tensor, *, fast_accumulation: bool = False) -> Tensor:
    """Writes left @ right.T to `out`. With `fast_accumulation` the sums stay in the tensor cores' shorter registers."""
    if len(out) == 0:  # under sequence parallelism, a rank may hold only padding
        return out
    _require_gpu_rules(left, right, out)
    return torch._scaled_mm(
        left.values,
        right.values.t(),
        left.scales,
        right.scales.view(1, -1) if right.scales.ndim else right.scales,
        out_dtype=out.dtype,
        use_fast_accum=fast_accumulation,
        out=out,
    )


def add_scaled_product(left: Fp8Matrix, right: Fp8Matrix, out: Tensor, *, accumulate: bool) -> Tensor:
    """Writes left @ right.T to `out`, or adds it, without the columns that only pad `right`."""
    is_aligned = out.shape[1] == len(right.values) and out.storage_offset() * out.itemsize % 16 == 0
    if is_aligned and not accumulate:
        return scaled_matmul(left, right, out)
    product = scaled_matmul(left, right, out.new_empty(len(out), len(right.values)))[:, : out.shape[1]]
    return out.add_(product) if accumulate else out.copy_(product)


def require_fp8_device(device_type: str | None) -> None:
    if device_type == "cuda" and (found := torch.cuda.get_device_capability()) < _OLDEST_GPU:
        raise UserError(
            f"--fp8-format needs a GPU of compute capability 8.9 or later, such as an L40S or an H100. This "
            f"{torch.cuda.get_device_name()} has {found[0]}.{found[1]}, so leave the flag out."
        )


def _require_gpu_rules(left: Fp8Matrix, right: Fp8Matrix, out: Tensor) -> None:
    """Holds every device to CUDA's rules, as the CPU's kernel takes much that a GPU refuses."""
    (rows, depth), columns = left.values.shape, len(right.values)
    scale_shapes = left.scales.shape, right.scales.shape
    rules = {
        f"sides that are multiples of {ALIGNMENT}": depth % ALIGNMENT == 0 and columns % ALIGNMENT == 0,
        "E4M3 or E5M2 times E4M3": left.values.dtype in (E4M3, E5M2) and right.values.dtype == E4M3,
        "fp32 scales": left.scales.dtype == right.scales.dtype == torch.float32,
        "one scale for each row of both operands, or one for each operand": scale_shapes
        in (((rows, 1), (columns, 1)), ((), ())),
        "contiguous tensors": all(tensor.is_contiguous() for tensor in (*left, *right, out)),
        "tensors that start at a multiple of 16 bytes": all(
            tensor.storage_offset() * tensor.itemsize % 16 == 0 for tensor in (*left, *right, out)
        ),
        "a result of its own shape": out.shape == (rows, columns),
        # The CPU may give fp32 with any scales, which shows faults that bf16 would hide.
        "a bf16 result, or fp32 with one scale for each operand": out.dtype == torch.bfloat16
        or (out.dtype == torch.float32 and (out.is_cpu or left.scales.ndim == 0)),
    }
    if broken := [rule for rule, holds in rules.items() if not holds]:
        raise ValueError(f"An FP8 matmul of [{rows}, {depth}] by [{depth}, {columns}] needs {' and '.join(broken)}.")
