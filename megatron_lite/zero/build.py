"""Chooses the ZeRO engine that the settings ask for."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from megatron_lite.config.deepspeed_json import zero_section
from megatron_lite.config.layout import ComputeConfig, LayoutConfig
from megatron_lite.distributed.mesh import Mesh
from megatron_lite.optim.optimizer import OptimizerFactory
from megatron_lite.sharding.main_grad import WeightGradStore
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
    new_optimizer: OptimizerFactory,
) -> ZeroEngine[Any]:
    """Gives the blocks' parameters their memory. `like` has the dtype and the device that they compute in."""
    plans = plan_buckets(blocks_by_stage, mesh)
    store = WeightGradStore(copy_operands=bool(compute.compile))
    in_bf16 = compute.grad_reduce_in_bf16 and mesh.dp_cp.size > 1
    options = NativeOptions(layout.zero_stage, layout.offload, in_bf16)
    frozen = [NativeBucket(plan, options, like, store) for plan in plans if plan.is_frozen]
    trained = [plan for plan in plans if not plan.is_frozen]
    buffers = SavedBuffers(blocks_by_stage[mesh.pp.rank].values(), is_first_replica=mesh.stage.rank == 0)
    if layout.deepspeed and trained:
        return DeepSpeedEngine(trained, frozen, buffers, like, store, new_optimizer, zero_section(layout), in_bf16)
    buckets = [NativeBucket(plan, options, like, store) for plan in trained]
    return NativeEngine(buckets, frozen, buffers, like.device, store, new_optimizer, in_bf16)
