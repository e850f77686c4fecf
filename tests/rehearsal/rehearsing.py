"""Rehearsing the job of a command line."""

import shlex
from functools import partial

import torch

from megatron_lite.cli.model_flags import ModelFlags
from megatron_lite.cli.verify import mock_samples
from megatron_lite.config.commands import PRETRAINING_GROUPS
from megatron_lite.config.flags import parse_flags
from megatron_lite.config.lora import LoraConfig
from megatron_lite.distributed.groups import Group
from megatron_lite.models.lora import add_adapters
from megatron_lite.rehearsal.steps import rehearse_steps
from megatron_lite.training.batches import deal
from megatron_lite.training.settings import TrainingSettings
from megatron_lite.training.trainer import Trainer


def rehearse(flags, samples=None, steps=2, micro_batches=2, rank=0):
    torch._dynamo.reset()
    given = parse_flags(["--dry-run", *shlex.split(flags)], (*PRETRAINING_GROUPS, LoraConfig), "", "")
    model, settings = ModelFlags(given).named_model(), TrainingSettings.from_flags(given)
    adapt = partial(add_adapters, LoraConfig.from_flags(given)) if "lora_rank" in given else None
    samples, size = samples or mock_samples(model, 0), settings.run.micro_batch_size
    per_step = size * micro_batches
    batches = [deal(samples, range(step * per_step, (step + 1) * per_step), size, Group()) for step in range(steps)]

    def new_trainer(world):
        return Trainer(model, world, settings.layout, settings.compute, settings.optimizer, adapt=adapt)

    return rehearse_steps(new_trainer, batches, rank, settings.layout.world_size)
