"""Trains a few steps on mock data with --profile, and says where the first rank's device spent its time.

It takes pretrain_llama.py's flags. On a CPU, PyTorch's outermost operators stand in for kernels.
"""

import argparse
import json
import math
import re
import tempfile
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megatron_lite.cli.commands import run_command

_FIRST_STEP, _LAST_STEP = 4, 5  # after compiling, and two so that the gap between steps counts
_SHOWN_KERNELS, _NAME_WIDTH = 30, 110
_GPU_EVENTS = ("kernel", "gpu_memcpy", "gpu_memset")
# The first pattern that matches decides.
_CATEGORIES = (
    ("NCCL", r"nccl"),
    ("other", r"^triton_(poi|red|per|for)_"),  # Inductor names these after their neighbours too
    ("attention", r"flash|fmha|sdpa|attention|cudnn"),
    ("matmul", r"gemm|gemv|^grouped_|nvjet|cutlass|cublas|^triton_tem_|^aten::(matmul|linear|b?mm|addmm|baddbmm)"),
)


@dataclass(frozen=True)
class Kernel:
    """One launch. Times are in microseconds."""

    name: str
    start: float
    duration: float

    @property
    def end(self) -> float:
        return self.start + self.duration


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--profile-dir", help="Keep the trace in this folder.")
    given, flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(given.profile_dir or scratch).expanduser()
        steps = f"--train-iters {_LAST_STEP} --profile-step-start {_FIRST_STEP} --profile-step-end {_LAST_STEP}"
        fixed = f"--mock-data --eval-iters 0 --log-interval 1 --profile {steps}"
        run_command("pretrain-llama", [*flags, *fixed.split(), "--profile-dir", str(folder)])
        trace = json.loads((folder / f"rank-0-step-{_FIRST_STEP}.pt.trace.json").read_bytes())
    print(f"\n{summarize(read_kernels(trace), _LAST_STEP - _FIRST_STEP + 1)}")


def read_kernels(trace: dict[str, Any]) -> list[Kernel]:
    """In the order of their starts."""
    events = [event for event in trace["traceEvents"] if event.get("ph") == "X"]
    events.sort(key=lambda event: (event["ts"], -event["dur"]))
    if any(event.get("cat") == "cuda_runtime" for event in events):
        return [Kernel(event["name"], event["ts"], event["dur"]) for event in events if event.get("cat") in _GPU_EVENTS]
    outermost: list[Kernel] = []
    for event in events:
        if event["name"].startswith("aten::") and (not outermost or event["ts"] >= outermost[-1].end):
            outermost.append(Kernel(event["name"], event["ts"], event["dur"]))
    return outermost


def category(name: str) -> str:
    return next((label for label, pattern in _CATEGORIES if re.search(pattern, name, re.IGNORECASE)), "other")


def summarize(kernels: Sequence[Kernel], steps: int) -> str:
    """Shares are of the summed kernel time. The device idles while no kernel runs on any of its streams."""
    if not kernels:
        raise SystemExit("error: The trace holds no kernel. The profiler may lack CUPTI, or the right to use it.")
    launches = Counter(kernel.name for kernel in kernels)
    times: dict[str, float] = defaultdict(float)
    for kernel in kernels:
        times[kernel.name] += kernel.duration
    shares = dict.fromkeys(("matmul", "attention", "other", "NCCL"), 0.0)
    total = sum(times.values())
    for name, time in times.items():
        shares[category(name)] += time / total
    span = max(kernel.end for kernel in kernels) - kernels[0].start
    lines = [
        f"A step takes {span / steps / 1e3:,.1f} ms under the profiler, in {len(kernels) / steps:,.0f} launches, "
        f"and the device idles for {1 - _busy_time(kernels) / span:.1%} of it.",
        f"Shares of kernel time: {', '.join(f'{label} {share:.1%}' for label, share in shares.items())}.",
        "",
        f"{'ms a step':>10}{'share':>8}{'launches':>10}  {'category':11}kernel",
    ]
    for name in sorted(times, key=lambda name: times[name], reverse=True)[:_SHOWN_KERNELS]:
        figures = f"{times[name] / steps / 1e3:10.2f}{times[name] / total:8.1%}{launches[name] / steps:10,.0f}"
        lines.append(f"{figures}  {category(name):11}{name[:_NAME_WIDTH]}")
    return "\n".join(lines)


def _busy_time(kernels: Sequence[Kernel]) -> float:
    """Kernels that overlap count once."""
    busy, covered_until = 0.0, -math.inf
    for kernel in kernels:
        busy += max(0.0, kernel.end - max(kernel.start, covered_until))
        covered_until = max(covered_until, kernel.end)
    return busy


if __name__ == "__main__":
    main()
