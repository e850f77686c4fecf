"""Rehearsing the job of a command line."""

import shlex
from functools import partial

import torch

from megatron_lite.config.lora import LoraConfig
from megatron_lite.distributed.mesh import Group
from megatron_lite.layers.lora import add_adapters
from megatron_lite.rehearsal.steps import rehearse_steps
from megatron_lite.training.batches import make_micro_batches
from megatron_lite.training.engine import TrainEngine
from megatron_lite.training.model_source import named_model
from tests.ranks import ANY_TRAINING


def rehearse(flags, samples=None, steps=2, micro_batches=2, rank=0):
    torch._dynamo.reset()
    settings = ANY_TRAINING.resolve(["--dry-run", *shlex.split(flags)])
    model = named_model(settings)
    adapt = partial(add_adapters, LoraConfig.from_values(settings.lora)) if settings.lora else None
    samples, size = samples or model.mock_samples(0), settings.run.micro_batch_size
    per_step = size * micro_batches
    batches = [
        make_micro_batches(samples, range(step * per_step, (step + 1) * per_step), size, Group())
        for step in range(steps)
    ]

    def new_engine(world):
        return TrainEngine(model, world, settings.layout, settings.compute, settings.optimizer, adapt=adapt)

    return rehearse_steps(new_engine, batches, rank, settings.layout.world_size)
