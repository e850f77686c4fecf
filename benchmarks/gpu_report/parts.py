"""What the report runs: named parts, each a list of checks that together should fit in the part's time.

On a GPU, allow about two minutes for each check or contender that compiles, and half a minute for the others.
"""

import importlib.util
import shlex
from dataclasses import dataclass


@dataclass(frozen=True)
class Check:
    """One command. It passes if it exits with status 0."""

    title: str
    arguments: str  # Python's, quoted as for a shell, in the checkout's root
    headline: str | None = None  # a pattern for the lines of output that the summary shows; default: the last line


BUILD = Check("Build the C++ extension", "setup.py build_ext --inplace")

_GPU_JOB = "--model qwen2.5-1.5b --seq-length 1024 --micro-batch-size 8"
_CPU_JOB = "--model tiny --seq-length 32 --micro-batch-size 2"
_CPU_BENCHMARK = "--model tiny --seq-length 32 --micro-batch 2 --global-batch 4"
# One card holds the state of eight of its 32 layers. A quarter of the vocabulary keeps the head's share of the time.
_EIGHT_B = "--model 'llama3-8b --num-layers 8 --vocab-size 32064' --seq-length 8192 --micro-batch 1 --global-batch 16"
_FIXED_SEGMENTS = "PYTORCH_ALLOC_CONF=expandable_segments:False"
# Otherwise one layout that hangs would use up the time of the others.
_NO_LONG_WAIT = "--no-compile --distributed-timeout-minutes 1.5"


