"""Packing, preferences and distillation on CUDA against one CPU process, which other tests hold against TRL."""

import pytest

from tests.commands import run
from tests.ranks import assert_same_gradients, steps_of_job
from tests.tuning import pairs, with_tokenizer, write

pytestmark = pytest.mark.gpu

SFT = "--source-field prompt --target-field chosen"
JOBS = {"sft": SFT, "dpo": "--objective dpo --dpo-loss-type sigmoid sft", "jsd": f"{SFT} --distillation-loss jsd"}


@pytest.mark.parametrize(
    ("job", "ranks", "layout"),
    [
        ("sft", 1, "--compile"),
        ("dpo", 4, "--tp 2 --cp 2 --no-compile"),
        ("jsd", 4, "--pp 2 --zero-stage 3 --no-compile"),
    ],
)
def test_gpus_equal_the_cpu(references, tmp_path, job, ranks, layout):
    folder = with_tokenizer(references.folder("tied"), tmp_path / "model")
    flags = f"--load {folder} --train-data {write(tmp_path / 'p.jsonl', pairs(14))} --global-batch-size 7 {JOBS[job]}"
    flags += f" --teacher {references.folder('mixtral')}" if job == "jsd" else ""
    expected, _ = steps_of_job("finetune", flags)
    found, _ = steps_of_job("finetune", f"{flags} {layout} --micro-batch-size 2", ranks, "cuda")
    for (metrics, gradients), (on_cpu, cpu_gradients) in zip(found, expected, strict=True):
        assert metrics["loss"] == pytest.approx(on_cpu["loss"], rel=1e-4)
        assert_same_gradients(gradients, cpu_gradients, 1e-3)


def test_the_compiled_divergence_holds_in_bf16(references):
    teacher = f"--teacher {references.folder('wide')} --distillation-loss jsd --distillation-weight 0.5"
    run("verify", f"--device cuda --model qwen2.5-1.5b --seq-length 1024 {teacher}")  # it exits unless they are equal
