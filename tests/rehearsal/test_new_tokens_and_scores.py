"""LoRA with new tokens, and the scoring of continuations, take the GPU's branches soundly."""

from functools import partial

import numpy as np
import pytest

from megatron_lite.config.lora import LoraConfig
from megatron_lite.distributed.mesh import Group
from megatron_lite.generation.likelihood import Continuation, log_likelihoods
from megatron_lite.layers.lora import add_adapters
from megatron_lite.rehearsal.steps import rehearse_steps
from megatron_lite.rehearsal.world import rehearsed_rank
from megatron_lite.sharding.freezing import freeze
from megatron_lite.training.batches import make_micro_batches
from megatron_lite.training.engine import TrainEngine
from megatron_lite.training.model_source import named_model
from tests.ranks import ANY_TRAINING
from tests.rehearsal.test_steps import assert_sound

JOB = "--dry-run --model qwen2.5-1.5b --num-layers 1 --seq-length 1024 --tp 2 --dp 2 --zero-stage 3"


def new_engine(settings, adapt, world):
    return TrainEngine(named_model(settings), world, settings.layout, settings.compute, settings.optimizer, adapt=adapt)


@pytest.mark.parametrize("rank", [0, 1])  # without and with trained rows
def test_lora_with_new_tokens_is_sound(rank):
    settings = ANY_TRAINING.resolve(f"{JOB} --no-compile".split())
    model = named_model(settings)
    lora = LoraConfig(lora_rank=16, lora_alpha=32, trained_rows={model.embedding_name: 151_665})
    batches = [make_micro_batches(model.mock_samples(0), range(2), 1, Group())] * 2
    engine = partial(new_engine, settings, partial(add_adapters, lora))
    assert_sound(rehearse_steps(engine, batches, rank, 4), graphs=0)


def test_scoring_waits_once_in_a_round_and_once_at_the_end():
    settings = ANY_TRAINING.resolve(JOB.split())
    continuations = [Continuation(np.arange(100 + 7 * number), np.arange(1 + number)) for number in range(12)]
    with rehearsed_rank(0, 4) as (world, device):
        engine = new_engine(settings, freeze, world)
        counts = device.start_counting()
        log_likelihoods(engine, continuations, has_encoder=False, batch_size=2)
    assert counts.waits == {"a copy to the host": 2} and set(counts.matmul_flops) == {"bfloat16"}
