"""`make gpu-report`, rehearsed on a CPU, and the summary of a GPU's trace."""

import fcntl
import os
import shlex
import subprocess
import sys

import pytest

from benchmarks.contenders import check_contender, environment_and_flags, is_ours
from benchmarks.gpu_report import runner
from benchmarks.gpu_report.parts import Check, plan_parts
from benchmarks.gpu_report.results import FAILED, NOT_RUN, PASSED, TIMED_OUT, load_parts
from benchmarks.kernel_profile import category, read_kernels, summarize
from megatron_lite.config.commands import COMMANDS
from tests.commands import ROOT

ABSENT = (
    "orjson",
    "hjson",
    "backports.zstd",
    "deepspeed",
    "megatron",
    "bitsandbytes",
    "wandb",
    "rouge_score",
    "lm_eval",
    "trl",
    "datasets",
)
# It ignores interrupts, as a rank that hangs in a collective does, and its child holds a lock while it lives.
HANG = """
import fcntl, os, signal, sys, time
signal.signal(signal.SIGINT, signal.SIG_IGN)
if os.fork() == 0:
    lock = open(sys.argv[1], "w")
    fcntl.flock(lock, fcntl.LOCK_EX)
    print("so far, so good")
time.sleep(3600)
"""


def python(title, code, *arguments):
    return Check(title, shlex.join(["-c", code, *map(str, arguments)]))


def statuses(folder):
    return {name: [result.status for result in part.results] for name, part in load_parts(folder).items()}


def report_command(folder, flags, site):
    """`site` runs first in every Python process that the report starts."""
    (folder / "sitecustomize.py").write_text(f"import tests.startup.sitecustomize\n{site}")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(folder), *sys.path])}
    command = [sys.executable, "-m", "benchmarks.gpu_report", "--device", "cpu", "--output", folder, *flags.split()]
    return subprocess.run(command, cwd=ROOT, env=environment).returncode


def test_the_whole_report_runs_on_a_cpu_without_the_packages_that_it_can_spare(tmp_path):
    status = report_command(tmp_path, "", f"import sys\nsys.modules.update(dict.fromkeys({ABSENT}))")
    report = (tmp_path / "report.md").read_text()
    assert status == 0, report
    assert statuses(tmp_path) == {name: [PASSED] * len(checks) for name, checks in plan_parts("cpu", 0).items()}
    summary = report.partition("\n## ")[0]
    for expected in ("torch: ", "1 passed", "equals one process", "transformers: ", "tokens/s", "launches", "matmul"):
        assert expected in summary


def test_a_failure_decides_the_exit_status(tmp_path):
    assert report_command(tmp_path, "--parts machine", "import os\ndel os.sysconf") == 1
    assert statuses(tmp_path) == {"machine": [FAILED]}


@pytest.mark.quick
def test_a_failure_and_an_overrun_do_not_stop_the_rest(tmp_path, monkeypatch):
    monkeypatch.setattr(runner, "_SECONDS_TO_STOP", 0.1)
    fine = python("fine", "print('a | b')")
    parts = {
        "fails": [python("bad", "raise SystemExit('no luck')"), fine],
        "hangs": [python("slow", HANG, tmp_path / "lock"), fine],
        "last": [fine],
    }
    assert not runner.run_parts(parts, "cpu", tmp_path, part_seconds=3)
    assert statuses(tmp_path) == {"fails": [FAILED, PASSED], "hangs": [TIMED_OUT, NOT_RUN], "last": [PASSED]}
    report = (tmp_path / "report.md").read_text()
    assert "2 of 5 checks passed" in report and "| no luck |" in report and "| a \\| b |" in report
    assert "| so far, so good |" in report
    with (tmp_path / "lock").open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # waits for as long as the child lives


@pytest.mark.quick
def test_a_later_invocation_replaces_only_its_own_parts(tmp_path):
    first = {"kept": [python("a", "print('early')")], "again": [python("b", "raise SystemExit('stale')")]}
    assert not runner.run_parts(first, "cpu", tmp_path, 60)
    assert runner.run_parts({"again": [python("b", "print('fresh')")]}, "cpu", tmp_path, 60)
    report = (tmp_path / "report.md").read_text()
    assert "| early |" in report and "| fresh |" in report and "stale" not in report


@pytest.mark.quick
@pytest.mark.parametrize(
    ("device", "cards", "sharing"), [("cuda", 1, 11), ("cuda", 2, 3), ("cuda", 4, 0), ("cpu", 0, 0)]
)
def test_ranks_share_cards_only_where_there_are_too_few(device, cards, sharing):
    checks = [check for part in plan_parts(device, cards).values() for check in part]
    assert sum("--share-gpus" in check.arguments for check in checks) == sharing


@pytest.mark.quick
def test_the_commands_for_gpus_name_only_flags_and_peers_that_exist():
    commands = []
    for check in (check for cards in (1, 8) for part in plan_parts("cuda", cards).values() for check in part):
        _, module, *words = shlex.split(check.arguments)
        if module == "megatron_lite":
            commands.append(words)
        elif module == "benchmarks.kernel_profile":
            commands.append(["pretrain-llama", *words])
        elif module == "benchmarks.train":
            for contender in words[words.index("--") + 1 :]:
                check_contender(contender)
                if is_ours(contender):
                    commands.append(["pretrain-llama", *environment_and_flags(contender)[1]])
    assert commands and all(COMMANDS[name].parse(flags) for name, *flags in commands)


@pytest.mark.quick
def test_a_gpus_trace_is_summed_by_category_and_overlaps_count_once():
    events = [
        ("cpu_op", "aten::mm", 0, 9000),
        ("cuda_runtime", "cudaLaunchKernel", 0, 5),
        ("gpu_user_annotation", "step 4", 1000, 20000),
        ("kernel", "nvjet_tst_256x128_64x4_1x2_h_bz_coopA_TNT", 1000, 5000),
        ("kernel", "ncclDevKernel_AllGather_RING_LL", 2000, 2000),
        ("kernel", "nvjet_tst_256x128_64x4_1x2_h_bz_coopA_TNT", 8000, 5000),
        ("kernel", "cudnn_generated_fort_native_sdpa_sm90_flash_fprop_wgmma_f16", 13000, 6000),
        ("kernel", "triton_poi_fused__scaled_dot_product_cudnn_attention_mul_3", 19000, 1000),
        ("gpu_memcpy", "Memcpy DtoH (Device -> Pinned)", 20000, 1000),
    ]
    trace = [{"ph": "X", "cat": cat, "name": name, "ts": ts, "dur": dur} for cat, name, ts, dur in reversed(events)]
    lines = summarize(read_kernels({"traceEvents": trace}), steps=2).splitlines()
    assert lines[0] == "A step takes 10.0 ms under the profiler, in 3 launches, and the device idles for 10.0% of it."
    assert lines[1] == "Shares of kernel time: matmul 50.0%, attention 30.0%, other 10.0%, NCCL 10.0%."
    assert lines[4].split() == ["5.00", "50.0%", "1", "matmul", events[3][1]]
    assert category("fmha_cutlassF_bf16_aligned_64x128_rf_sm80") == "attention"
