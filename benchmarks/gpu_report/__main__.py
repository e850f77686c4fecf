"""Tests, verifies, benchmarks and profiles this checkout on this machine's GPUs, and writes one Markdown report."""

import argparse
import signal
import subprocess
import sys
from pathlib import Path

import torch

from benchmarks.gpu_report.parts import BUILD, plan_parts
from benchmarks.gpu_report.runner import CHECKOUT, run_parts

PART_SECONDS = 450  # with the start and the time to stop, a part stays under 8 minutes


def main() -> None:
    cards = torch.cuda.device_count()
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_report", description=__doc__)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cuda", help="cpu rehearses with a tiny model.")
    parser.add_argument("--parts", nargs="+", metavar="PART", help="Default: all. The report keeps the others.")
    parser.add_argument("--list", action="store_true", help="Print the parts and their commands, and run nothing.")
    parser.add_argument("--output", type=Path, default=CHECKOUT / "runs/gpu-report", help="The report's folder.")
    parser.add_argument("--part-seconds", type=float, default=PART_SECONDS, help="A part is stopped after this long.")
    given = parser.parse_args()
    parts = plan_parts(given.device, cards)
    if unknown := [name for name in given.parts or () if name not in parts]:
        parser.error(f"This machine has no part {unknown[0]}. Its parts are: {', '.join(parts)}.")
    chosen = {name: parts[name] for name in given.parts or parts}
    if given.list:
        for name, checks in chosen.items():
            print(name, *(f"  {check.title}: python {check.arguments}" for check in checks), sep="\n")
        return
    if given.device == "cuda" and not cards:
        parser.error("PyTorch finds no GPU here. Rehearse with --device cpu.")
    if not _has_extension():
        chosen = {"build": [BUILD]} | chosen
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the running check ends with us
    try:
        has_passed = run_parts(chosen, given.device, given.output.expanduser(), given.part_seconds)
    except KeyboardInterrupt:
        sys.exit(130)
    sys.exit(0 if has_passed else 1)


def _has_extension() -> bool:
    probe = [sys.executable, "-c", "import megatron_lite.data._native"]
    return subprocess.run(probe, cwd=CHECKOUT, capture_output=True).returncode == 0


if __name__ == "__main__":
    main()
