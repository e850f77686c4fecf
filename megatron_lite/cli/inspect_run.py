"""Shows a step's samples by planning the run that a training command's flags describe, and scores them on ranks."""

import tempfile
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from megatron_lite.checkpoint.run_folder import saved_steps, step_folder
from megatron_lite.checkpoint.stored_model import StoredModel
from megatron_lite.config.commands import SCORE_STEP
from megatron_lite.config.resolve import Environment
from megatron_lite.config.settings import InspectDataSettings
from megatron_lite.data.indexed.inspection import recorded_tokenizer
from megatron_lite.data.indexed.meta import read_meta
from megatron_lite.data.pretrain.splits import Datasets
from megatron_lite.data.pretrain.step_report import describe_step
from megatron_lite.data.tokenizers.tokenizer import Tokenizer
from megatron_lite.distributed.launch import launch
from megatron_lite.distributed.mesh import World
from megatron_lite.distributed.rank import Task
from megatron_lite.distributed.rank_info import is_first_rank
from megatron_lite.models.family import Transformer
from megatron_lite.pipeline.partition import partition_model
from megatron_lite.planning.auto_layout import settle_layout
from megatron_lite.training.inference import frozen_engine, inference_source
from megatron_lite.training.job import Job
from megatron_lite.training.label_losses import LabelLosses
from megatron_lite.training.model_source import ModelSource
from megatron_lite.training.pretraining import plan_pretraining
from megatron_lite.utils.console import printable, warn
from megatron_lite.utils.errors import require


@dataclass(frozen=True)
class _Step:
    number: int
    job: Job
    indices: range  # of its samples
    tokenizer: Tokenizer | None


def step_of_run(number: int, settings: InspectDataSettings) -> list[str]:
    """Returns the lines that describe a step. Under a launcher, ranks other than the first get none."""
    with tempfile.TemporaryDirectory(prefix="megatron_lite-") as scratch:
        return launch(partial(_task, number, settings, Path(scratch)), [__name__]) or []


def _task(number: int, settings: InspectDataSettings, scratch: Path, environment: Environment) -> Task:
    config, step = settings.inspect, _find_step(number, settings, scratch)
    name = config.loss_checkpoint or (_nearest_checkpoint(step) if config.show_loss else None)
    if name is None:
        if config.show_loss:
            _warn_once("There is no checkpoint of this run, so no loss is shown. See --save and --loss-checkpoint.")
        return Task(lambda world: _lines(step, step.job.open_data(), None), world_size=1)
    # The samples were found as in a dry run, but the loss needs this machine's devices.
    words = [word for option, given in settings.as_typed.items() if option != "dry_run" for word in given]
    real = SCORE_STEP.resolve(words, environment)
    source = inference_source(real)
    stored = source.open(name, "--loss-checkpoint")
    model = source.for_pretraining(stored, step.job.model.seq_length, real.spans)
    stored.weights.require_match(model.logical_tensors())
    of_run = step.job.model
    assert isinstance(of_run, Transformer)
    require(
        model.is_encoder_decoder == of_run.is_encoder_decoder and model.config.vocab_size >= of_run.config.vocab_size,
        f"{name} is of another kind than the run's model, or has fewer tokens. Name another --loss-checkpoint.",
    )
    real, _ = settle_layout(model, real)
    partition_model(model, real.layout)
    signature = real.signature() | {"the samples": f"{step.indices} of {step.job.signature()['the mixes']}"}
    signature["the weights"] = stored.weights.fingerprint()
    return Task.on_layout(partial(_score, step, real, model, stored), real, signature)


