"""Custom operators, which torch.compile does not look into.

Inside one, the same eager code runs whether or not the block is compiled, so it may overlap collectives with compute,
write into main gradients and defer work. The compiler fuses what lies between them. An operator takes only tensors and
numbers, so it finds its module through a handle. The handle is a tensor, as a number would be compiled in and each
layer would need a graph of its own.
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

SAVED_IN_SELECTIVE: list[Any] = []  # the operators whose results selective recomputation keeps

_modules: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
# torch.library.custom_op would import the whole compiler on its first call, also in runs that compile nothing.
_library = torch.library.Library("megatron_lite", "DEF")


def register_module(module: nn.Module) -> Tensor:
    """Returns the handle by which an operator finds this module."""
    _modules[id(module)] = module
    return torch.tensor([id(module)], device="cpu")


def lookup_module(handle: Tensor) -> Any:
    return _modules[int(handle)]


def define_op(
    schema: str, run: Callable[..., Any], shapes: Callable[..., Any], *, save_in_selective: bool = False
) -> None:
    """Defines torch.ops.megatron_lite.NAME. `shapes` returns empty tensors that are laid out like `run`'s."""
    name = _library.define(schema)
    _library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"megatron_lite::{name}", shapes, lib=_library)
    if save_in_selective:
        SAVED_IN_SELECTIVE.append(getattr(torch.ops.megatron_lite, name).default)
