"""The planner, verify_layout and the profiler."""

import json
import shlex
from contextlib import redirect_stdout
from xml.etree import ElementTree

import pytest

from megatron_lite.cli import verify
from megatron_lite.cli.pretrain_llama import plan
from megatron_lite.config.commands import GENERATE, PRETRAIN_LLAMA, VERIFY
from megatron_lite.config.resolve import Environment
from megatron_lite.context_parallel.ring import RingAttention
from megatron_lite.utils.errors import UserError
from megatron_lite.utils.gpus import GPUS, gpu_named
from megatron_lite.zero.grouping import BucketPlan
from tests.commands import SMALL, pretrain, refusal, run
from tests.ranks import on_ranks

SEVEN_B = "--model llama2-7b --seq-length 4096 --global-batch-size 32"


@pytest.mark.quick
def test_the_best_plan_is_a_command_that_training_accepts(tmp_path, capsys):
    run("plan", f"{SEVEN_B} --gpus 8 --pp 2 --mock-data --timeline {tmp_path}/plan.svg")
    lines = capsys.readouterr().out.splitlines()
    rows = [line.split() for line in lines[5:-2]]
    seconds = [float(row[10]) for row in rows]
    assert seconds == sorted(seconds) and all(row[1] == "2" and float(row[18]) <= 0.9 * 79 for row in rows)
    layout = plan(
        [*shlex.split(lines[-1].partition("pretrain_llama.py")[2]), "--device", "cpu"], None, Environment(8)
    ).settings.layout
    assert [layout.tp, layout.pp, layout.cp, layout.replicas, layout.ep, layout.zero_stage, layout.schedule] == [
        *map(int, rows[0][:6]),
        rows[0][6],
    ]
    assert len(ElementTree.parse(tmp_path / "plan.svg").getroot()) > 16


def test_the_planner_says_when_nothing_fits():
    assert "No layout fits: the smallest needs" in refusal("plan", f"{SEVEN_B} --gpus 2 --gpu rtx-4090")
    assert "7 ranks, which is not a multiple of --tp 2" in refusal("plan", f"{SEVEN_B} --gpus 7 --tp 2")
    assert "No layout divides" in refusal("plan", f"{SEVEN_B} --gpus 64 --tp 64")


def test_the_planner_names_a_precision_that_the_gpu_lacks(capsys):
    for precision, is_named in (("", True), ("--fp16", False)):
        run("plan", f"--model tiny --global-batch-size 8 --gpus 2 --gpu v100 {precision}")
        assert ("cannot train in bf16" in capsys.readouterr().out) == is_named


def test_a_result_that_cannot_be_printed_is_an_error():
    with open("/dev/full", "w") as full, redirect_stdout(full):
        assert "No space left" in refusal("plan", "--model tiny --global-batch-size 8 --gpus 2")


def test_cards_are_known_by_the_drivers_names():
    assert gpu_named("NVIDIA H100 80GB HBM3") is GPUS["h100"]
    assert gpu_named("NVIDIA H100 PCIe") is GPUS["h100-pcie"]
    assert gpu_named("NVIDIA A100-SXM4-40GB") is GPUS["a100-40gb"]
    assert gpu_named("NVIDIA RTX A1000") is None


def _verify(is_faulty, world):
    if is_faulty:
        BucketPlan.identical_replicas = 1  # replicated gradients are now doubled; this process ends with the job
    flags = "--model qwen2.5-1.5b --tp 2 --no-sequence-parallel --cp 2 --bf16 --device cpu --save /nowhere --lr 1"
    verify._task(VERIFY.resolve(flags.split(), Environment(world.group.size))).function(world)


def test_verify_passes_a_right_layout_and_catches_a_wrong_one():
    on_ranks(4, _verify, False)
    with pytest.raises(UserError, match="In fp32 this layout is off by"):
        on_ranks(4, _verify, True)


@pytest.mark.quick
def test_a_trace_holds_the_chosen_steps(corpus, tmp_path):
    pretrain(
        f"{SMALL} {corpus} --train-iters 4 --profile --profile-step-start 2 --profile-step-end 3"
        f" --profile-dir {tmp_path}"
    )
    names = {event["name"] for event in json.loads(next(tmp_path.glob("*.json")).read_text())["traceEvents"]}
    assert {name for name in names if name.startswith("step ")} == {"step 2", "step 3"}


def test_without_apex_the_message_says_how_to_get_it(corpus, monkeypatch):
    import sys

    monkeypatch.setitem(sys.modules, "amp_C", None)
    assert "github.com/NVIDIA/apex" in refusal("pretrain-llama", f"{SMALL} {corpus} --use-apex")


def test_the_trainer_can_be_imported_first():
    """Operators are defined on import, and the commands happen to import a model before it."""
    import subprocess
    import sys

    assert subprocess.run([sys.executable, "-c", "import megatron_lite.training.engine"]).returncode == 0


def test_the_planner_reads_the_deepspeed_json_and_counts_the_optimizer(tmp_path, capsys):
    def best(flags):
        run("plan", f"--model llama3-8b --gpus 8 --top 1 {flags}")
        *_, row, _, command = capsys.readouterr().out.splitlines()
        return row.split(), command

    content = {"zero_optimization": {"stage": 3}, "train_batch_size": 64, "gradient_accumulation_steps": 4}
    (tmp_path / "ds.json").write_text(json.dumps(content))
    row, command = best(f"--deepspeed-config {tmp_path}/ds.json --mock-data")
    settings = PRETRAIN_LLAMA.resolve(shlex.split(command.partition(".py")[2]), Environment(8, has_gpu=True))
    assert row[5] == "3" and settings.run.micro_batch_size * settings.layout.replicas * 4 == 64
    fixed = "--global-batch-size 64 --tp 1 --pp 1 --zero-stage 3"
    state = [float(best(f"{fixed} --optimizer {name}")[0][15]) for name in ("adam", "sgd", "adam8bit")]
    assert state[1] == pytest.approx(state[0] * 8 / 12, rel=0.02) and state[0] * 6 / 12 < state[2] < state[1]


def test_verify_runs_the_attention_of_the_job_and_passes_8_bit_moments(monkeypatch):
    calls, attend = [], RingAttention.forward
    monkeypatch.setattr(RingAttention, "forward", lambda *heads, sinks: calls.append(heads[-1]) or attend(*heads))
    run("verify", "--model tiny --device cpu --reset-attention-mask")
    assert max(documents.max() for documents in calls) > 1
    run("verify", "--model tiny --device cpu --tp 2 --optimizer adam8bit --global-batch-size 2")


def test_a_deepspeed_json_changes_nothing_in_generation(tmp_path):
    (tmp_path / "ds.json").write_text(json.dumps({"bf16": {"enabled": True}, "zero_optimization": {"stage": 3}}))
    settings = GENERATE.resolve(shlex.split(f"--load x --prompt a --deepspeed-config {tmp_path}/ds.json"))
    assert (settings.compute.precision, settings.layout.zero_stage) == ("fp32", 1)
