"""Distillation against TRL's divergences on transformers' whole logits."""

import shlex

import pytest
import torch
import torch.nn.functional as F

from megatron_lite.cli import pretrain_llama, verify
from megatron_lite.config.commands import FINETUNE, VERIFY
from megatron_lite.config.resolve import Environment
from megatron_lite.training.finetuning import plan_finetuning
from tests.commands import column, pretrain, read_metrics, refusal
from tests.ranks import assert_same_gradients, on_ranks, steps_of_job
from tests.reference import gradients_of, load_model, seq2seq_outputs
from tests.tuning import finetune, records, with_tokenizer, write

BETAS = {"forward_kl": 0.0, "reverse_kl": 1.0, "jsd": 0.3}


def trl_losses(student, teacher, arrays, kind="forward_kl", temperature=1.0, weight=1.0):
    """The loss and its two parts, on the vocabulary that both models have."""
    from trl.experimental.gkd import GKDTrainer  # a machine that runs only the GPU tests may lack it

    labels = torch.from_numpy(arrays["labels"])
    logits, taught = (
        (seq2seq_outputs(each, arrays) if "source" in arrays else each(torch.from_numpy(arrays["tokens"]))).logits
        for each in (student, teacher)
    )
    shared = min(logits.shape[-1], taught.shape[-1])
    both = logits[..., :shared], taught[..., :shared].detach()
    divergence = GKDTrainer.generalized_jsd_loss(*both, labels, BETAS[kind], temperature) * temperature**2
    cross_entropy = F.cross_entropy(logits.flatten(0, 1), labels.flatten())
    loss = weight * divergence + (1 - weight) * cross_entropy
    return {"loss": loss, "divergence": divergence, "cross_entropy": cross_entropy}


@pytest.mark.parametrize(
    ("student", "teacher", "kind", "ranks", "layout"),
    [
        pytest.param("tied", "wide", "jsd", 4, "--tp 2 --pp 2", marks=pytest.mark.quick),
        ("wide", "gemma2", "reverse_kl", 3, "--tp 3 --micro-batch-size 3"),  # two ranks have only padding
        ("gemma2", "tied", "forward_kl", 4, "--pp 2 --pipeline-schedule zbv --zero-stage 3"),
        ("untied", "mixtral", "jsd", 4, "--ep 4 --cp 2 --zero-stage 3 --offload --micro-batch-size 2"),
        ("qwen3 moe", "gpt2", "reverse_kl", 4, "--ep 2 --tp 2 --no-sequence-parallel --pp 2 --virtual-stages 2"),
        ("untied", "qwen3", "forward_kl", 2, "--deepspeed --zero-stage 3 --no-packing --micro-batch-size 2"),
        ("t5", "flan", "jsd", 4, "--tp 2 --pp 2 --micro-batch-size 3"),
        ("untied", "nine heads", "jsd", 1, "--compile --micro-batch-size 7"),
    ],
)
def test_a_tuning_step_equals_trls(references, tmp_path, student, teacher, kind, ranks, layout):
    folders = [with_tokenizer(references.folder(name), tmp_path / name.replace(" ", "")) for name in (student, teacher)]
    flags = f"--load {folders[0]} --train-data {write(tmp_path / 't.jsonl', records(7))} --max-target-length 8"
    arrays = plan_finetuning(FINETUNE.resolve(flags.split())).open_data().train.batch(range(7))
    flags += f" --teacher {folders[1]} --global-batch-size 7 --train-iters 1 --distillation-loss {kind} --jsd-beta 0.3"
    flags += f" --distillation-temperature 1.7 --distillation-weight 0.8 {layout}"
    ((metrics, gradients),), _ = steps_of_job("finetune", flags, ranks)
    models = [load_model(folder) for folder in folders]
    expected = trl_losses(*models, arrays, kind, temperature=1.7, weight=0.8)
    assert {name: metrics[name] for name in expected} == pytest.approx(
        {n: v.item() for n, v in expected.items()}, rel=1e-5
    )
    assert_same_gradients(gradients, gradients_of(models[0], expected["loss"], student))


