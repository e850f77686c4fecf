"""Train a causal language model with Megatron-LM's defaults, under any layout."""

import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from megatron_lite.api.launching import launch_training
from megatron_lite.config.commands import PRETRAIN_GPT
from megatron_lite.config.resolve import Environment
from megatron_lite.training.job import Job
from megatron_lite.training.pretraining import plan_pretraining


def main(argv: Sequence[str]) -> None:
    with tempfile.TemporaryDirectory(prefix="megatron_lite-") as scratch:
        launch_training(partial(plan, argv, Path(scratch)))


def plan(argv: Sequence[str], scratch: Path, environment: Environment) -> Job:
    return plan_pretraining(PRETRAIN_GPT.resolve(argv, environment), is_encoder_decoder=False, scratch=scratch)
