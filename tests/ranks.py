"""What tests run on real gloo ranks. Ranks import this module, so it stays clear of transformers."""

import shlex
from dataclasses import dataclass
from functools import partial
from unittest import mock

import numpy as np
import torch

from megatron_lite.checkpoint.loading import open_model
from megatron_lite.cli.pretrain_llama import GROUPS
from megatron_lite.config.flags import parse_flags
from megatron_lite.config.llama import LlamaConfig
from megatron_lite.data.samples import IGNORED_LABEL
from megatron_lite.distributed.local_launch import run_locally
from megatron_lite.distributed.rank import Task
from megatron_lite.models.llama import Llama
from megatron_lite.tensor_parallel.initialization import RandomWeights
from megatron_lite.training.batches import deal
from megatron_lite.training.settings import TrainingSettings
from megatron_lite.training.trainer import Trainer

BATCH, LR, DECAY, CLIP, EPS = 12, 1e-2, 0.1, 1.0, 1e-4
DEFAULTS = f"--device cpu --lr {LR} --weight-decay {DECAY} --clip-grad {CLIP} --adam-eps {EPS} --seq-length 13"


def on_ranks(count, function, *arguments, device="cpu"):
    """Each rank's result of function(*arguments, world)."""
    return run_locally(Task(partial(function, *arguments), count, device), preload=["tests.preload"])


@dataclass(frozen=True)
class RaggedSamples:
    """Random tokens, of which each sample labels another number, so that a mean of means would show."""

    vocab_size: int
    length: int
    labelled: tuple[int, ...] = (13, 2, 9, 0, 1, 12, 7)
    per_epoch: None = None

    def batch(self, positions):
        rows = np.stack([np.random.default_rng(at).integers(self.vocab_size, size=self.length + 1) for at in positions])
        labels = rows[:, 1:].copy()
        for row, position in zip(labels, positions, strict=True):
            row[: max(0, self.length - self.labelled[position % len(self.labelled)] * max(1, self.length // 13))] = (
                IGNORED_LABEL
            )
        return {"tokens": rows[:, :-1].copy(), "labels": labels}


def allow_deepspeed_fp16():
    """DeepSpeed refuses fp16 on CPUs that lack instructions for it. It works there, if slowly."""
    return mock.patch("deepspeed.accelerator.cpu_accelerator.CPU_Accelerator.is_fp16_supported", lambda self: True)


def read_flags(flags):
    given = parse_flags(shlex.split(f"{DEFAULTS} {flags}"), GROUPS, "test", "")
    return given, TrainingSettings.from_flags(given)


def on_layout(flags, function):
    return on_ranks(read_flags(flags)[1].layout.world_size, function, flags)


def build_trainer(flags, world):
    """From --load, or else from the architecture flags and the seed."""
    given, settings = read_flags(flags)
    stored = open_model(given["load"]) if "load" in given else None
    if stored:
        config = LlamaConfig.from_stored(stored.record.config).overridden(given, "")
    else:
        config = LlamaConfig.from_flags(given)
    model = Llama(config, settings.run.seq_length)
    trainer = Trainer(model, world, settings.layout, settings.compute, settings.optimizer, settings.run.seed)
    trainer.engine.load("weight", stored.weights if stored else RandomWeights(settings.run.seed))
    return trainer, settings


def own_pieces(trainer, kind, scale=1.0):
    return [(part, (values * scale).cpu()) for part, values in trainer.engine.pieces(kind)]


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


def step_batches(trainer, settings, step, **sample_options):
    samples = RaggedSamples(trainer.model.config.vocab_size, settings.run.seq_length, **sample_options)
    size = settings.run.global_batch_size or BATCH
    return deal(samples, range(step * size, (step + 1) * size), settings.run.micro_batch_size, trainer.context.dp)


def _train(flags, steps, sample_options, world):
    with allow_deepspeed_fp16():
        trainer, settings = build_trainer(flags, world)
    history = []
    for step in range(steps):
        result = trainer.compute_gradients(step_batches(trainer, settings, step, **sample_options))
        history.append((result.loss, result.grad_norm, own_pieces(trainer, "gradient", result.grad_scale)))
        trainer.update(result, settings.learning_rate.lr)
    valid_loss = trainer.evaluate([step_batches(trainer, settings, steps, **sample_options)])
    trainer.engine.wait()
    return history, own_pieces(trainer, "weight"), valid_loss


@dataclass
class Outcome:
    losses: list[float]
    norms: list[float]
    gradients: list[dict[str, torch.Tensor]]
    weights: dict[str, torch.Tensor]
    valid_loss: float

    def assert_close(self, expected, tolerance=1e-4):
        """Each tensor is judged against its own largest element."""
        assert self.losses == _approx(expected.losses, tolerance / 10)
        assert self.norms == _approx(expected.norms, tolerance)
        assert self.valid_loss == _approx(expected.valid_loss, tolerance / 10)
        for ours, theirs in zip([*self.gradients, self.weights], [*expected.gradients, expected.weights], strict=True):
            assert ours.keys() == theirs.keys()
            for name, tensor in theirs.items():
                error = (ours[name] - tensor).abs().max()
                assert error <= tolerance * tensor.abs().max() + 1e-7, f"{name} is off by {error:.3g}"


def _approx(expected, tolerance):
    import pytest

    return pytest.approx(expected, rel=tolerance)


def train_on_ranks(flags, steps=3, **sample_options):
    settings = read_flags(flags)[1]
    ranks = on_ranks(settings.layout.world_size, _train, flags, steps, sample_options, device=settings.compute.device)
    histories, weights, valid_losses = zip(*ranks, strict=True)
    assert len({tuple(step[:2] for step in history) for history in histories}) == 1, "ranks disagree on loss or norm"
    return Outcome(
        losses=[loss for loss, _, _ in histories[0]],
        norms=[norm for _, norm, _ in histories[0]],
        gradients=[assemble(history[step][2] for history in histories) for step in range(steps)],
        weights=assemble(weights),
        valid_loss=valid_losses[0],
    )
