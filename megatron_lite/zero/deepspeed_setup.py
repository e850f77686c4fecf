"""Starting DeepSpeed's engine so that it sees only a data-parallel group and a few flat parameters."""

import logging
import os
import warnings
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor, nn

from megatron_lite.config.layout import ComputeConfig
from megatron_lite.distributed.mesh import Group
from megatron_lite.utils.errors import require
from megatron_lite.utils.machine import require_extra


def require_deepspeed(compute: ComputeConfig) -> None:
    without = "Or drop the flag: the native engine computes the same, and reads --deepspeed-config too."
    require_extra("deepspeed", "deepspeed", "--deepspeed", without)
    if compute.precision == "fp16" and compute.device == "cpu":
        require(
            _import_deepspeed("cpu").get_accelerator().is_fp16_supported(),
            "DeepSpeed does not support fp16 on this CPU. Use --bf16 or --fp32, or drop --deepspeed.",
        )


def start_deepspeed(
    shapes: Sequence[Sequence[int]],
    group: Group,
    like: Tensor,
    zero: Mapping[str, Any],
    reduce_in_bf16: bool,
    new_optimizer: Any,
) -> tuple[Any, list[list[Any]]]:
    """`shapes` lists the sizes of each parameter group's parameters. Returns the engine and those parameters."""
    deepspeed = _import_deepspeed("cuda" if like.is_cuda else "cpu")
    if not dist.is_initialized():
        dist.init_process_group("nccl" if like.is_cuda else "gloo", store=dist.HashStore(), rank=0, world_size=1)
    os.environ.update(RANK=str(dist.get_rank()), WORLD_SIZE=str(dist.get_world_size()))
    os.environ["LOCAL_RANK"] = str(like.device.index or 0)
    deepspeed.init_distributed(dist.get_backend(), auto_mpi_discovery=False, dist_init_required=False)
    alone = dist.new_group([dist.get_rank()], use_local_synchronization=True)
    groups = _Groups(group.process_group or alone, alone)
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_clipping": 0.0,  # the norm, clipping and loss scaling are ours
        "fp16": {"enabled": like.dtype == torch.float16, "loss_scale": 1.0},
        "bf16": {"enabled": like.dtype == torch.bfloat16},
        "communication_data_type": "bf16" if reduce_in_bf16 else "fp32",
        # Below stage 2 our own fp32 buffers accumulate, and DeepSpeed gets the step's sum.
        "data_types": {"grad_accum_dtype": "fp32"} if zero["stage"] >= 2 else {},
        "zero_optimization": dict(zero),
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
    }
    sharding = nullcontext()
    if zero["stage"] == 3:
        sharding = deepspeed.zero.Init(data_parallel_group=groups.replicas, config_dict_or_path=config, mpu=groups)
    module = nn.ModuleList()
    with sharding:  # each module is sharded as soon as it is built
        for sizes in shapes:
            module.append(_Flat(sizes, like))
    parameters = [list(flat.parameters()) for flat in module]
    optimizer = new_optimizer([{"params": list(own), "number": number} for number, own in enumerate(parameters)])
    # Stage 3 would wait for the whole world, in which a pipeline rank with only frozen weights never gets here.
    with mock.patch.object(deepspeed.comm, "barrier", partial(deepspeed.comm.barrier, group=groups.replicas)):
        return deepspeed.initialize(model=module, optimizer=optimizer, mpu=groups, config=config)[0], parameters


def _import_deepspeed(device: str) -> Any:
    os.environ["DS_ACCELERATOR"] = device
    import deepspeed

    deepspeed.utils.logger.setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", ".*torch.distributed.* is deprecated", FutureWarning)  # of its calls, not ours
    # It would spend 40 s compiling this operator, which only its inference code calls.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    return deepspeed


class _Flat(nn.Module):
    def __init__(self, sizes: Sequence[int], like: Tensor) -> None:
        super().__init__()
        for number, size in enumerate(sizes):
            self.register_parameter(f"part{number}", nn.Parameter(like.new_zeros(size)))


@dataclass(frozen=True)
class _Groups:
    """What DeepSpeed calls an mpu. It is told of no model parallelism, as all that spans it is ours."""

    replicas: Any
    alone: Any

    def get_data_parallel_group(self) -> Any:
        return self.replicas

    def get_data_parallel_world_size(self) -> int:
        return dist.get_world_size(self.replicas)

    def get_data_parallel_rank(self) -> int:
        return dist.get_rank(self.replicas)

    def get_model_parallel_group(self) -> Any:
        return self.alone

    def get_model_parallel_world_size(self) -> int:
        return 1

    def get_model_parallel_rank(self) -> int:
        return 0
