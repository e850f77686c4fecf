"""Chooses the data-parallel engine and the optimizer that the settings ask for."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from torch import Tensor, nn

from megatron_lite.config.deepspeed_json import zero_section
from megatron_lite.config.layout import ComputeConfig, LayoutConfig
from megatron_lite.config.optimizer import OptimizerConfig
from megatron_lite.distributed.groups import ParallelContext
from megatron_lite.optim.adamw import AdamW
from megatron_lite.optim.adamw_8bit import AdamW8Bit
from megatron_lite.optim.apex import ApexAdamW
from megatron_lite.optim.optimizer import NewOptimizer
from megatron_lite.optim.sgd import SGD
from megatron_lite.tensor_parallel.gradient_sink import Backlog
from megatron_lite.zero.deepspeed_engine import DeepSpeedEngine
from megatron_lite.zero.engine import Engine
from megatron_lite.zero.grouping import BucketPlan, plan_buckets
from megatron_lite.zero.native import NativeEngine
from megatron_lite.zero.native_bucket import NativeBucket, NativeOptions


def build_engine(
    blocks_by_stage: Sequence[Mapping[int, nn.Module]],
    context: ParallelContext,
    like: Tensor,
    layout: LayoutConfig,
    compute: ComputeConfig,
    optimizer: OptimizerConfig,
) -> Engine[Any]:
    """Gives the blocks' parameters their memory. `like` has the dtype and the device that they compute in."""
    plans, backlog = plan_buckets(blocks_by_stage, context), Backlog(copy_operands=bool(compute.compile))
    new_optimizer = _choose_optimizer(layout, compute, optimizer)
    in_bf16 = compute.grad_reduce_in_bf16 and context.zero.size > 1
    options = NativeOptions(layout.zero_stage, layout.offload, in_bf16)

    def native(plan: BucketPlan) -> NativeBucket:
        return NativeBucket(plan, context.zero, options, like, backlog)

    frozen, trained = [native(plan) for plan in plans if plan.is_frozen], [plan for plan in plans if not plan.is_frozen]
    if layout.deepspeed and trained:
        zero = zero_section(layout)
        return DeepSpeedEngine(trained, frozen, context.zero, like, backlog, new_optimizer, zero, in_bf16)
    return NativeEngine(list(map(native, trained)), frozen, like.device, backlog, new_optimizer)


def _choose_optimizer(layout: LayoutConfig, compute: ComputeConfig, config: OptimizerConfig) -> NewOptimizer:
    if config.optimizer == "sgd":
        return partial(SGD, config=config)
    if config.optimizer == "adam8bit":
        return partial(AdamW8Bit, config=config)
    if compute.use_apex and not layout.offload:
        return partial(ApexAdamW, config=config)
    return partial(AdamW, config=config, uses_triton=bool(compute.compile))
