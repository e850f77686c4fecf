"""Training a model that the user's own program defines, with the flags of the pretraining commands."""

import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from torch import Tensor

from megatron_lite.checkpoint.loading import open_model, require_intact
from megatron_lite.checkpoint.stored_model import ModelRecord
from megatron_lite.cli.commands import exiting_on_mistakes
from megatron_lite.config.flags import parse_flags
from megatron_lite.data.datasets import Datasets, held
from megatron_lite.data.samples import Samples
from megatron_lite.distributed.groups import Group
from megatron_lite.errors import require
from megatron_lite.models.blocks import Model
from megatron_lite.training.job import Job, plan_job
from megatron_lite.training.loop import launch_training
from megatron_lite.training.settings import TrainingSettings
from megatron_lite.training.start import Start

GROUPS = tuple(TrainingSettings.groups().values())


def train(model: Model, samples: Samples, valid: Samples | None = None, argv: Sequence[str] | None = None) -> None:
    """Runs a whole job as a command does: `argv` defaults to the program's own, and a mistake exits with a message.

    The model and the samples reach the ranks by pickle, so call this under `if __name__ == "__main__":`.
    """
    with exiting_on_mistakes():
        launch_training(partial(_plan, model, samples, valid, sys.argv[1:] if argv is None else argv))


def read_weights(name: str) -> dict[str, Tensor]:
    """Every weight of whatever --load takes, whole and in fp32, by its logical name."""
    stored = open_model(name, "read_weights")
    require_intact(stored, Group())
    return {tensor: stored.weights.read(tensor) for tensor in stored.weights.tensors}


def _plan(model: Model, samples: Samples, valid: Samples | None, argv: Sequence[str], world_size: int | None) -> Job:
    given = parse_flags(argv, GROUPS, Path(sys.argv[0]).name, f"Train {model.describe()}, under any layout.")
    length = given.get("seq_length", model.seq_length)
    require(length == model.seq_length, f"--seq-length is {length}, but the model's seq_length is {model.seq_length}.")
    settings, source = TrainingSettings.from_flags(given, world_size), type(samples).__name__
    data = Datasets(
        samples, valid, None, why_no_valid=None, fingerprint=f"{source} {samples.per_epoch}", summary=[source]
    )
    record = ModelRecord(f"own:{type(model).__name__}", {})
    return plan_job(settings, Start.find(settings.checkpoint), model, record, {}, partial(held, data))
