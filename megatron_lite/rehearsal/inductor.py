"""An Inductor back end for the meta device. It fuses and plans memory as for Triton, and its kernels only count.

PyTorch keeps its fusion of a norm's two backward reductions for CUDA, so a real GPU moves slightly fewer bytes.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from torch._dynamo.device_interface import CpuInterface, register_interface_for_device
from torch._inductor import config, lowering
from torch._inductor.codegen.common import (
    get_device_op_overrides,
    register_backend_for_device,
    register_device_op_overrides,
)
from torch._inductor.codegen.triton import TritonKernel, TritonScheduling
from torch._inductor.codegen.wrapper import PythonWrapperCodegen
from torch._inductor.utils import get_fused_kernel_name
from torch._inductor.virtualized import V
from torch._prims import rng_prims

_library = torch.library.Library("megatron_lite_rehearsal", "DEF")
_library.impl(_library.define("fused_kernel(str name, int moved) -> ()"), lambda *_: None, "CompositeExplicitAutograd")
FUSED_KERNEL = torch.ops.megatron_lite_rehearsal.fused_kernel.default


class _CountingKernel(TritonKernel):
    def codegen_kernel(self, *arguments: Any, **options: Any) -> str:
        return ""

    def call_kernel(self, name: str, *arguments: Any, **options: Any) -> None:
        """Emits a call that counts the kernel. Its bytes are Inductor's own estimate, at the compiled shapes."""
        assert V.graph.scheduler.current_node is not None
        moved = V.graph.scheduler.current_node.get_read_write_buffers_sizes()
        V.graph.wrapper_code.writeline(f"torch.ops.{FUSED_KERNEL}({name!r}, {moved})")


class _CountingScheduling(TritonScheduling):
    kernel_type = _CountingKernel

    def define_kernel(self, source: str, node_schedule: Any, kernel: Any) -> str:
        return get_fused_kernel_name(node_schedule, "original_aten")


class _H100Interface(CpuInterface):
    @staticmethod
    def get_device_properties(device: Any = None) -> Any:
        """Returns the properties of an H100 by which Inductor splits reductions."""
        return SimpleNamespace(multi_processor_count=132, major=9, max_threads_per_multi_processor=2048)


@contextmanager
def counting_inductor() -> Iterator[None]:
    """Makes torch.compile work on meta tensors, for as long as the context lasts."""
    register_backend_for_device("meta", _CountingScheduling, PythonWrapperCodegen)
    register_device_op_overrides("meta", get_device_op_overrides("cpu"))
    register_interface_for_device("meta", _H100Interface)
    is_unsupported = lowering.unsupported_input_tensor
    with (
        # These two have no extension point: PyTorch lowers no operator on a meta tensor, and has no generator for it.
        mock.patch.object(
            lowering,
            "unsupported_input_tensor",
            lambda tensor, *rest: not tensor.is_meta and is_unsupported(tensor, *rest),
        ),
        mock.patch.object(rng_prims, "get_device", lambda *arguments: "cpu"),
        # Constant folding would drop all work whose result is a meta tensor.
        config.patch(joint_graph_constant_folding=False, fx_graph_cache=False, compile_threads=1),
        torch._functorch.config.patch(enable_autograd_cache=False),
    ):
        yield
