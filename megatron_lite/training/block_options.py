"""Recomputation, compilation and choice of kernels, applied to a block from outside: model code knows of none."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from megatron_lite.config.layout import ComputeConfig, LayoutConfig
from megatron_lite.expert_parallel.experts import ParallelExperts
from megatron_lite.kernels.apex import apex_rms_norm
from megatron_lite.kernels.custom_op import SAVED_IN_SELECTIVE
from megatron_lite.layers.micro_batch import BlockOutputs, MicroBatch
from megatron_lite.layers.norm import RMSNorm
from megatron_lite.pipeline.partition import Partition, recompute_mode
from megatron_lite.pipeline.stage import Activations, Block
from megatron_lite.tensor_parallel.group import TensorParallelGroup
from megatron_lite.tensor_parallel.head import VocabParallelHead
from megatron_lite.training.fp8 import fp8_layers, use_fp8

_ATTENTION_OPS = [
    getattr(torch.ops.aten, f"_scaled_dot_product_{kernel}").default
    for kernel in ("flash_attention", "cudnn_attention", "efficient_attention", "flash_attention_for_cpu")
]


def _selective_contexts() -> Any:
    """Keeps the results of matmuls, attention and collectives, so that recomputation repeats none of them."""
    return create_selective_checkpoint_contexts([*SAVED_IN_SELECTIVE, *_ATTENTION_OPS, torch.ops.aten.topk.default])


def _routing_contexts() -> Any:
    """Keeps a router's choices, which other rounding in the recomputation could flip."""
    return create_selective_checkpoint_contexts([torch.ops.aten.topk.default])


def prepare_block(
    module: nn.Module,
    index: int,
    partition: Partition,
    layout: LayoutConfig,
    compute: ComputeConfig,
    group: TensorParallelGroup,
) -> Block:
    for part in module.modules():
        if compute.compile and isinstance(part, VocabParallelHead | ParallelExperts):
            part.uses_triton = True
        if not layout.ep_comm_overlap and isinstance(part, ParallelExperts):
            part.chunk_count = 1
        if compute.use_apex and isinstance(part, RMSNorm):
            part.kernel = apex_rms_norm
    if not partition.blocks[index].is_layer:
        return module
    if index in fp8_layers(partition.blocks, compute):
        use_fp8(module, compute, group)
    mode = recompute_mode(index, partition, compute)
    for name, child in list(module.named_children()):
        if compute.mlp_chunk_size and name == "mlp":
            setattr(module, name, _InChunks(child, group.local_tokens(compute.mlp_chunk_size)))
        elif mode and name.endswith(mode):  # "attention" and "mlp" name a layer's children
            setattr(module, name, _Recomputed(child))
    if mode in ("full", "selective"):
        module = _Recomputed(module, selective=mode == "selective")
    if not compute.compile:
        return module
    is_in_parts = bool(compute.mlp_chunk_size) or mode in ("attention", "mlp") or _has_experts(module)
    return _compiled(module, keeps_order=is_in_parts or group.size > 1)


def _has_experts(module: nn.Module) -> bool:
    return any(isinstance(part, ParallelExperts) for part in module.modules())


def _compiled(module: nn.Module, keeps_order: bool) -> Block:
    # The module is an argument, so all layers of one kind share a graph. Kinds and modes make more than the usual 8.
    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, 256)
    # Or a graph that recomputes dropout gets generators of its own, which --seed does not reach.
    torch._functorch.config.graphsafe_rng_functionalization = False
    # Inductor overwrites a "donated" saved tensor in backward, even if a saved view of it is still to be read.
    torch._functorch.config.donated_buffer = False
    # Inductor would order independent collectives by each rank's own sizes, but all ranks must keep one order.
    options: dict[str, Any] = {"reorder_for_peak_memory": False} if keeps_order else {}
    compiled = torch.compile(_call, fullgraph=True, options=options)
    # On a GPU, mix-order reduction guards on the number of rows, and would compile again as that grows.
    for_any_length = torch.compile(_call, fullgraph=True, options=options | {"triton.mix_order_reduction": False})

    def run(batch: MicroBatch, *activations: Tensor) -> BlockOutputs:
        if batch.cache is not None:  # generation changes its shapes and its cache with every token
            return module(batch, *activations)
        if batch.lengths_vary:
            _mark_lengths_dynamic(batch, activations)
            return for_any_length(module, batch, *activations)
        return compiled(module, batch, *activations)

    return run


def _mark_lengths_dynamic(batch: MicroBatch, activations: Activations) -> None:
    """Makes the first graph serve every length, so that no later step stalls to compile another."""
    for tensor in activations:
        torch._dynamo.maybe_mark_dynamic(tensor, 0)
    for tensor, dim in batch.length_dims():
        torch._dynamo.maybe_mark_dynamic(tensor, dim)


def _call(module: nn.Module, batch: MicroBatch, *activations: Tensor) -> BlockOutputs:
    return module(batch, *activations)


class _Recomputed(nn.Module):
    def __init__(self, inner: nn.Module, selective: bool = False) -> None:
        super().__init__()
        self.inner, self.selective, self.has_experts = inner, selective, _has_experts(inner)

    def forward(self, *arguments: Any) -> Any:
        if not torch.is_grad_enabled():
            return self.inner(*arguments)
        if self.selective:
            return checkpoint(self.inner, *arguments, use_reentrant=False, context_fn=_selective_contexts)
        if self.has_experts:
            return checkpoint(self.inner, *arguments, use_reentrant=False, context_fn=_routing_contexts)
        return checkpoint(self.inner, *arguments, use_reentrant=False)


class _InChunks(nn.Module):
    """Runs a module that treats each row alone in chunks, so that its wide activations exist for one at a time."""

    def __init__(self, inner: nn.Module, rows: int) -> None:
        super().__init__()
        self.inner, self.rows = _Recomputed(inner), rows

    def forward(self, *inputs: Tensor) -> Tensor:
        chunks = zip(*(tensor.split(self.rows) for tensor in inputs), strict=True)
        return torch.cat([self.inner(*chunk) for chunk in chunks])
