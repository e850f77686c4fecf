"""What tests run on real gloo ranks."""

import importlib.util
import shlex
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from unittest import mock

import numpy as np
import torch

from megatron_lite.api.functions import _History
from megatron_lite.cli.pretrain_llama import plan
from megatron_lite.config.commands import FINETUNE, PRETRAINING_GROUPS
from megatron_lite.config.lora import LoraConfig
from megatron_lite.config.resolve import Command, Environment
from megatron_lite.config.settings import PretrainSettings
from megatron_lite.data.samples import IGNORED_LABEL
from megatron_lite.distributed.local_launch import run_locally
from megatron_lite.distributed.rank import Task
from megatron_lite.layers.lora import add_adapters
from megatron_lite.sharding.initialization import RandomWeights
from megatron_lite.training.batches import make_micro_batches
from megatron_lite.training.engine import TrainEngine
from megatron_lite.training.finetuning import plan_finetuning
from megatron_lite.training.model_source import ModelSource
from megatron_lite.training.trainer import run_job
from megatron_lite.zero.replicas import compare_replicas

BATCH, LR, DECAY, CLIP, EPS = 12, 1e-2, 0.1, 1.0, 1e-4
DEFAULTS = f"--device cpu --lr {LR} --weight-decay {DECAY} --clip-grad {CLIP} --adam-eps {EPS} --seq-length 13"


def on_ranks(count, function, *arguments, device="cpu", **timeouts):
    """Each rank's result of function(*arguments, world)."""
    shares_gpus = device == "cuda" and count > torch.cuda.device_count()
    task = Task(partial(function, *arguments), count, device, shares_gpus=shares_gpus, **timeouts)
    return run_locally(task, preload=["tests.preload"])


