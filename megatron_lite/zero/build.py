"""Chooses the ZeRO engine that the settings ask for."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from megatron_lite.config.deepspeed_json import zero_section
from megatron_lite.config.layout import ComputeConfig, LayoutConfig
from megatron_lite.config.optimizer import OptimizerConfig
from megatron_lite.distributed.device import compute_capability
from megatron_lite.distributed.mesh import Mesh
from megatron_lite.optim.group_options import group_options
from megatron_lite.optim.optimizer import Optimizer
from megatron_lite.optim.registry import optimizer_factory
from megatron_lite.sharding.main_grad import WeightGradStore
from megatron_lite.utils.errors import require
from megatron_lite.zero.buffers import SavedBuffers
from megatron_lite.zero.deepspeed_engine import DeepSpeedEngine
from megatron_lite.zero.engine import ZeroEngine
from megatron_lite.zero.grouping import plan_buckets
from megatron_lite.zero.native_engine import NativeBucket, NativeEngine, NativeOptions


def build_zero_engine(
    blocks_by_stage: Sequence[Mapping[int, nn.Module]],
    mesh: Mesh,
    like: Tensor,
    layout: LayoutConfig,
    compute: ComputeConfig,
    config: OptimizerConfig,
    optimizer: type[Optimizer],
) -> ZeroEngine[Any]:
    """Gives the blocks' parameters their memory. `like` has the dtype and the device that they compute in."""
    plans = plan_buckets(blocks_by_stage, mesh)
    new_optimizer = optimizer_factory(optimizer, config, compute, layout.offload)
    groups = group_options((block for blocks in blocks_by_stage for block in blocks.values()), config, optimizer)
    store = WeightGradStore(copy_operands=bool(compute.compile))
    in_bf16 = compute.grad_reduce_in_bf16 and mesh.dp_cp.size > 1
    options = NativeOptions(layout.zero_stage, layout.offload, in_bf16)
    frozen = [NativeBucket(plan, options, like, store) for plan in plans if plan.is_frozen]
    trained = [plan for plan in plans if not plan.is_frozen]
    if trained:
        _require_fp32_wgrads(like)
    buffers = SavedBuffers(blocks_by_stage[mesh.pp.rank].values(), is_first_replica=mesh.stage.rank == 0)
    if layout.deepspeed and trained:
        zero = zero_section(layout)
        return DeepSpeedEngine(trained, frozen, buffers, mesh, like, store, new_optimizer, groups, zero, in_bf16)
    buckets = [NativeBucket(plan, options, like, store) for plan in trained]
    return NativeEngine(buckets, frozen, buffers, mesh, store, new_optimizer, groups, in_bf16)


def _require_fp32_wgrads(like: Tensor) -> None:
    """Refuses a GPU that has no matmul from the compute precision into the fp32 main gradients."""
    require(
        like.is_cpu or like.dtype != torch.bfloat16 or compute_capability(like.device) >= 8,
        "Training in bf16, the default on a GPU, needs compute capability 8.0 or later, as an A100 has. This GPU is "
        "older, so use --fp16 or --fp32.",
    )
