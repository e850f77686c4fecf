"""Tune a model on sources and targets, chats or instruction tasks, and score what it generates."""

from collections.abc import Sequence

from megatron_lite.api.launching import launch_training
from megatron_lite.config.commands import FINETUNE
from megatron_lite.training.finetuning import plan_finetuning


def main(argv: Sequence[str]) -> None:
    launch_training(lambda environment: plan_finetuning(FINETUNE.resolve(argv, environment)))
