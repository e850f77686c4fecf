"""The optimizers that --optimizer can name."""

from functools import partial

import torch

from megatron_lite.config.layout import ComputeConfig
from megatron_lite.config.optimizer import OptimizerConfig
from megatron_lite.optim.adamw import AdamW
from megatron_lite.optim.adamw_8bit import AdamW8Bit
from megatron_lite.optim.apex import ApexAdamW
from megatron_lite.optim.muon import Muon
from megatron_lite.optim.optimizer import Optimizer, OptimizerFactory
from megatron_lite.optim.sgd import SGD
from megatron_lite.sharding.parameters import FROZEN, GRADIENT, STATISTICS, WEIGHT
from megatron_lite.utils.errors import require

OPTIMIZERS: dict[str, type[Optimizer]] = {"adam": AdamW, "muon": Muon, "adam8bit": AdamW8Bit, "sgd": SGD}


def register_optimizer(name: str, optimizer: type[Optimizer]) -> None:
    """Makes a subclass of `Optimizer` available as --optimizer NAME."""
    require(
        isinstance(optimizer, type) and issubclass(optimizer, Optimizer),
        f"{optimizer!r} is no subclass of megatron_lite.Optimizer. A torch.optim class cannot be used: it expects "
        "whole parameters, where a rank has flat shards.",
    )
    taken = OPTIMIZERS.get(name, optimizer)
    require(taken.__qualname__ == optimizer.__qualname__, f"The optimizer {name} exists already. Choose another name.")
    require(
        {WEIGHT, FROZEN, GRADIENT, STATISTICS}.isdisjoint(optimizer.state_names),
        f"The state of {name} cannot be named {WEIGHT}, {FROZEN}, {GRADIENT} or {STATISTICS}.",
    )
    OPTIMIZERS[name] = optimizer


def optimizer_named(name: str) -> type[Optimizer]:
    require(name in OPTIMIZERS, f"--optimizer is {name}, but must be one of {', '.join(OPTIMIZERS)}.")
    return OPTIMIZERS[name]


def optimizer_factory(
    optimizer: type[Optimizer], config: OptimizerConfig, compute: ComputeConfig, is_offloaded: bool
) -> OptimizerFactory:
    """Binds the settings, and chooses the kernels of our own optimizers."""
    if uses_apex(optimizer, compute, is_offloaded):
        return partial(ApexAdamW, config=config)
    if optimizer is AdamW:
        return partial(AdamW, config=config, uses_triton=bool(compute.compile))
    if optimizer is Muon:  # fp16 has too little range for a gradient's squares
        dtype = torch.bfloat16 if compute.precision in ("bf16", "fp16") else torch.float32
        return partial(Muon, config=config, uses_triton=bool(compute.compile), matrix_dtype=dtype)
    return partial(optimizer, config=config)


def uses_apex(optimizer: type[Optimizer], compute: ComputeConfig, is_offloaded: bool) -> bool:
    return compute.use_apex and optimizer is AdamW and not is_offloaded
