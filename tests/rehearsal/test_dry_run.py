"""--dry-run, as users type it."""

import json
import math
import re

import pytest
import torch

import megatron_lite
from examples.own_model import Counting, OwnModel
from tests.commands import finish, refusal, run, start, torchrun
from tests.tuning import records, with_tokenizer, write

EIGHT_B = "--dry-run --model llama3-8b --seq-length 8192 --mock-data --train-iters 10"


@pytest.fixture(autouse=True)
def _no_earlier_graphs():
    torch._dynamo.reset()


def rows_of(report):
    """The peak GiB, TFLOP, waits, and GB by TP, CP, EP, PP, DP, replicas and host, for each pipeline rank shown."""
    rows = (line.replace(",", "").split() for line in report.splitlines() if re.fullmatch(r"[ \d.,]+", line))
    return {int(rank): [float(figure) for figure in figures] for rank, *figures in rows}


def planned_gib(report):
    return float(re.search(r"planner predicts ([\d.]+) GiB", report)[1])


def test_a_70b_job_on_256_gpus_agrees_with_the_planner_and_with_arithmetic(tmp_path, capsys):
    layout = "--gpus 256 --tp 8 --pp 4 --pipeline-layers 20 20 20 20 --global-batch-size 256"
    run("pretrain-llama", f"{EIGHT_B} --model llama3-70b {layout} --save {tmp_path}/run --metrics-file {tmp_path}/m")
    report = capsys.readouterr().out
    rows = rows_of(report)
    assert list(rows) == [0, 1, 3] and "would start and fit" in report and not list(tmp_path.iterdir())
    assert max(row[0] for row in rows.values()) == pytest.approx(planned_gib(report), rel=0.1)
    _, tflop, waits, tp, cp, _, pp, dp, *_ = rows[1]
    tokens, hidden, weights = 32 * 8192, 8192, 20 * 8192 * (2 * 8192 + 2 * 1024 + 3 * 28672) / 8
    attention = 20 * 7 * tokens * 8192 * hidden / 8  # seven matmuls, each over the causal half
    assert (tflop, waits, cp) == (pytest.approx((6 * tokens * weights + attention) / 1e12, rel=1e-3), 1, 0)
    activation = 2 * tokens * hidden / 1e9
    expected = (20 * 10 * activation * 7 / 8, 2 * activation / 8, (4 + 2) * weights * 7 / 8 / 1e9)
    assert (tp, pp, dp) == pytest.approx(expected, rel=1e-2)


def test_the_planners_command_is_rehearsed_on_its_fullest_rank(capsys):
    """Under ZB-V that is the last, which has only layers like those of the one before."""
    layout = "--gpus 8 --gpu h200 --tp 1 --cp 1 --pp 4 --pipeline-schedule zbv --pipeline-layers 0 1 1 1 1 1 1 0"
    job = "--num-layers 6 --vocab-size 1024 --global-batch-size 32 --micro-batch-size 1 --checkpoint-activations"
    run("plan", f"{EIGHT_B} {layout} {job} --zero-stage 1")
    run("pretrain-llama", capsys.readouterr().out.rpartition("python pretrain_llama.py")[2])
    report = capsys.readouterr().out
    rows = rows_of(report)
    assert "8 x h200" in report and rows[3][0] > rows[1][0]
    assert rows[3][0] == pytest.approx(planned_gib(report), rel=0.1)


def test_a_job_that_does_not_fit_fails_and_says_why():
    message = refusal("pretrain-llama", f"{EIGHT_B} --gpus 2 --gpu a100-40gb --no-compile")
    assert "would not fit" in message and "of which 35.1 are usable" in message


@pytest.mark.quick
def test_errors_at_the_start_are_reported(tmp_path):
    (tmp_path / "file").touch()
    for flags, message in {
        "--gpus 12 --tp 8": "--gpus gives 12 ranks, which is not a multiple of --tp 8",
        "--gpus 0": "--gpus is 0",
        "--gpu cpu": "rehearses GPUs",
        "--gpu v100": "v100 cannot train in bf16",
        "--gpu a100 --fp8-format hybrid": "a100 has no FP8",
        "--tp 64": "--tp 64",
        f"--no-mock-data --data-path {tmp_path}/missing": "missing",
        f"--save {tmp_path}/file/run": "file",
    }.items():
        assert message in refusal("pretrain-llama", f"{EIGHT_B} {flags}")


def test_a_configuration_without_weights_is_enough(references, tmp_path, capsys):
    folder = with_tokenizer(references.folder("tied"), tmp_path / "model")
    (folder / "model.safetensors").unlink()
    data = write(tmp_path / "train.jsonl", records(16))
    flags = (
        f"--load {folder} --train-data {data} --lora-rank 8 --gpus 4 --tp 2 --no-compile --output-dir {tmp_path}/out"
    )
    run("finetune", f"{flags} --dry-run --device cpu")
    report = capsys.readouterr().out
    assert "TP 2 x PP 1 x DP 2 = 4 on cuda" in report and "would start and fit" in report
    assert "--device cpu has no effect" in report and not (tmp_path / "out").exists()
    assert "has no weights" in refusal("finetune", flags)


def test_a_users_own_model(capsys):
    megatron_lite.train(
        OwnModel(), Counting(), argv=["--dry-run", "--gpus", "8", "--tp", "2", "--pp", "2", "--zero-stage", "3"]
    )
    assert "would start and fit" in capsys.readouterr().out


def test_a_launcher_gives_the_world_and_one_of_its_processes_reports(tmp_path):
    zero = {"zero_optimization": {"stage": 2}, "bf16": {"enabled": True}}
    (tmp_path / "ds.json").write_text(json.dumps(zero))
    flags = f"--dry-run --model tiny --mock-data --train-iters 1 --no-compile --deepspeed-config {tmp_path}/ds.json"
    process = start(flags, torchrun(2))
    report = finish(process)
    assert process.returncode == 0 and report.count("DP 2 = 2 on cuda; ZeRO 2") == 1, report


def test_experts_agree_with_the_planner_and_with_arithmetic(capsys):
    model = "--model olmoe-1b-7b --num-layers 4 --seq-length 4096 --micro-batch-size 2"
    run("pretrain-llama", f"--dry-run --mock-data --train-iters 1 {model} --gpus 16 --ep 8 --global-batch-size 160")
    report = capsys.readouterr().out
    peak, tflop, waits, _, _, ep, *_ = rows_of(report)[0]
    assert peak == pytest.approx(planned_gib(report), rel=0.1) and waits == 1 + 5 * 4
    tokens, hidden = 10 * 4096, 2048
    weights = 4 * hidden * (4 * hidden + 8 * 3 * 1024 + 64) + 50304 * hidden
    assert tflop == pytest.approx((6 * tokens * weights + 4 * 7 * tokens * 4096 * hidden) / 1e12, rel=1e-3)
    other_ranks_visited = 7 * (1 - math.comb(56, 8) / math.comb(64, 8))
    assert ep == pytest.approx(4 * 4 * tokens * other_ranks_visited * 2 * hidden / 1e9, rel=2e-2)
