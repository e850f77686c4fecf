"""Training and checking a model from the user's own program."""

import itertools
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from megatron_lite.api.launching import launch_training
from megatron_lite.api.samples import CheckedSamples
from megatron_lite.checkpoint.loading import open_model, require_intact
from megatron_lite.checkpoint.run_folder import step_folder
from megatron_lite.checkpoint.stored_model import ModelRecord
from megatron_lite.checkpoint.stored_tensors import keeping_files_open
from megatron_lite.config.commands import MODEL_GROUPS, TRAINING_GROUPS
from megatron_lite.config.data import TokenizerConfig
from megatron_lite.config.resolve import Command, Environment
from megatron_lite.config.settings import TrainingSettings
from megatron_lite.config.span_corruption import SpanCorruptionConfig
from megatron_lite.data.pretrain.splits import Datasets, already_open
from megatron_lite.distributed.launch import launch
from megatron_lite.distributed.mesh import Group, World
from megatron_lite.distributed.rank import Task
from megatron_lite.layers.objective import Objective
from megatron_lite.models.family import Transformer
from megatron_lite.models.model import Model
from megatron_lite.models.registry import presets
from megatron_lite.planning.auto_layout import settle_layout
from megatron_lite.training.callbacks.callback import Callback, Row
from megatron_lite.training.job import Job
from megatron_lite.training.job_plan import plan_job, require_installed
from megatron_lite.training.load_plan import LoadPlan, as_eval_only
from megatron_lite.training.model_source import ModelSource
from megatron_lite.training.state import TrainState
from megatron_lite.training.trainer import Trainer, run_job
from megatron_lite.training.verify import verification_task
from megatron_lite.utils.errors import exiting_on_mistakes, require


@dataclass(frozen=True)
class TrainResult:
    """How a job ended."""

    state: TrainState
    history: list[dict[str, float]]  # the rows of the metrics file that this launch wrote
    checkpoint: Path | None  # the folder of the last step, if it was saved
    weights: dict[str, Tensor] | None  # whole and in fp32, if they were asked for


def train(
    model: Model | str,
    samples: Any,
    *,
    valid: Any = None,
    argv: Sequence[str] | None = None,
    objective: Objective | None = None,
    freeze: Sequence[str] = (),
    callbacks: Sequence[Callback] = (),
    return_weights: bool = False,
    **settings: Any,
) -> TrainResult | None:
    """Runs a whole job as a command does. A mistake exits with a message, and a dry run returns None.

    `settings` are flags as Python values. Without any, `argv` defaults to the program's own. The arguments reach the
    ranks by pickle, so call this under `if __name__ == "__main__":`.
    """

    def plan(environment: Environment) -> Job:
        resolved = as_eval_only(_resolve(model, argv, settings, environment))
        require_installed(resolved)
        for callback in callbacks:
            require(isinstance(callback, Callback), f"{callback!r} is no instance of megatron_lite.Callback.")
        source = ModelSource(resolved)
        load_plan = source.load_plan() if isinstance(model, str) else LoadPlan.find(resolved.checkpoint, resolved.run)
        built = _build(model, objective, resolved, source, load_plan)
        if isinstance(model, str):
            assert isinstance(built, Transformer)
            record, files = source.record(load_plan.stored, built.config)
        else:
            record, files = ModelRecord(f"own:{type(model).__name__}", {}), {}
        training = CheckedSamples.of(samples, built, resolved.run.seed)
        validation = None if valid is None else CheckedSamples.of(valid, built, seed=None)
        fingerprint = " ".join(each.fingerprint() for each in (training, validation) if each)
        data = Datasets(training, validation, None, None, fingerprint, summary=[type(samples).__name__])
        job = plan_job(
            resolved,
            load_plan,
            built,
            record=record,
            tokenizer_files=files,
            open_data=partial(already_open, data),
            notices=source.notices,
            freeze_patterns=_patterns(freeze),
        )
        return replace(job, callbacks=tuple(callbacks))

    with exiting_on_mistakes():
        return launch_training(plan, partial(_run, return_weights=return_weights))