def test_pretraining_takes_the_forward_kl_by_default_and_keeps_its_z_loss(references):
    student, teacher = references.folder("untied"), references.folder("qwen2 moe")
    flags = f"--load {student} --mock-data --seq-length 13 --global-batch-size 4 --train-iters 1 --eval-iters 1"
    data = pretrain_llama.plan(shlex.split(flags), None, Environment()).open_data()
    flags += f" --teacher {teacher} --z-loss-coeff 0.01 --zero-shot-evaluation --tp 2 --cp 2"
    ((metrics, gradients),), (before, _) = steps_of_job("pretrain", flags, ranks=4)
    models, arrays = [load_model(student), load_model(teacher)], data.train.batch(range(4))
    loss = trl_losses(*models, arrays)["loss"]
    z_loss = models[0](torch.from_numpy(arrays["tokens"])).logits.logsumexp(-1).square().mean()
    assert [metrics["loss"], metrics["z_loss"]] == pytest.approx([loss.item(), z_loss.item()], rel=1e-5)
    assert_same_gradients(gradients, gradients_of(models[0], loss + 0.01 * z_loss, "untied"))
    valid = trl_losses(*models, data.valid.batch(range(4)))
    expected = [valid["loss"].item(), valid["cross_entropy"].exp().item()]
    assert [before["valid_loss"], before["valid_ppl"]] == pytest.approx(expected, rel=1e-5)


def test_lora_generation_and_a_resume_work_with_a_teacher(references, tmp_path):
    student, teacher = (with_tokenizer(references.folder(name), tmp_path / name) for name in ("tied", "mixtral"))
    train, valid = write(tmp_path / "t.jsonl", records(16)), write(tmp_path / "v.jsonl", records(3))
    data = f"--train-data {train} --valid-data {valid}"
    flags = f"--load {student} --teacher {teacher} {data} --lora-rank 2 --train-iters 4 --lr 1e-2 --adam-eps 1e-4"
    flags += " --metrics exact_match --global-batch-size 8"
    whole, (expected,) = finetune(flags, tmp_path / "whole")
    for layout in ("--tp 2", "--pp 2 --dp 2 --zero-stage 3"):
        parts, scores = finetune(f"{flags} {layout} --save {tmp_path}/run --exit-interval 2", tmp_path / "parts")
    assert column(parts, "loss") == pytest.approx(column(whole, "loss"), rel=1e-4)
    assert scores[-1] == pytest.approx(expected, rel=1e-4) and whole[2]["loss"] < whole[0]["loss"]


@pytest.mark.parametrize("kind", BETAS)
def test_a_model_learns_nothing_from_itself_even_in_bf16(references, tmp_path, kind):
    folder = references.folder("tied")
    flags = f"--load {folder} --teacher {folder} --distillation-loss {kind} --mock-data --seq-length 13 --bf16"
    pretrain(f"{flags} --device cpu --train-iters 0 --eval-iters 1", tmp_path / "m")
    (row,) = read_metrics(tmp_path / "m", "valid_loss")
    assert abs(row["valid_loss"]) < 1e-6 < row["valid_cross_entropy"]


def test_verify_checks_the_teacher_too(references):
    flags = f"--device cpu --model tiny --teacher {references.folder('mixtral')} --ep 2 --tp 2"
    verification = verify._task(VERIFY.resolve(flags.split())).function.__self__
    assert verification.model.teacher.has_experts
    assert all(0 < each.largest < 1e-4 for each in on_ranks(2, verification.differences, "fp32")[0])


def test_a_teacher_that_does_not_fit_is_refused(references, tmp_path):
    student = with_tokenizer(references.folder("tied"), tmp_path / "student")
    flags = f"--device cpu --load {student} --mock-data --seq-length 13"
    other = with_tokenizer(references.folder("untied"), tmp_path / "other")
    (other / "tokenizer.json").write_text((other / "tokenizer.json").read_text().replace('"w', '"x'))
    for wrong, message in {
        f"--teacher {other}": "has another tokenizer",
        f"--teacher {references.folder('wide')}": "nothing shows that the rest is padding",
        f"--teacher {references.folder('t5')}": "have an encoder",
        f"--teacher {references.folder('untied')} --pp 6": "--teacher is split as the student is",
        f"--teacher {student} --layout auto --global-batch-size 4": "The planner does not count",
        f"--teacher {tmp_path}/missing": "--teacher",
        f"--teacher {student} --distillation-weight 1.5": "at most 1",
        f"--teacher {tmp_path}/run --save {tmp_path}/run": "is this run's --save",
        "--distillation-temperature 2": "needs --teacher",
    }.items():
        assert message in refusal("pretrain-llama", f"{flags} {wrong}")
