"""Operators that torch.compile does not look into.

Inside them the same eager code runs whether or not the block is compiled, so it may overlap collectives with compute,
write into gradient buffers and defer work. The compiler fuses what lies between them. An operator can take only tensors
and numbers, so it finds its module through a ticket: a tensor, as a number would be compiled in and each layer would
need a graph of its own.
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

_holders: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
# torch.library.custom_op would import the whole compiler on its first call, also in runs that compile nothing.
_library = torch.library.Library("megatron_lite", "DEF")


def issue_ticket(module: nn.Module) -> Tensor:
    _holders[id(module)] = module
    return torch.tensor([id(module)], device="cpu")


def ticket_holder(ticket: Tensor) -> Any:
    return _holders[int(ticket)]


def define_operator(schema: str, run: Callable[..., Any], shapes: Callable[..., Any]) -> None:
    """It becomes torch.ops.megatron_lite.NAME. `shapes` returns empty tensors that are laid out like `run`'s."""
    name = _library.define(schema)
    _library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"megatron_lite::{name}", shapes, lib=_library)
