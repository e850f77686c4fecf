"""Holds operators on meta tensors to a GPU's rules, and counts what they would cost there."""

import weakref
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch._ops import OpOverload
from torch._prims import rng_prims
from torch._subclasses import FakeTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from megatron_lite.kernels.operators import NAMESPACE as KERNELS
from megatron_lite.rehearsal import costs
from megatron_lite.rehearsal.counts import Counts
from megatron_lite.rehearsal.fused_kernels import attention_backend
from megatron_lite.rehearsal.inductor import FUSED_KERNEL
from megatron_lite.rehearsal.memory import LiveMemory
from megatron_lite.utils.errors import UserError

aten = torch.ops.aten
META = torch.device("meta")
# PyTorch has no sound meta kernels for these, which only write into their arguments.
_NOT_RUN = (aten.mm.dtype_out, aten.addmm.dtype_out, aten._scaled_mm.out, aten._fused_adamw_.default)
_NO_LAUNCH = {"_unsafe_view", "lift_fresh", "resize_", "set_", "record_stream"}
_LARGEST_ON_HOST = 2**20  # elements
_INSIDE_OPERATORS = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)


class RehearsalError(UserError):
    """Something that would fail on a GPU."""


class RehearsedDevice(TorchDispatchMode):
    """While it is active, the meta device stands for a GPU. Values that the host reads from it are all ones."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.counts, self._memory = Counts(), LiveMemory()
        self._is_inside_operator = False
        self._pinned: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Lets torch.compile run under this mode, which then sees what the compiled code calls."""
        return True

    def start_counting(self) -> Counts:
        """Returns new counts, which all that follows is added to."""
        self._memory.find_resized()
        self.counts = Counts(peak_memory=self._memory.total())
        return self.counts

    def __torch_dispatch__(self, op: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op in (rng_prims.run_and_save_rng_state, rng_prims.run_with_rng_state):
            return self._with_generator_state(op, args, kwargs)
        if op.namespace == "megatron_lite":
            return self._look_inside(op, args, kwargs)
        if self._is_inside_operator and op._can_decompose():  # autograd's layer would have done that, but is off here
            with self:
                return op.decompose(*args, **kwargs)
        if op is FUSED_KERNEL:
            return self._count(*args)
        tensors = costs.tensors_in(*args, *kwargs.values())
        if any(isinstance(tensor, FakeTensor) for tensor in tensors):  # the compiler is tracing a backward pass
            return op(*args, **kwargs)
        devices = {tensor.device.type for tensor in tensors if tensor.is_meta or tensor.ndim}
        devices |= {kwargs["device"].type} if kwargs.get("device") else set()
        if "meta" not in devices:
            return self._on_host(op, args, kwargs, tensors)
        if op is aten._local_scalar_dense.default:
            self.counts.waits["reading a number"] += 1
            return torch.ones((), dtype=args[0].dtype).item()
        result = self._on_device(op, args, kwargs) if len(devices) == 1 else self._between(op, args, kwargs)
        if not op.is_view:
            for tensor in costs.tensors_in(result):
                if tensor.is_meta:
                    self._memory.add(tensor)
            self.counts.peak_memory = max(self.counts.peak_memory, self._memory.total())
        return result

    def _look_inside(self, op: OpOverload, args: Any, kwargs: Mapping[str, Any]) -> Any:
        """Runs one of our custom operators with this mode on, as PyTorch turns it off inside an operator."""
        self._is_inside_operator = True
        try:
            with self:
                return op.redispatch(_INSIDE_OPERATORS, *args, **kwargs)
        finally:
            self._is_inside_operator = False

    def _with_generator_state(self, op: Any, args: Any, kwargs: Mapping[str, Any]) -> Any:
        """Runs a random operator that compiled code recomputes, and so wraps to save or restore the generator."""
        with self:
            if op is rng_prims.run_and_save_rng_state:
                return torch.get_rng_state(), args[0](*args[1:], **kwargs)
            return args[1](*args[2:], **kwargs)

    def _on_host(self, op: OpOverload, args: Any, kwargs: Mapping[str, Any], tensors: list[Tensor]) -> Any:
        """Runs an operator on the host. Large tensors stay untouched, as offloaded state may not fit this machine."""
        if op is aten.is_pinned.default:
            return args[0].untyped_storage() in self._pinned
        if op is aten._pin_memory.default:
            pinned = torch.empty_like(args[0])
            self._pinned.add(pinned.untyped_storage())
            return pinned
        if op is aten.zeros.default and torch.Size(args[0]).numel() > _LARGEST_ON_HOST:
            return torch.empty(*args, **kwargs)
        if op.is_view or all(
            tensor.numel() <= _LARGEST_ON_HOST or not tensor.is_floating_point() for tensor in tensors
        ):
            return op(*args, **kwargs)
        if op._schema.is_mutable:
            return kwargs.get("out", args[0]) if op._schema.returns else None
        shapes_args, shapes_kwargs = tree_map_only(Tensor, lambda tensor: tensor.to(META), (args, dict(kwargs)))
        result = op(*shapes_args, **shapes_kwargs)
        return tree_map_only(Tensor, lambda shapes: torch.empty_like(shapes, device="cpu"), result)

    def _between(self, op: OpOverload, args: Any, kwargs: Mapping[str, Any]) -> Tensor:
        """Counts a copy between host and device. Only a non-blocking one with pinned memory is no wait."""
        if op is aten.copy_.default:
            target, source, is_async = args[0], args[1], any(args[2:]) or kwargs.get("non_blocking")
        elif op is aten._to_copy.default:
            source, is_async = args[0], kwargs.get("non_blocking")
            target = torch.ones(source.shape, dtype=kwargs.get("dtype") or source.dtype, device=kwargs["device"])
        elif op._opname.endswith("_like") or op._opname.startswith("new_"):  # these take only a shape or a dtype
            return op(*args, **kwargs)
        elif op._opname in ("index", "index_put", "index_put_") and args[0].is_meta:  # a GPU takes the host's indices
            self.counts.waits["a copy to the device"] += 1
            return self._on_device(op, tree_map_only(Tensor, lambda tensor: tensor.to(META), args), kwargs)
        else:
            raise RehearsalError(f"{op} gets tensors on both the GPU and the host, which a GPU refuses.")
        on_host = source if target.is_meta else target
        if not (is_async and on_host.untyped_storage() in self._pinned):
            self.counts.waits["a copy to the device" if target.is_meta else "a copy to the host"] += 1
        self.counts.sent["host"] += on_host.nbytes
        return target

    def _on_device(self, op: OpOverload, args: Any, kwargs: Mapping[str, Any]) -> Any:
        name = op._opname
        if op is aten._fused_sdp_choice.default:
            return attention_backend(args[0], mask=args[3] if len(args) > 3 else None).value
        takes_mask = name == "index" and any(index.dtype == torch.bool for index in costs.tensors_in(args[1]))
        if takes_mask or (torch.Tag.dynamic_output_shape in op.tags and name != "index"):
            raise RehearsalError(f"The shape of {op}'s result depends on values, so the host would wait for the GPU.")
        if op.namespace == KERNELS:
            _require_contiguous(op, args)
        if name in costs.MATMULS:
            self._count_matmul(name, *costs.matmul_operands(name, args))
        result = kwargs.get("out") if op in _NOT_RUN else op(*args, **kwargs)
        if op.is_view or name in costs.MATMULS or name in _NO_LAUNCH or "empty" in name:
            return result
        named = dict(zip((argument.name for argument in op._schema.arguments), args, strict=False)) | dict(kwargs)
        changed = (each.name for each in op._schema.arguments if each.alias_info and each.alias_info.is_write)
        written = costs.tensors_in(*(named.get(argument) for argument in changed))
        if op.namespace == KERNELS:
            self._count(name, costs.kernel_bytes(op, named, written))
        elif "attention" in name:
            self.counts.launches[name] += 1
            self.counts.attention_flops += costs.attention_flops(name, named)
        elif op.namespace == "c10d":
            self.counts.launches[name] += 1
        else:
            inputs = costs.tensors_in(*(value for argument, value in named.items() if argument != "out"))
            self._count(name, costs.moved_bytes(name, inputs, costs.tensors_in(result), written))
        return result

    def _count_matmul(self, name: str, left: Tensor, right: Tensor) -> None:
        if left.dtype != right.dtype and name != "_scaled_mm":  # which has its own rules
            raise RehearsalError(f"{name} multiplies {left.dtype} by {right.dtype}, which a GPU refuses.")
        flops = 2 * left.numel() * right.shape[-1]
        self.counts.launches[name] += 1
        self.counts.matmul_flops[str(left.dtype).removeprefix("torch.")] += flops
        if not (costs.is_aligned(left) and costs.is_aligned(right)):
            self.counts.misaligned_flops += flops

    def _count(self, kernel: str, moved: int) -> None:
        self.counts.launches[kernel] += 1
        self.counts.moved[kernel] += moved


def _require_contiguous(kernel: OpOverload, args: Any) -> None:
    """Refuses a strided argument of one of our Triton kernels, which know only the strides of `matrices`."""
    for argument, value in zip(kernel._schema.arguments, args, strict=True):
        if isinstance(value, Tensor) and argument.name != "matrices" and not value.is_contiguous():
            raise RehearsalError(f"The argument {argument.name} of {kernel._opname} is not contiguous.")