def verify(
    model: Model | str,
    samples: Any,
    *,
    argv: Sequence[str] | None = None,
    objective: Objective | None = None,
    freeze: Sequence[str] = (),
    **settings: Any,
) -> None:
    """Exits with a message unless the layout gives the losses and the gradients of one process."""

    def prepare(environment: Environment) -> Task:
        resolved = _resolve(model, argv, settings, environment)
        source = ModelSource(resolved)
        built = _build(model, objective, resolved, source, source.load_plan() if isinstance(model, str) else LoadPlan())
        resolved, _ = settle_layout(built, resolved)
        return verification_task(
            built, CheckedSamples.of(samples, built, resolved.run.seed), resolved, _patterns(freeze)
        )

    with exiting_on_mistakes():
        launch(prepare, [__name__])


def read_weights(name: str) -> dict[str, Tensor]:
    """Returns every weight of whatever --load takes, whole and in fp32, by its logical name."""
    stored = open_model(str(name), "read_weights")
    require_intact(stored, Group())
    with keeping_files_open():
        return {tensor: stored.weights.read(tensor) for tensor in stored.weights.tensors}


def _resolve(
    model: Model | str, argv: Sequence[str] | None, keywords: Mapping[str, Any], environment: Environment
) -> TrainingSettings:
    require(
        isinstance(model, Model | str),
        f"The model is a {type(model).__name__}. Give the name of a preset, a folder or a hub model, or an instance of "
        "megatron_lite.Model. For a transformers model, give the folder of its save_pretrained.",
    )
    if argv is None:
        argv = () if keywords else sys.argv[1:]
    program = Path(sys.argv[0]).name
    if isinstance(model, Model):
        command = Command(program, TrainingSettings, TRAINING_GROUPS, f"Train {model.describe()}, under any layout")
        return command.resolve(argv, environment, keywords)
    groups = (*MODEL_GROUPS, TokenizerConfig, *TRAINING_GROUPS)
    source = {"model" if model in presets() else "pretrained_checkpoint": model}
    return Command(program, TrainingSettings, groups, f"Train {model}").resolve(
        argv, environment, {**source, **keywords}
    )


def _build(
    model: Model | str, objective: Objective | None, settings: TrainingSettings, source: ModelSource, plan: LoadPlan
) -> Model:
    length = settings.run.seq_length
    if isinstance(model, str):
        require(isinstance(objective, Objective | None), f"{objective!r} is no instance of megatron_lite.Objective.")
        built = source.for_pretraining(plan.stored, length, SpanCorruptionConfig())
        built.objective = objective or built.objective
        return built
    require(objective is None, "An objective is for built-in models. Yours returns its sums from its blocks.")
    require(
        length in (None, model.seq_length),
        f"--seq-length is {length}, but the model's seq_length is {model.seq_length}.",
    )
    require(
        not settings.compute.mlp_chunk_size and settings.compute.recompute not in ("attention", "mlp"),
        "The parts of your own layers are unknown, so they cannot be recomputed apart. Use --checkpoint-activations.",
    )
    return model


def _patterns(freeze: Sequence[str]) -> Sequence[str]:
    return [freeze] if isinstance(freeze, str) else freeze


class _History(Callback):
    def __init__(self) -> None:
        self.rows: list[dict[str, float]] = []

    def on_log(self, trainer: Trainer, row: Row) -> None:
        self.rows.append(dict(row))


def _run(job: Job, world: World, return_weights: bool) -> TrainResult:
    history = _History()
    trainer = run_job(replace(job, callbacks=(*job.callbacks, history)), world)
    if trainer is None:  # the run was finished already, or may not start
        stored = job.load_plan.stored if job.load_plan.resumes else None
        weights = read_weights(str(stored.folder)) if stored and return_weights else None
        return TrainResult(job.load_plan.train_state, [], stored.folder if stored else None, weights)
    save = job.settings.checkpoint.save_folder
    checkpoint = step_folder(save, trainer.state.step) if save else None
    return TrainResult(trainer.state, history.rows, checkpoint, _whole_weights(trainer) if return_weights else None)


def _whole_weights(trainer: Trainer) -> dict[str, Tensor] | None:
    pieces = trainer.engine.zero.checkpoint_pieces(with_optimizer=False, with_frozen=True)
    # Cloned, or a view's whole buffer would travel with it.
    by_rank = trainer.world.group.gather_objects([(part, values.float().cpu().clone()) for _, part, values in pieces])
    if trainer.rank:
        return None
    weights = {name: torch.empty(tensor.shape) for name, tensor in trainer.job.model.logical_tensors().items()}
    for part, values in itertools.chain.from_iterable(by_rank):
        weights[part.tensor.name][part.box.within(part.tensor.whole().box)] = values
    return weights
