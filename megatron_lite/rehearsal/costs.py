"""The arithmetic and the memory traffic of single operators, from their arguments."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

MATMULS = {"mm", "addmm", "addmm_", "bmm", "baddbmm", "_scaled_mm", "_grouped_mm", "grouped_matmul", "grouped_wgrad"}
# These overwrite their first argument without reading it.
_OVERWRITING = {"copy_", "zero_", "fill_", "_foreach_zero_"}
# These touch only the indexed elements of their first argument.
_GATHERING = {"gather", "index", "index_select", "embedding"}
_SCATTERING = {"index_put_", "_index_put_impl_", "index_add_", "scatter_add_"}


def tensors_in(*values: Any) -> list[Tensor]:
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple | dict):
            found += [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]
    return found


def matmul_operands(name: str, arguments: tuple[Any, ...]) -> tuple[Tensor, Tensor]:
    left, right = arguments[1:3] if "add" in name else arguments[:2]
    return left.t() if name == "grouped_wgrad" else left, right


def is_aligned(matrix: Tensor) -> bool:
    """Returns whether each contiguous row or column starts and ends on a multiple of 16 bytes, as tensor cores need."""
    length, step = (
        (matrix.shape[-1], matrix.stride(-2)) if matrix.stride(-1) == 1 else (matrix.shape[-2], matrix.stride(-1))
    )
    return all(count * matrix.element_size() % 16 == 0 for count in (length, step, int(matrix.storage_offset())))


def attention_flops(name: str, named: Mapping[str, Any]) -> int:
    """Counts two matmuls a score in forward, and five in backward. Documents are taken to be as long as the longest."""
    query, key = named["query"], named["key"]
    keys = named["max_k"] if query.ndim == 3 else key.shape[2]  # a variable-length call has [tokens, heads, size]
    window = named.get("window_size_left")
    if window is not None and window < keys:
        keys = window * (1 - window / (2 * keys))
    elif named.get("is_causal"):
        keys /= 2
    return round((10 if "backward" in name else 4) * query.numel() * keys)


def moved_bytes(name: str, inputs: list[Tensor], outputs: list[Tensor], written: list[Tensor]) -> int:
    """Returns the bytes that an operator reads and writes. `inputs` lack `out`, and `written` change in place."""
    if name in _GATHERING:
        return _size(inputs[1:]) + 2 * _size(outputs)
    if name in _SCATTERING:  # the values are read, and as many elements are read and written
        return _size(inputs[1:]) + 2 * _size(inputs[-1:])
    if name.endswith("_like") or name.startswith("new_"):
        return _size(outputs)
    read = inputs[len(written) :] if name in _OVERWRITING else inputs
    return _size(read) + _size(written or outputs)


def kernel_bytes(operator: torch._ops.OpOverload, named: Mapping[str, Any], written: list[Tensor]) -> int:
    """Returns the bytes that one of our Triton kernels moves. It reads each input once and writes each output once."""
    only_written = ("weights",) if operator._opname == "adamw" else ("log_sums", "rivals", "out")
    return _size(tensors_in([value for name, value in named.items() if name not in only_written])) + _size(written)


def _size(tensors: list[Tensor]) -> int:
    """Returns the bytes of those tensors that are on the device. A broadcast tensor counts only once."""
    return sum(min(each.nbytes, each.untyped_storage().nbytes()) for each in tensors if each.is_meta)
