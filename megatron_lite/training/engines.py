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
from megatron_lite.optim.apex import ApexAdamW
from megatron_lite.optim.sgd import SGD
from megatron_lite.tensor_parallel.gradient_sink import Backlog
from megatron_lite.zero.deepspeed_engine import DeepSpeedEngine
from megatron_lite.zero.engine import Engine
from megatron_lite.zero.grouping import plan_buckets
from megatron_lite.zero.native import NativeBucket, NativeEngine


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
    adam = ApexAdamW if compute.use_apex and not layout.offload else AdamW
    new_optimizer = partial(SGD if optimizer.optimizer == "sgd" else adam, config=optimizer)
    if layout.deepspeed:
        return DeepSpeedEngine(plans, context.zero, like, backlog, new_optimizer, zero_section(layout))
    buckets = [NativeBucket(plan, context.zero, layout.zero_stage, like, backlog, layout.offload) for plan in plans]
    return NativeEngine(buckets, like.device, backlog, new_optimizer)