def plan_parts(device: str, cards: int) -> dict[str, list[Check]]:
    """The parts for a machine with that many GPUs, in the order in which they run."""
    on_gpu = device == "cuda"
    job = f"--device {device} {_GPU_JOB if on_gpu else _CPU_JOB}"

    def verify(title: str, flags: str, ranks: int = 2) -> Check:
        sharing = " --share-gpus" if on_gpu and ranks > cards else ""
        return Check(title, f"-m megatron_lite verify {job} {flags}{sharing}", r"^This layout .*")

    def benchmark(title: str, *contenders: str, ranks: int = 1, sizes: str = "") -> Check:
        sizes = sizes or (f"--global-batch {128 * ranks}" if on_gpu else _CPU_BENCHMARK)
        options = f"--device {device} --ranks {ranks} --rounds 1 {sizes}"
        return Check(title, f"-m benchmarks.train {options} -- {shlex.join(contenders)}", r"^round \d+: (.*)")

    def profile(title: str, flags: str) -> Check:
        return Check(title, f"-m benchmarks.kernel_profile {job} {flags}", r"^A step .*|^Shares .*")

    parts = {
        "machine": [Check("Hardware and software", "-m benchmarks.gpu_report.machine", r"^(?:GPU \d+|torch): .*")],
        "tests": [_tests(on_gpu)],
        "verify": [verify("One rank", "--dp 1", ranks=1)],
        "collectives": [
            verify("TP 2", f"--tp 2 {_NO_LONG_WAIT}"),
            verify("PP 2, ZB-V", f"--pp 2 --pipeline-schedule zbv {_NO_LONG_WAIT}"),
            verify("CP 2", f"--cp 2 {_NO_LONG_WAIT}"),
            verify("DP 2, ZeRO-3", f"--dp 2 --zero-stage 3 {_NO_LONG_WAIT}"),
        ],
        "benchmark": [
            benchmark("Beside transformers", "--dp 1", "transformers:compiled" if on_gpu else "transformers")
        ],
        "profile": [profile("Kernels of one rank", f"--dp 1 --global-batch-size {128 if on_gpu else 4}")],
    }
    if not on_gpu:
        return parts
    parts["verify"].append(verify("TP 2 x PP 2, compiled", "--tp 2 --pp 2", ranks=4))
    experts = "--model olmoe-1b-7b --seq-length 4096 --micro-batch-size 4"
    parts["experts"] = [
        verify("Experts, one rank", f"{experts} --dp 1", ranks=1),
        verify("Experts, EP 2", f"{experts} --ep 2 {_NO_LONG_WAIT}"),
        # One card holds the state of only some of its layers.
        profile("Kernels of OLMoE's shape", f"{experts} --num-layers 6 --dp 1 --global-batch-size 64"),
    ]
    parts["families"] = [
        verify(f"{preset}, one rank", f"--model {preset} --seq-length 2048 --micro-batch-size 2 --dp 1", ranks=1)
        for preset in ("gemma2-9b", "gpt-oss-20b", "deepseek-v2-lite", "qwen3-next-80b-a3b")
    ]
    parts["muon"] = [
        verify("Muon, TP 2 x DP 2", f"--optimizer muon --tp 2 --dp 2 --zero-shard-size 1 {_NO_LONG_WAIT}", ranks=4),
        Check("Muon's step beside PyTorch's", "-m benchmarks.muon_step"),
    ]
    parts["verify"].append(verify("Z-loss, one rank", "--z-loss-coeff 1e-2 --dp 1", ranks=1))
    parts["hybrid"] = [
        verify("DP 4, sharded over 2", f"--dp 4 --zero-stage 3 --zero-shard-size 2 {_NO_LONG_WAIT}", ranks=4)
    ]
    parts["offload"] = [
        verify("ZeRO-2, offload", f"--dp 2 --zero-stage 2 --offload {_NO_LONG_WAIT}"),
        verify("ZeRO-3, offload", f"--dp 2 --zero-stage 3 --offload {_NO_LONG_WAIT}"),
        benchmark("Offload", "--zero-stage 2 --offload"),
    ]
    # The benchmark's job, so that its measured peak stands beside the rehearsed one.
    dry_run = f"-m megatron_lite pretrain-llama {job} --dry-run --mock-data --train-iters 1 --global-batch-size 128"
    parts["benchmark"].append(Check("Its dry run", dry_run, r"^Peak memory.*"))
    parts["attention"] = [benchmark("Attention backends", "--attention-backend cudnn", "--attention-backend flash")]
    parts["settings"] = [
        benchmark("Defaults, and each turned off", "--dp 1", "--no-compile", f"{_FIXED_SEGMENTS} --dp 1")
    ]
    rowwise, tensorwise = (f"--fp8-format hybrid --fp8-recipe {recipe}" for recipe in ("rowwise", "tensorwise"))
    parts["fp8"] = [
        verify("Rowwise FP8, one rank", f"--dp 1 {rowwise}", ranks=1),
        verify("Tensorwise FP8, TP 2", f"--tp 2 {tensorwise} {_NO_LONG_WAIT}"),
    ]
    parts["fp8-speed"] = [benchmark("Qwen2.5-1.5B in bf16 and FP8", "--dp 1", rowwise, tensorwise)]
    parts["fp8-8b"] = [benchmark("An 8B model's width in bf16 and FP8", "--dp 1", rowwise, tensorwise, sizes=_EIGHT_B)]
    if cards > 1:
        parts["dp"] = [benchmark(f"DP {cards}", f"--dp {cards}", "ddp", "fsdp2", ranks=cards)]
        parts["tp"] = [benchmark("TP 2, pipelined and not", "--tp 2", "--tp 2 --no-tp-comm-overlap", ranks=2)]
        parts["bf16-sums"] = [benchmark("Gradients sent in bf16", f"--dp {cards} --grad-reduce-in-bf16", ranks=cards)]
        parts["zero-3"] = [benchmark(f"DP {cards}, ZeRO-3", f"--dp {cards} --zero-stage 3", "fsdp2:3", ranks=cards)]
        parts["profile"].append(profile(f"Kernels of DP {cards}", f"--dp {cards} --global-batch-size {128 * cards}"))
    return parts


def _tests(on_gpu: bool) -> Check:
    """Either form collects every test file. The CPU's selection must leave out the tests of this report."""
    totals = r"^=* ?(\d+ \w+.* in [\d.]+s)"
    if not on_gpu:
        return Check("One CPU test", "-m pytest -q -k test_gradient_scale_without_clipping", totals)
    workers = " -n 4" if importlib.util.find_spec("xdist") else ""  # most of their time goes to compiling
    return Check("GPU tests", f"-m pytest -m gpu -v -rfEs --continue-on-collection-errors{workers}", totals)
