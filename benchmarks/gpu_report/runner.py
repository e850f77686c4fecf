"""Runs the parts, each within a time limit, and writes the report again after every check."""

import os
import re
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

from benchmarks.gpu_report.parts import Check
from benchmarks.gpu_report.results import FAILED, NOT_RUN, PASSED, TIMED_OUT, PartResult, Result, save_part

CHECKOUT = Path(__file__).parents[2]
_SECONDS_TO_STOP = 10


def run_parts(parts: Mapping[str, Sequence[Check]], device: str, folder: Path, part_seconds: float) -> bool:
    """Goes on past any failure, and returns whether every check passed."""
    environment = os.environ | {"PYTHONUNBUFFERED": "1", "HF_HUB_OFFLINE": "1"}
    if device == "cpu":
        environment["CUDA_VISIBLE_DEVICES"] = ""
    has_passed = True
    for name, checks in parts.items():
        deadline = time.monotonic() + part_seconds
        results = [Result(check.title, f"python {check.arguments}", NOT_RUN) for check in checks]
        part = PartResult(device, f"{datetime.now(UTC):%Y-%m-%d %H:%M} UTC", results)
        report = save_part(folder, name, part)
        for index, check in enumerate(checks):
            if time.monotonic() >= deadline:
                break
            print(f"{name}: {results[index].command}", flush=True)
            results[index] = result = _run_check(check, environment, deadline)
            save_part(folder, name, part)
            print(f"  {result.status} in {result.seconds:.0f} s", *result.headlines, sep="\n  ", flush=True)
        has_passed &= all(result.status == PASSED for result in results)
        print(f"Wrote {report}", flush=True)
    return has_passed


def _run_check(check: Check, environment: Mapping[str, str], deadline: float) -> Result:
    started = time.monotonic()
    with tempfile.NamedTemporaryFile("ab") as log:
        process = subprocess.Popen(
            [sys.executable, *shlex.split(check.arguments)],
            cwd=CHECKOUT,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
        try:
            status = PASSED if process.wait(deadline - started) == 0 else FAILED
        except subprocess.TimeoutExpired:
            status = TIMED_OUT
        finally:
            _stop_group(process)
        output = Path(log.name).read_text(errors="replace").rstrip()
    seconds = time.monotonic() - started
    return Result(check.title, f"python {check.arguments}", status, seconds, _headlines(check, output), output)


def _stop_group(process: subprocess.Popen[bytes]) -> None:
    """An interrupt comes first, at which pytest prints its failures and the benchmark deletes its model."""
    try:
        with suppress(ProcessLookupError, subprocess.TimeoutExpired):
            os.killpg(process.pid, signal.SIGINT)
            process.wait(_SECONDS_TO_STOP)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def _headlines(check: Check, output: str) -> list[str]:
    found = re.findall(check.headline, output, re.MULTILINE) if check.headline else []
    return found or output.splitlines()[-1:]
