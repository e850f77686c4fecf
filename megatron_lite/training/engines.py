"""Chooses the data-parallel engine and the optimizer that the settings ask for."""

from collections.abc import Mapping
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
from megatron_lite.optim.sgd import SGD
from megatron_lite.tensor_parallel.gradient_sink import Backlog
from megatron_lite.zero.deepspeed_engine import DeepSpeedEngine
from megatron_lite.zero.engine import Engine
from megatron_lite.zero.grouping import BucketPlan, plan_buckets
from megatron_lite.zero.native import NativeEngine
from megatron_lite.zero.native_bucket import NativeBucket


def build_engine(
    blocks: Mapping[int, nn.Module],
    context: ParallelContext,
    like: Tensor,
    layout: LayoutConfig,
    compute: ComputeConfig,
    optimizer: OptimizerConfig,
) -> Engine[Any]:
    """Gives the blocks' parameters their memory. `like` has the dtype and the device that they compute in."""
    plans, backlog = plan_buckets(blocks, context), Backlog(copy_operands=bool(compute.compile))
    kinds = {"adam": ApexAdamW if compute.use_apex and not layout.offload else AdamW, "adam8bit": AdamW8Bit, "sgd": SGD}
    new_optimizer = partial(kinds[optimizer.optimizer], config=optimizer)

    def native(plan: BucketPlan) -> NativeBucket:
        return NativeBucket(plan, context.zero, layout.zero_stage, like, backlog, layout.offload)

    frozen, trained = [native(plan) for plan in plans if plan.is_frozen], [plan for plan in plans if not plan.is_frozen]
    if layout.deepspeed and trained:
        return DeepSpeedEngine(trained, frozen, context.zero, like, backlog, new_optimizer, zero_section(layout))
    return NativeEngine(list(map(native, trained)), frozen, like.device, backlog, new_optimizer)
