"""--z-loss-coeff: both losses and every gradient equal those from transformers' whole logits."""

import json

import pytest
import torch
import torch.nn.functional as F

import megatron_lite as ml
from examples.own_model import Counting, OwnModel
from examples.own_recipe import WithZLoss
from tests.api.test_own_model import Residuals, first_weights
from tests.commands import SMALL, pretrain, read_metrics, run
from tests.models.tiny_families import TINY_FAMILIES
from tests.ranks import BATCH, ragged, train_on_ranks
from tests.reference import T5_MODELS, by_logical_name, load_model, seq2seq_outputs, through_files

Z = 0.05  # large, so that it is a good part of each gradient


def both_losses(logits, labels):
    logits, labels = logits.flatten(0, 1), torch.as_tensor(labels).flatten()
    return F.cross_entropy(logits, labels), logits[labels != -100].logsumexp(1).square().mean()


def first_step_of_transformers(references, name):
    model = load_model(references.folder(name))
    arrays = ragged(name in T5_MODELS, model.config.vocab_size, 13).batch(range(BATCH))
    outputs = seq2seq_outputs(model, arrays) if name in T5_MODELS else model(torch.from_numpy(arrays["tokens"]))
    loss, z_loss = both_losses(outputs.logits, arrays["labels"])
    (loss + Z * z_loss).backward()
    gradients = {key: parameter.grad for key, parameter in model.named_parameters()}
    gradients = through_files(model, gradients) if name in TINY_FAMILIES else by_logical_name(gradients)
    return {"loss": loss.item(), "z_loss": z_loss.item()}, gradients


@pytest.mark.parametrize(
    ("model", "layout", "tolerance"),
    [
        pytest.param("untied", "--tp 3 --micro-batch-size 4", 1e-4, marks=pytest.mark.quick),  # 101 rows: padded logits
        ("tied", "--tp 2 --no-sequence-parallel --pp 2 --pipeline-schedule zbv --micro-batch-size 3", 1e-4),
        ("untied", "--cp 2 --dp 2 --zero-stage 3 --micro-batch-size 5", 1e-4),
        ("gemma2", "--tp 2 --micro-batch-size 6", 1e-4),  # soft-capped logits
        ("t5", "--tp 2 --pp 2 --micro-batch-size 4", 1e-4),
        ("untied", "--tp 2 --fp16 --micro-batch-size 6", 2e-2),
        pytest.param("gemma2", "--device cuda --fp32 --compile --micro-batch-size 6", 1e-3, marks=pytest.mark.gpu),
    ],
)
def test_losses_and_gradients_equal_transformers(references, model, layout, tolerance):
    flags = f"--load {references.folder(model)} --z-loss-coeff {Z} {layout}"
    ours = train_on_ranks(flags, steps=1, loss_scale=1024.0)
    losses, gradients = first_step_of_transformers(references, model)
    assert {name: ours.metrics[0][name] for name in losses} == pytest.approx(losses, rel=tolerance / 10)
    assert ours.gradients[0].keys() == gradients.keys()
    for name, gradient in gradients.items():
        assert (ours.gradients[0][name] - gradient).abs().max() <= tolerance * gradient.abs().max() + 1e-7, name


def test_it_works_in_a_users_own_model():
    weights = {name: tensor.requires_grad_() for name, tensor in first_weights(Residuals(None)).items()}
    batch = Counting().batch(range(4))
    hidden = weights["in"][torch.from_numpy(batch["tokens"])]
    for layer in ("layer1", "layer2", "layer3"):
        hidden = hidden + (hidden @ weights[f"{layer}.up.weight"].t()).tanh() @ weights[f"{layer}.down.weight"].t()
    loss, z_loss = both_losses(hidden @ weights["out"].t(), batch["labels"])
    (loss + Z * z_loss).backward()
    sgd = {"optimizer": "sgd", "lr": 1, "weight_decay": 0, "clip_grad": 0, "train_iters": 1, "global_batch_size": 4}
    result = ml.train(Residuals(None), Counting(), device="cpu", return_weights=True, z_loss_coeff=Z, **sgd)
    assert [result.history[0][name] for name in ("loss", "z_loss")] == pytest.approx([loss.item(), z_loss.item()])
    for name, tensor in weights.items():
        torch.testing.assert_close(tensor.detach() - result.weights[name], tensor.grad, atol=2e-6, rtol=1e-4)


def test_the_logged_losses_stay_the_cross_entropy(corpus, tmp_path, capsys):
    rows = {}
    for coefficient in (0, Z):
        path = tmp_path / str(coefficient)
        (step,) = pretrain(f"{SMALL} {corpus} --train-iters 1 --lr 0 --z-loss-coeff {coefficient}", path)
        rows[coefficient] = step | read_metrics(path, "valid_loss")[0]
    assert rows[Z].keys() - rows[0].keys() == {"z_loss", "valid_z_loss", "test_z_loss"}
    assert [rows[Z][name] for name in ("loss", "valid_loss")] == [rows[0][name] for name in ("loss", "valid_loss")]
    assert rows[Z]["valid_z_loss"] == pytest.approx(rows[Z]["z_loss"], rel=0.05)
    assert f"| z_loss {rows[Z]['z_loss']:.4g} |" in capsys.readouterr().out


def test_fine_tuning_counts_only_the_targets(corpus, tmp_path):
    """With logits that are all zero, each label's log-sum-exp is its cross-entropy."""
    pairs = tmp_path / "pairs.jsonl"
    pairs.write_text("".join(json.dumps({"source": "a b " * n, "target": "c " * n}) + "\n" for n in range(1, 5)))
    pretrain(f"{SMALL} {corpus} --train-iters 0 --init-method-std 1e-12 --seq-length 64 --save {tmp_path}/base")
    flags = f"--device cpu --load {tmp_path}/base --finetune --train-data {pairs} --train-iters 1 --micro-batch-size 3"
    run(
        "finetune",
        f"{flags} --source-field source --target-field target --z-loss-coeff {Z} --metrics-file {tmp_path}/m",
    )
    (row,) = read_metrics(tmp_path / "m")
    assert row["z_loss"] == pytest.approx(row["loss"] ** 2)


class _PlainLoss(torch.nn.Module):
    def __init__(self, unused_head):
        super().__init__()
        self.unused_head = unused_head

    def forward(self, batch, hidden):
        return (hidden.square().sum() * batch.token_weight,)


class _WithoutOurLoss(OwnModel):
    def __init__(self, holds_a_head):
        self.holds_a_head = holds_a_head

    def build_block(self, index, group):
        block = super().build_block(index, group)
        return _PlainLoss(block if self.holds_a_head else None) if index == len(self.blocks()) - 1 else block


class _OwnLoss(ml.Objective):
    terms = {"loss": ml.Loss()}  # noqa: RUF012


@pytest.mark.quick
@pytest.mark.parametrize(
    ("model", "objective", "message"),
    [
        (_WithoutOurLoss(holds_a_head=False), None, "inside the cross-entropy of VocabParallelHead"),
        (_WithoutOurLoss(holds_a_head=True), None, "inside the cross-entropy of VocabParallelHead"),
        ("tiny", _OwnLoss(), "inside the cross-entropy of VocabParallelHead"),
        ("tiny", WithZLoss(), "which the model has already"),
    ],
)
def test_it_is_refused_where_it_cannot_apply(model, objective, message):
    for function in (ml.train, ml.verify):
        with pytest.raises(SystemExit, match=message):
            function(model, Counting(), objective=objective, device="cpu", seq_length=16, z_loss_coeff=Z)