def _find_step(number: int, settings: InspectDataSettings, scratch: Path) -> _Step:
    # Nothing is trained, so a learning rate that differs from the checkpoint's is no mistake.
    checkpoint = replace(settings.checkpoint, use_checkpoint_lr_scheduler=True, override_lr_scheduler=False)
    if not (checkpoint.save or checkpoint.load):
        checkpoint = replace(checkpoint, load=settings.inspect.loss_checkpoint)
    settings = replace(settings, checkpoint=checkpoint)
    source = ModelSource(settings)
    job = plan_pretraining(settings, source.family(source.load_plan().stored).model.is_encoder_decoder, scratch)
    length = max(job.steps, job.load_plan.train_state.step)
    require(number <= length, f"--step {number} lies beyond the run, which has {length:,}.")
    data, indices = job.open_data(), _sample_indices(number, job)
    _require_same_cut(number, data, indices, settings.run.seed)
    if settings.inspect.ids:
        return _Step(number, job, indices, None)
    metas = {each.corpus.prefix: read_meta(each.corpus.prefix) for each in data.sources}
    return _Step(number, job, indices, source.tokenizer_for(job.load_plan.stored) or recorded_tokenizer(metas))


def _sample_indices(number: int, job: Job) -> range:
    sizes, state = job.batch_sizes, job.load_plan.train_state
    stages = job.load_plan.batch_stages(sizes)
    is_recorded = stages[0].step < number <= state.step
    if not is_recorded and job.settings.run.global_batch_size is None and "dp" not in job.settings.explicit:
        _warn_once(f"This assumes {sizes.full} samples a step. If the launcher gave the run more replicas, add --dp.")
    if begun := [stage for stage in stages if stage.step < number]:
        return begun[-1].samples_of(number)
    if sizes.samples_in(stages[0].step) != stages[0].consumed_samples:  # release 0.1.0 recorded no batch sizes
        _warn_once(f"Before step {stages[0].step} the run had other batch sizes than these flags give.")
    return range(sizes.samples_in(number - 1), sizes.samples_in(number))


def _require_same_cut(number: int, data: Datasets, indices: range, seed: int) -> None:
    if data.blend:
        record = data.history.sources[data.blend.order.locate(indices.start)[0]]
        require(
            (record.seq_length, record.seed) == (data.sources[0].splits[0].seq_length, seed),
            f"At step {number} the run had --seed {record.seed}, and read {record.seq_length} tokens for a sample. "
            "Give the --seed and the --seq-length of that time.",
        )


def _nearest_checkpoint(step: _Step) -> str | None:
    """Returns the checkpoint that the step began from, or else the latest up to the step, or else the first after."""
    plan = step.job.load_plan
    if not (plan.stored and plan.resumes):
        return None
    run, newest = plan.stored.folder.parent, plan.train_state.step
    folders = {newest: plan.stored.folder}
    if plan.stored.folder == step_folder(run, newest):
        folders |= {saved: step_folder(run, saved) for saved in saved_steps(run) if saved < newest}
    if step.number - 1 in folders:
        return str(folders[step.number - 1])
    return str(folders[max((saved for saved in folders if saved <= step.number), default=min(folders))])


def _score(
    step: _Step, settings: InspectDataSettings, model: Transformer, stored: StoredModel, world: World
) -> list[str]:
    model.objective = objective = LabelLosses()
    compute = replace(settings.compute, compile=False)  # one pass would not repay it
    engine = frozen_engine(model, stored, replace(settings, compute=compute), world)
    data = step.job.open_data()
    losses = objective.measure(engine, data.train, step.indices, settings.run.forward_micro_batch_size)
    engine.zero.wait()
    return [*_lines(step, data, losses), _on_weights(stored, step.number)] if world.rank == 0 else []


def _lines(step: _Step, data: Datasets, losses: np.ndarray | None) -> list[str]:
    return list(describe_step(step.number, data, step.indices, step.tokenizer, losses))


def _on_weights(stored: StoredModel, number: int) -> str:
    line = f"The losses are those of {printable(str(stored.folder))}"
    if stored.state is None:
        return f"{line}."
    between = number - 1 - stored.state["progress"]["step"]
    if between == 0:
        return f"{line}, the weights that this step began with."
    if between < 0:
        return f"{line}, which has already trained on these samples."
    return f"{line}, which lacks the {between:,} update{'s' if between > 1 else ''} before this step."


def _warn_once(text: str) -> None:
    if is_first_rank():
        warn(text)
