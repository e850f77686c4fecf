"""Running the commands, in this process where that is enough and as a user would where it is not."""

import json
import os
import shlex
import socket
import subprocess
import sys
import time
from pathlib import Path

import torch

from megatron_lite.checkpoint.loading import open_model
from megatron_lite.cli.commands import run_command
from megatron_lite.sharding.parameters import LogicalTensor

ROOT = Path(__file__).parent.parent
SMALL = (
    "--device cpu --num-layers 3 --hidden-size 24 --num-attention-heads 6 --num-key-value-heads 2 "
    "--ffn-hidden-size 40 --init-method-std 0.2 --seq-length 16 --global-batch-size 4 --lr 1e-2 --adam-eps 1e-4 "
    "--log-interval 1 --eval-iters 2"
)


def run(command, flags):
    run_command(command, shlex.split(flags))


def pretrain(flags, metrics=None):
    """Returns the training rows of the metrics file."""
    run("pretrain-llama", flags + (f" --metrics-file {metrics}" if metrics else ""))
    return read_metrics(metrics) if metrics else None


def read_metrics(path, key="loss"):
    lines = path.read_text().splitlines() if path.exists() else []
    return [row for row in map(json.loads, lines) if key in row]


def column(rows, key):
    return [row[key] for row in rows]


def refusal(command, flags):
    """The message of a command that must fail."""
    try:
        run(command, flags)
    except SystemExit as stop:
        assert str(stop.code).startswith("error: ")
        return stop.code
    raise AssertionError(f"{command} {flags} did not fail")


def torchrun(ranks):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    return f"-m torch.distributed.run --master-addr 127.0.0.1 --master-port {port} --nproc-per-node {ranks}"


def start(flags, launcher="", **options):
    command = [sys.executable, *launcher.split(), "pretrain_llama.py", *shlex.split(flags)]
    options["env"] = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    return subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options)


def finish(process):
    try:
        return process.communicate(timeout=300)[0]
    finally:
        process.kill()


def wait_until(condition, process):
    deadline = time.monotonic() + 300
    while not condition():
        assert process.poll() is None and time.monotonic() < deadline, finish(process)
        time.sleep(0.005)


def stored_state(folder):
    """Every tensor of the newest checkpoint, whole, by kind and name."""
    tensors = {}
    for kind, stored in open_model(str(folder)).tensors.items():
        for name, tensor in stored.tensors.items():
            tensors[kind, name] = torch.empty(tensor.shape)
            stored.read_into(tensors[kind, name], LogicalTensor(name, tensor.shape).whole())
    return tensors


def assert_same_state(ours, theirs, tolerance=0.0):
    ours, theirs = stored_state(ours), stored_state(theirs)
    assert ours.keys() == theirs.keys()
    for key, tensor in theirs.items():
        assert (ours[key] - tensor).abs().max() <= tolerance * tensor.abs().max(), key
