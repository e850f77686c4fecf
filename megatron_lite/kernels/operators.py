"""Our Triton kernels as PyTorch operators, so that a profile names them and a rehearsal can count them."""

import importlib
from collections.abc import Callable
from typing import Any

import torch

NAMESPACE = "megatron_lite_kernels"
_library = torch.library.Library(NAMESPACE, "DEF")


def launch_options(warps: int) -> dict[str, Any]:
    """Returns a kernel's options. Triton 3.9 warns unless they ask for fused multiply-adds, and 3.10 drops those."""
    return {"num_warps": warps, "enable_fp_fusion": True}


def define_kernel(schema: str, module: str) -> Callable[..., None]:
    """Defines an operator that writes into its arguments.

    The function that launches it has the same name, in `module` of this package.
    """
    name = _library.define(schema)

    def launch(*arguments: Any) -> None:
        # Imported here, as PyTorch's CPU builds come without Triton.
        getattr(importlib.import_module(f"megatron_lite.kernels.{module}"), name)(*arguments)

    for device in ("CUDA", "CPU"):  # on the CPU it needs Triton's interpreter
        _library.impl(name, launch, device)
    _library.impl(name, lambda *arguments: None, "Meta")
    return getattr(getattr(torch.ops, NAMESPACE), name)