@dataclass(frozen=True)
class RaggedSamples:
    """Random tokens, of which each sample labels another number, so that a mean of means would show."""

    vocab_size: int
    length: int
    labelled: tuple[int, ...] = (13, 2, 9, 0, 1, 12, 7)
    packed: bool = False  # into documents that cannot see each other
    padded: bool = False  # the tokens without labels come last
    per_epoch: None = None

    def batch(self, positions):
        rows = np.stack([np.random.default_rng(at).integers(self.vocab_size, size=self.length + 1) for at in positions])
        labels = rows[:, 1:].copy()
        for row, position in zip(labels[:, ::-1] if self.padded else labels, positions, strict=True):
            row[: max(0, self.length - self.labelled[position % len(self.labelled)] * max(1, self.length // 13))] = (
                IGNORED_LABEL
            )
        batch = {"tokens": rows[:, :-1].copy(), "labels": labels}
        if self.packed:
            starts = batch["tokens"] % 4 == 0
            places = np.arange(self.length)
            batch |= {
                "documents": starts.cumsum(1),
                "positions": places - np.maximum.accumulate(starts * places, axis=1),
            }
        return batch


@dataclass(frozen=True)
class RaggedPairs:
    """For T5: sources and targets of all lengths from 1, padded with a token that would show if it were read."""

    vocab_size: int
    length: int
    per_epoch: None = None

    def sizes(self, positions):
        return [sum(self._lengths(at)) for at in positions]

    def batch(self, positions):
        draws = [np.random.default_rng(at).integers(self.vocab_size, size=(2, self.length)) for at in positions]
        (source, labels), (source_lengths, lengths) = np.stack(draws, 1), np.array([*map(self._lengths, positions)]).T
        labels[np.arange(self.length) >= lengths[:, None]] = IGNORED_LABEL
        return {"source": source, "labels": labels, "source_lengths": source_lengths, "target_lengths": lengths}

    def _lengths(self, position):
        return 1 + position * 5 % self.length, 1 + (position * 3 + 8) % self.length


def ragged(is_t5, *arguments, **options):
    return (RaggedPairs if is_t5 else RaggedSamples)(*arguments, **options)


def allow_deepspeed_fp16():
    """DeepSpeed refuses fp16 on CPUs that lack instructions for it. It works there, if slowly."""
    if not importlib.util.find_spec("deepspeed"):
        return nullcontext()
    return mock.patch("deepspeed.accelerator.cpu_accelerator.CPU_Accelerator.is_fp16_supported", lambda self: True)


ANY_TRAINING = Command("test", PretrainSettings, (*PRETRAINING_GROUPS, LoraConfig), "")


def read_flags(flags):
    return ANY_TRAINING.resolve(shlex.split(f"{DEFAULTS} {flags}"), Environment(has_gpu=torch.cuda.is_available()))


def on_layout(flags, function):
    return on_ranks(read_flags(flags).layout.world_size, function, flags)


def run_pretraining(flags, world, callbacks=()):
    """What pretrain_llama.py runs on this rank."""
    job = plan(shlex.split(flags), None, Environment(world.group.size))
    run_job(replace(job, callbacks=callbacks), world)


def labels_trained_on(flags, world):
    """Runs pretraining, and returns the labels that reached this rank's engine, by sample."""
    with mock.patch.object(
        TrainEngine, "compute_gradients", autospec=True, side_effect=TrainEngine.compute_gradients
    ) as step:
        run_pretraining(flags, world)
    return {
        index: labels.tolist()
        for call in step.call_args_list
        for batch in call.args[1]
        for index, labels in zip(batch.sample_indices, batch.arrays["labels"], strict=True)
        if labels[0] != IGNORED_LABEL  # a filler
    }


def build_engine(flags, world):
    """From --load, or else from the architecture flags and the seed."""
    settings = read_flags(flags)
    source, length = ModelSource(settings), settings.run.seq_length
    stored = source.open(settings.checkpoint.load) if settings.checkpoint.load else None
    model_class = source.family(stored).model
    model = model_class(source.architecture(stored), length, length if model_class.is_encoder_decoder else 0)
    adapt = partial(add_adapters, LoraConfig.from_values(settings.lora)) if settings.lora else None
    engine = TrainEngine(model, world, settings.layout, settings.compute, settings.optimizer, settings.run.seed, adapt)
    weights = stored.weights if stored else RandomWeights.for_job(settings.run.seed, settings.compute)
    engine.zero.load("frozen", weights)
    engine.zero.load("weight", AdapterWeights(0) if adapt else weights)
    return engine, settings


class AdapterWeights(RandomWeights):
    """With the second half at zero, the first would have no gradient."""

    def read_into(self, out, part):
        super().read_into(out, replace(part, tensor=replace(part.tensor, init_std=0.1)))


def own_pieces(engine, kind, scale=1.0):
    return [(part, (values * scale).cpu()) for part, values in engine.zero.pieces(kind)]


def assemble(pieces_of_ranks):
    """Whole logical tensors. Fails if an element is missing or comes twice."""
    tensors = {}
    for part, values in (piece for pieces in pieces_of_ranks for piece in pieces):
        whole = tensors.setdefault(part.tensor.name, torch.full(part.tensor.shape, torch.nan))
        index = part.box.within(part.tensor.whole().box)
        assert whole[index].isnan().all(), f"two ranks answer for part of {part.tensor.name}"
        whole[index] = values
    assert not [name for name, tensor in tensors.items() if tensor.isnan().any()]
    return tensors


def step_batches(engine, settings, step, **sample_options):
    config = engine.model.config
    samples = ragged(engine.model.is_encoder_decoder, config.vocab_size, settings.run.seq_length, **sample_options)
    size = settings.run.global_batch_size or BATCH
    return make_micro_batches(
        samples, range(step * size, (step + 1) * size), settings.run.micro_batch_size, engine.mesh.dp
    )


def train_on_this_rank(flags, steps, loss_scale, sample_options, world):
    with allow_deepspeed_fp16():
        engine, settings = build_engine(flags, world)
    history = []
    engine.measure_first_load(step_batches(engine, settings, 0, **sample_options))
    for step in range(steps):
        result = engine.compute_gradients(step_batches(engine, settings, step, **sample_options), loss_scale=loss_scale)
        history.append(
            (result.loss, result.grad_norm, own_pieces(engine, "gradient", result.grad_scale), result.metrics)
        )
        assert compare_replicas(engine.zero) is None
        engine.update(result, settings.learning_rate.lr)
    valid_loss = engine.evaluate([step_batches(engine, settings, steps, **sample_options)]).means()["loss"]
    engine.zero.wait()
    return history, own_pieces(engine, "weight"), valid_loss


@dataclass
class Outcome:
    losses: list[float]
    norms: list[float]
    gradients: list[dict[str, torch.Tensor]]
    weights: dict[str, torch.Tensor]
    valid_loss: float
    metrics: Sequence[dict[str, float]] = ()

    def assert_close(self, expected, tolerance=1e-4):
        """Each tensor is judged against its own largest element."""
        assert self.losses == _approx(expected.losses, tolerance / 10)
        assert self.norms == _approx(expected.norms, tolerance)
        assert self.valid_loss == _approx(expected.valid_loss, tolerance / 10)
        for ours, theirs in zip(self.metrics, expected.metrics, strict=False):
            assert {name: ours[name] for name in theirs} == _approx(theirs, tolerance)
        for ours, theirs in zip([*self.gradients, self.weights], [*expected.gradients, expected.weights], strict=True):
            assert_same_gradients(ours, theirs, tolerance)


def _approx(expected, tolerance):
    import pytest

    return pytest.approx(expected, rel=tolerance)


def train_on_ranks(flags, steps=3, loss_scale=1.0, **sample_options):
    settings = read_flags(flags)
    arguments = (train_on_this_rank, flags, steps, loss_scale, sample_options)
    return joined(on_ranks(settings.layout.world_size, *arguments, device=settings.compute.device))


def joined(ranks):
    """The outcome of all ranks' `train_on_this_rank`."""
    histories, weights, valid_losses = zip(*ranks, strict=True)
    assert len({tuple(step[:2] for step in history) for history in histories}) == 1, "ranks disagree on loss or norm"
    return Outcome(
        losses=[step[0] for step in histories[0]],
        norms=[step[1] for step in histories[0]],
        gradients=[assemble(history[step][2] for history in histories) for step in range(len(histories[0]))],
        weights=assemble(weights),
        valid_loss=valid_losses[0],
        metrics=[step[3] for step in histories[0]],
    )


def _steps_of_job(command, flags, world):
    """Runs a command's job, and returns each update's metrics and gradients, and the rows that it logged."""
    argv, environment = shlex.split(flags), Environment(world.group.size, torch.cuda.is_available())
    job = (
        plan_finetuning(FINETUNE.resolve(argv, environment)) if command == "finetune" else plan(argv, None, environment)
    )
    steps, update, history = [], TrainEngine.update, _History()

    def recording(engine, result, *rates):
        steps.append((result.metrics, own_pieces(engine, "gradient", result.grad_scale)))
        update(engine, result, *rates)

    with mock.patch.object(TrainEngine, "update", recording):
        run_job(replace(job, callbacks=[history]), world)
    return steps, history.rows


def steps_of_job(command, flags, ranks=1, device="cpu"):
    """Each step's metrics and whole gradients, and the rows of evaluations."""
    flags = f"--device {device} --fp32 --lr {LR} --lr-decay-style constant --adam-eps {EPS} --weight-decay 0 {flags}"
    by_rank = on_ranks(ranks, _steps_of_job, command, flags, device=device)
    steps = zip(*(steps for steps, _ in by_rank), strict=True)
    evaluations = [row for row in by_rank[0][1] if "valid_loss" in row]
    return [(step[0][0], assemble(pieces for _, pieces in step)) for step in steps], evaluations


def assert_same_gradients(ours, theirs, tolerance=1e-4):
    assert ours.keys() == theirs.keys()
    for name, tensor in theirs.items():
        error = (ours[name] - tensor).abs().max()
        assert error <= tolerance * tensor.abs().max() + 1e-7, f"{name} is off by {error:.3g}"
