"""Training and checking a model that the user's own program defines, with the flags of the pretraining commands."""

import hashlib
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from torch import Tensor

from megatron_lite.checkpoint.loading import open_model, require_intact
from megatron_lite.checkpoint.stored_model import ModelRecord
from megatron_lite.cli.commands import exiting_on_mistakes
from megatron_lite.cli.launching import launch_training
from megatron_lite.cli.verify import verification_task
from megatron_lite.config.commands import TRAINING_GROUPS
from megatron_lite.config.flags import parse_flags
from megatron_lite.data.datasets import Datasets, held
from megatron_lite.data.samples import IGNORED_LABEL, Samples
from megatron_lite.distributed.groups import Group
from megatron_lite.distributed.launch import launch
from megatron_lite.errors import require
from megatron_lite.models.blocks import Model
from megatron_lite.tensor_parallel.embedding import VocabParallelEmbedding
from megatron_lite.tensor_parallel.head import VocabParallelHead
from megatron_lite.training.job import Job, plan_job
from megatron_lite.training.settings import TrainingSettings
from megatron_lite.training.start import Start, sparing_the_run


def train(model: Model, samples: Samples, *, valid: Samples | None = None, argv: Sequence[str] | None = None) -> None:
    """Runs a whole job as a command does: `argv` defaults to the program's own, and a mistake exits with a message.

    The model and the samples reach the ranks by pickle, so call this under `if __name__ == "__main__":`.
    """
    with exiting_on_mistakes():
        launch_training(partial(_plan, model, samples, valid, argv))


def verify(model: Model, samples: Samples, *, argv: Sequence[str] | None = None) -> None:
    """Exits with a message unless the layout of `argv` gives the loss and the gradients of one process."""
    with exiting_on_mistakes():
        checked = _CheckedSamples.of(samples, model)
        launch(lambda world_size: verification_task(model, checked, _settings(model, argv, world_size)), [__name__])


def read_weights(name: str) -> dict[str, Tensor]:
    """Every weight of whatever --load takes, whole and in fp32, by its logical name."""
    stored = open_model(name, "read_weights")
    require_intact(stored, Group())
    return {tensor: stored.weights.read(tensor) for tensor in stored.weights.tensors}


@dataclass(frozen=True)
class _CheckedSamples:
    """To a split table, an id beyond it looks like another rank's, and would silently count as zeros."""

    samples: Samples
    limits: dict[str, int]

    @staticmethod
    def of(samples: Samples, model: Model) -> "_CheckedSamples":
        modules, limits = list(model.unsplit().modules()), {}
        for name, kind in (("tokens", VocabParallelEmbedding), ("labels", VocabParallelHead)):
            if sizes := [len(module.ids) for module in modules if isinstance(module, kind)]:
                limits[name] = max(sizes)
        return _CheckedSamples(samples, limits)

    @property
    def per_epoch(self) -> int | None:
        return self.samples.per_epoch

    def batch(self, positions: Sequence[int]) -> dict[str, np.ndarray]:
        arrays = {name: np.array(rows) for name, rows in self.samples.batch(positions).items()}
        require("labels" in arrays, "The samples have no 'labels'.")
        for name in self.limits.keys() & arrays.keys():
            ids = arrays[name][arrays[name] != IGNORED_LABEL] if name == "labels" else arrays[name]
            wrong = ids[(ids < 0) | (ids >= self.limits[name])]
            require(
                not wrong.size,
                f"The samples' {name} hold {wrong[:3].tolist()}, but the table has {self.limits[name]} rows. "
                f"A label without loss is {IGNORED_LABEL}.",
            )
        return arrays

    def fingerprint(self) -> str:
        first = b"".join(rows.tobytes() for rows in self.batch([0]).values())
        return f"{self.per_epoch} {hashlib.sha256(first).hexdigest()[:16]}"


def _settings(model: Model, argv: Sequence[str] | None, world_size: int | None) -> TrainingSettings:
    description = f"Train {model.describe()}, under any layout."
    given = parse_flags(sys.argv[1:] if argv is None else argv, TRAINING_GROUPS, Path(sys.argv[0]).name, description)
    given = sparing_the_run(given)
    length, settings = given.get("seq_length", model.seq_length), TrainingSettings.from_flags(given, world_size)
    require(length == model.seq_length, f"--seq-length is {length}, but the model's seq_length is {model.seq_length}.")
    require(
        not settings.compute.mlp_chunk_size and settings.compute.recompute not in ("attention", "mlp"),
        "The parts of your own layers are unknown, so they cannot be recomputed apart. Use --checkpoint-activations.",
    )
    return settings


def _plan(
    model: Model, samples: Samples, valid: Samples | None, argv: Sequence[str] | None, world_size: int | None
) -> Job:
    settings, training = _settings(model, argv, world_size), _CheckedSamples.of(samples, model)
    validation = None if valid is None else _CheckedSamples(valid, training.limits)
    fingerprint = " ".join(each.fingerprint() for each in (training, validation) if each)
    data = Datasets(training, validation, None, None, fingerprint, summary=[type(samples).__name__])
    record = ModelRecord(f"own:{type(model).__name__}", {})
    return plan_job(settings, Start.find(settings.checkpoint, settings.run), model, record, {}, partial(held, data))
