"""examples/elastic.slurm under the real torchrun, with stand-ins for SLURM's own programs."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from megatron_lite.checkpoint.run_folder import saved_steps
from tests.commands import ROOT, SMALL, finish, read_metrics, wait_until
from tests.machines import Machines

# torchrun's store listens on every interface, so the job gets a network of its own, with nothing but a loopback.
ALONE = ["unshare", "--user", "--map-root-user", "--net", "--uts", "sh", "-c"]
FLAGS = f"{SMALL} --mock-data --vocab-size 64 --lr-decay-style constant --eval-iters 0"


@pytest.fixture
def submit(tmp_path):
    if not Machines.are_possible():
        pytest.skip("needs iproute2, and a system that allows user namespaces")
    programs = {
        "srun": 'while [[ $1 == --* ]]; do shift; done; exec "$@"',
        "scontrol": f'echo "$@" >> {tmp_path}/asked',
    }
    for name, body in programs.items():
        (tmp_path / name).write_text(f"#!/usr/bin/env bash\n{body}\n")
        (tmp_path / name).chmod(0o755)
    (tmp_path / "asked").touch()
    path = os.pathsep.join([str(tmp_path), str(Path(sys.executable).parent), os.environ["PATH"], "/usr/sbin", "/sbin"])
    job = {"SLURM_JOB_ID": "7", "SLURM_JOB_NUM_NODES": "1", "RANKS_PER_NODE": "2", "OUT": str(tmp_path / "out")}

    def start(flags):
        script = f"ip link set lo up && hostname localhost && exec bash examples/elastic.slurm {flags}"
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        return subprocess.Popen([*ALONE, script], cwd=ROOT, env=os.environ | job | {"PATH": path}, **options)

    return start


def test_the_job_requeues_before_its_time_limit_and_not_once_it_is_done(submit, tmp_path):
    job = submit(f"{FLAGS} --train-iters 1000000")
    wait_until(lambda: read_metrics(tmp_path / "out/metrics.jsonl"), job)
    job.send_signal(signal.SIGUSR1)
    said = finish(job)
    assert job.returncode == 0 and (tmp_path / "asked").read_text() == "requeue 7\n", said
    (step,) = saved_steps(tmp_path / "out/checkpoints")
    said = finish(job := submit(f"{FLAGS} --train-iters {step + 1}"))
    assert job.returncode == 0 and saved_steps(tmp_path / "out/checkpoints") == [step, step + 1], said
    assert (tmp_path / "asked").read_text() == "requeue 7\n"


def test_a_job_that_fails_without_getting_further_is_not_requeued_for_ever(submit, tmp_path):
    (tmp_path / "srun").write_text("#!/bin/sh\nexit 9\n")
    statuses = []
    for step in (None, 5, 5):
        if step:
            (tmp_path / f"out/checkpoints/step-{step:08d}").mkdir(parents=True, exist_ok=True)
        finish(job := submit(FLAGS))
        statuses.append(job.returncode)
    assert statuses == [9, 0, 9] and (tmp_path / "asked").read_text() == "requeue 7\n"
