"""A model that a user's own program defines."""

import dataclasses
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import megatron_lite
import megatron_lite as ml
from examples.own_model import HIDDEN, VOCABULARY, Counting, OwnModel
from tests.commands import ROOT, column, read_metrics, refusal


def test_a_users_own_model_trains_and_resumes_under_another_layout(tmp_path):
    flags = "--device cpu --train-iters 30 --lr 1e-2 --adam-eps 1e-4 --log-interval 1 --micro-batch-size 2"
    megatron_lite.train(
        OwnModel(), Counting(), argv=f"{flags} --metrics-file {tmp_path}/alone --save {tmp_path}/one".split()
    )
    flags += f" --metrics-file {tmp_path}/split --save {tmp_path}/run"
    # The middle of the run is made by the example of release 0.1.0, unchanged.
    layout = "--tp 2 --pp 2 --dp 2 --zero-stage 3 --exit-interval 4"
    subprocess.run(
        [sys.executable, ROOT / "tests/api/release_0_1_0/own_model.py", *f"{flags} {layout}".split()],
        cwd=tmp_path,
        check=True,
    )
    megatron_lite.train(
        OwnModel(), Counting(), argv=f"{flags} --tp 3 --no-sequence-parallel --micro-batch-size 8".split()
    )
    alone, split = (column(read_metrics(tmp_path / name), "loss") for name in ("alone", "split"))
    assert split == pytest.approx(alone, rel=1e-4) and alone[-1] < alone[0] / 2
    ours, theirs = (megatron_lite.read_weights(f"{tmp_path}/{name}") for name in ("run", "one"))
    assert ours.keys() == theirs.keys() and (ours["layers.0.gain"] - theirs["layers.0.gain"]).abs().max() < 1e-4
    again = f"--device cpu --train-iters 1 --load {tmp_path}/run --finetune --metrics-file {tmp_path}/again"
    megatron_lite.train(OwnModel(), Counting(), argv=again.split())
    assert column(read_metrics(tmp_path / "again"), "loss")[0] < alone[0] * 0.75
    assert "Only the program that defines it" in refusal(
        "convert", f"--load {tmp_path}/run --save {tmp_path}/hf --to hf"
    )


class _Wrong(OwnModel):
    def __init__(self, fault):
        self.fault = fault

    def build_block(self, index, group):
        block = super().build_block(index, group)
        if self.fault == "partial" and index == 1:
            block.declare("gain", dataclasses.replace(block.shardings["gain"], partial=True))
        return block

    def activation_shapes(self, index, batch, group):
        return [(3, 3)] if self.fault == "shape" else super().activation_shapes(index, batch, group)

    def check_layout(self, layout):
        pass


class _WrongLabels(Counting):
    def batch(self, positions):
        return {name: rows - (name == "labels") for name, rows in super().batch(positions).items()}


def test_mistakes_in_a_users_model_are_caught():
    replicated = ["--device", "cpu", "--tp", "3", "--no-sequence-parallel", "--micro-batch-size", "8"]
    megatron_lite.verify(OwnModel(), Counting(), argv=replicated)
    with pytest.raises(SystemExit, match="this layout is off by"):
        megatron_lite.verify(_Wrong("partial"), Counting(), argv=replicated)
    with pytest.raises(SystemExit, match="activation_shapes promise"):
        megatron_lite.train(_Wrong("shape"), Counting(), argv=["--device", "cpu", "--virtual-stages", "2"])
    with pytest.raises(SystemExit, match="does not support context parallelism"):
        megatron_lite.train(_Wrong(None), Counting(), argv=["--device", "cpu", "--cp", "2"])
    with pytest.raises(SystemExit, match=r"labels hold \[-1"):
        megatron_lite.train(OwnModel(), _WrongLabels(), argv=["--device", "cpu"])


WEIGHTS = (
    ml.LogicalTensor("in", (VOCABULARY, HIDDEN), init_std=0.3),
    ml.LogicalTensor("out", (VOCABULARY, HIDDEN), init_std=0.3),
)


class _Embedding(nn.Module):
    def __init__(self, group):
        super().__init__()
        self.table = ml.VocabParallelEmbedding(WEIGHTS[0], group)

    def forward(self, batch):
        return (self.table(batch["tokens"]),)


class _Residual(nn.Module):
    """It may be used by only some samples, and may penalise what it adds."""

    def __init__(self, index, trait, group):
        super().__init__()
        self.index, self.trait, self.group = index, trait, group
        name, std = ("twice", 0.1 * index) if trait == "name twice" else (f"layer{index}", 0.2)
        self.up = ml.ColumnParallelLinear([ml.Projection(f"{name}.up", HIDDEN, 8, std)], group)
        self.down = ml.RowParallelLinear(ml.Projection(f"layer{index}.down", 8, HIDDEN, 0.2), group)
        if trait == "frozen" and index == 1:
            self.requires_grad_(False)
        if trait == "hook":
            self.down.weight.register_hook(lambda grad: grad)

    def forward(self, batch, hidden):
        tokens = batch["tokens"].numel()
        is_used = batch["tokens"][:, 0] % 2 != self.index % 2
        if self.trait == "skipping" and not is_used.any():
            return (hidden,)
        change = self.down(self.up(hidden, tokens)[0].tanh())
        if self.trait == "skipping":
            change = change * is_used.repeat_interleave(batch["tokens"].shape[1])[:, None]
        if self.trait != "penalised":
            return (hidden + change,)
        size = (change.square().sum(1) * self.group.local_part(torch.ones(tokens))).sum()
        return hidden + change, {"penalty": size, "size": size}


class _Head(nn.Module):
    def __init__(self, trait, group):
        super().__init__()
        table = replace(WEIGHTS[1], init_std=0.0) if trait == "zero head" else WEIGHTS[1]
        self.trait, self.output = trait, ml.VocabParallelHead(table, group)

    def forward(self, batch, hidden):
        loss, correct = self.output(hidden, batch["labels"], batch.token_weight)
        if self.trait == "third output":
            return loss, correct, hidden.sum()
        return (0.25 * loss if self.trait == "scaled" else loss), correct


class Residuals(OwnModel):
    def __init__(self, trait):
        self.trait = trait

    def build_block(self, index, group):
        if index == 0:
            return _Embedding(group)
        return _Head(self.trait, group) if index == len(self.blocks()) - 1 else _Residual(index, self.trait, group)

    def loss_terms(self):
        return {"penalty": ml.Loss(weight=0.01, per="sample"), "size": ml.Metric()} if self.trait == "penalised" else {}


def first_weights(model):
    return ml.train(model, Counting(), train_iters=1, lr=0, device="cpu", return_weights=True).weights


@pytest.mark.parametrize("zero_stage", [1, 2, 3])
def test_a_block_that_only_some_ranks_use_gets_the_right_gradients(zero_stage):
    ml.verify(Residuals("skipping"), Counting(), device="cpu", dp=2, global_batch_size=2, zero_stage=zero_stage)


@pytest.mark.parametrize(
    "layout",
    [
        {"pp": 2, "dp": 2, "pipeline_schedule": "zero-bubble"},
        {"tp": 3, "checkpoint_activations": True},
        {"tp": 2, "sequence_parallel": False},
    ],
)
def test_a_loss_from_any_block_equals_plain_torch(layout):
    weights = {name: tensor.requires_grad_() for name, tensor in first_weights(Residuals("penalised")).items()}
    batch = {name: torch.from_numpy(rows) for name, rows in Counting().batch(range(4)).items()}
    hidden, size = weights["in"][batch["tokens"]], 0
    for index in (1, 2, 3):
        change = (hidden @ weights[f"layer{index}.up.weight"].t()).tanh() @ weights[f"layer{index}.down.weight"].t()
        hidden, size = hidden + change, size + change.square().sum()
    loss = F.cross_entropy((hidden @ weights["out"].t()).flatten(0, 1), batch["labels"].flatten())
    (loss + 0.01 * size / 4).backward()
    sgd = {"optimizer": "sgd", "lr": 1, "weight_decay": 0, "clip_grad": 0, "train_iters": 1, "global_batch_size": 4}
    result = ml.train(Residuals("penalised"), Counting(), device="cpu", return_weights=True, **sgd, **layout)
    logged = [result.history[0][name] for name in ("loss", "penalty", "size")]
    assert logged == pytest.approx([loss.item(), size.item() / 4, size.item() / 64], rel=1e-5)
    for name, tensor in weights.items():
        torch.testing.assert_close(tensor.detach() - result.weights[name], tensor.grad, atol=2e-6, rtol=1e-4)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("trait", "message"),
    [
        ("name twice", "twice.up.weight is declared both as"),
        ("scaled", "scaled by 0.25 after its gradients"),
        ("third output", "The last block returns tensors of the shapes"),
        ("hook", "has a gradient hook"),
    ],
)
def test_what_would_be_silently_wrong_is_refused(trait, message):
    with pytest.raises(SystemExit, match=message):
        ml.train(Residuals(trait), Counting(), device="cpu", train_iters=1)


def test_ties_do_not_count_as_correct():
    assert ml.train(Residuals("zero head"), Counting(), device="cpu", train_iters=1, tp=2).history[0]["accuracy"] == 0


def test_weights_that_require_no_gradient_stay_and_are_saved(tmp_path):
    before = first_weights(Residuals("frozen"))
    flags = {"device": "cpu", "train_iters": 4, "lr": 0.01, "save": tmp_path}
    ml.train(Residuals("frozen"), Counting(), exit_interval=2, tp=2, dp=2, zero_stage=3, **flags)
    with pytest.raises(SystemExit, match=r"no optimizer state for layer1\.up\.weight"):
        ml.train(Residuals(None), Counting(), **flags)
    after = ml.read_weights(ml.train(Residuals("frozen"), Counting(), pp=2, **flags).checkpoint)
    assert {name for name in before if before[name].equal(after[name])} == {"layer1.up.weight", "layer1.down.weight"}
