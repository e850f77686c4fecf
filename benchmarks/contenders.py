"""One timed run of one contender, in processes of its own."""

import json
import multiprocessing
import os
import re
import shlex
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from benchmarks.link import Link
from benchmarks.peers import BUILDERS
from benchmarks.peers.models import load_model
from benchmarks.peers.optimizers import CLIP, LR, WEIGHT_DECAY
from benchmarks.peers.setup import Setup
from megatron_lite.checkpoint.loading import open_model
from megatron_lite.cli import pretrain_llama, pretrain_t5
from megatron_lite.config.resolve import Environment
from megatron_lite.data.samples import Samples
from megatron_lite.distributed.device import peak_memory_mib
from megatron_lite.distributed.local_launch import run_locally
from megatron_lite.distributed.mesh import World
from megatron_lite.distributed.rank import Task
from megatron_lite.kernels.gemm import matmul
from megatron_lite.models.registry import family_named
from megatron_lite.utils.errors import require

SEED = 0
_CHECKOUT = Path(__file__).parent.parent
# The fork server imports these once, for all runs of all peers.
_PEERS_MODULES = (
    "transformers.models.llama.modeling_llama",
    "transformers.models.auto.modeling_auto",
    "torch._dynamo",
    "torch.distributed.fsdp",
    "torch.distributed.pipelining",
)


@dataclass(frozen=True)
class Work:
    """The same weights, batches and optimizer for every contender."""

    model: str  # a Hugging Face folder
    device: str
    ranks: int
    seq_length: int
    micro_batch: int
    global_batch: int
    warm_up: int
    steps: int

    def command(self) -> list[str]:
        """Ours, with the flags that name the data."""
        is_t5 = family_named(open_model(self.model).record.family).model.is_encoder_decoder
        return ["pretrain-t5" if is_t5 else "pretrain-llama", "--mock-data", "--seq-length", str(self.seq_length)]

    def samples(self) -> Samples:
        """Those of that command, for the peers."""
        command, *flags = self.command()
        plan = pretrain_t5.plan if command == "pretrain-t5" else pretrain_llama.plan
        return (
            plan([*flags, "--load", self.model, "--seed", str(SEED), "--device", "cpu"], Path(), Environment())
            .open_data()
            .train
        )

    def rate(self, seconds: list[float]) -> float:
        """Tokens/s in the fastest step, as a heap may still grow in the first."""
        return self.global_batch * self.seq_length / min(seconds)


@dataclass(frozen=True)
class Measurement:
    rate: float
    peak_memory_mib: float  # of the largest rank
    last_loss: float
    step_bytes: float | None = None  # what a timed step of ours puts on a link


def is_ours(contender: str) -> bool:
    return contender.startswith("--") or "=" in contender


def check_contender(contender: str) -> None:
    """Refuses a mistyped contender before any run has taken time."""
    if is_ours(contender):
        environment_and_flags(contender)
    else:
        require(
            contender.partition(":")[0] in BUILDERS,
            f"'{contender}' is neither our flags nor one of the peers: {', '.join(BUILDERS)}.",
        )


def measure(contender: str, work: Work, link: Link | None = None) -> Measurement:
    """`contender` is megatron_lite's flags after any VAR=value words, or a peer and its option, as in deepspeed:1."""
    with link.throttled() if link else nullcontext():
        if is_ours(contender):
            rows, sent = _run_ours(contender, work, link)
        else:
            ranks = 1 if contender.partition(":")[0] == "transformers" else work.ranks
            rows, sent = in_new_processes(Task(partial(_run_peer, contender, work), ranks, work.device))[0], []
    seconds = [row["step_time_s"] for row in rows[work.warm_up :]]
    step_bytes = (sent[-1] - sent[work.warm_up - 1]) / work.steps if sent else None
    return Measurement(work.rate(seconds), rows[-1]["peak_memory_mib"], rows[-1]["loss"], step_bytes)


def matmul_flops(device: str, ranks: int) -> float:
    """The best rate of a large matmul, summed over ranks that all run at once."""
    return sum(in_new_processes(Task(_matmul_rate, ranks, device)))


def in_new_processes(task: Task) -> list[Any]:
    """Our launcher also gives the peers our allocator setting, without which they lose up to a third of their time."""
    if task.world_size > 1:
        return run_locally(task, [__name__, *_PEERS_MODULES])
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(run_locally, task).result()


def _run_ours(contender: str, work: Work, link: Link | None) -> tuple[list[dict[str, float]], list[int]]:
    """Returns the metrics of each step, and the link's count of bytes at the end of each."""
    environment, flags = environment_and_flags(contender)
    with tempfile.TemporaryDirectory() as scratch:
        metrics = Path(scratch, "metrics.jsonl")
        command = [sys.executable, "-m", "megatron_lite", *work.command(), *_flags(work, metrics), *flags]
        with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as process:
            assert process.stdout is not None
            sent = [link.bytes_sent() for line in process.stdout if link and re.match(r"step +\d+/", line)]
        require(process.returncode == 0, f"Training exited with status {process.returncode}.")
        return [json.loads(line) for line in metrics.read_text().splitlines()], sent


def environment_and_flags(contender: str) -> tuple[dict[str, str], list[str]]:
    """A contender's PYTHONPATH comes before this checkout, so it can name another."""
    words, variables = shlex.split(contender), {}
    while words and (assignment := re.fullmatch(r"(\w+)=(.*)", words[0])):
        variables[assignment[1]] = assignment[2]
        del words[0]
    own_path = variables.get("PYTHONPATH", "")
    for folder in filter(None, own_path.split(os.pathsep)):
        require(os.path.exists(folder), f"'{contender}' puts {folder} on the path, which does not exist.")
    path = os.pathsep.join(filter(None, [own_path, str(_CHECKOUT), os.environ.get("PYTHONPATH")]))
    # Without PYTHONSAFEPATH, the working directory would come first.
    return os.environ | variables | {"PYTHONPATH": path, "PYTHONSAFEPATH": "1"}, words


def _flags(work: Work, metrics: Path) -> list[str]:
    flags = (
        f"--seed {SEED} --device {work.device} --eval-iters 0 "
        f"--micro-batch-size {work.micro_batch} --global-batch-size {work.global_batch} --log-interval 1 "
        f"--train-iters {work.warm_up + work.steps} --lr {LR} --lr-decay-style constant "
        f"--weight-decay {WEIGHT_DECAY} --clip-grad {CLIP}"
    )
    return [*flags.split(), "--load", work.model, "--metrics-file", str(metrics)]


def _matmul_rate(world: World) -> float:
    size, dtype = (8192, torch.bfloat16) if world.device.type == "cuda" else (2048, torch.float32)
    left, right, out = torch.randn(3, size, size, dtype=dtype, device=world.device)
    best = 0.0
    for _ in range(8):
        world.group.gather_objects(None)
        started = time.perf_counter()
        matmul(left, right, out)[0, 0].item()
        best = max(best, 2 * size**3 / (time.perf_counter() - started))
    return best


def _run_peer(contender: str, work: Work, world: World) -> list[dict[str, float]]:
    import transformers

    transformers.logging.disable_progress_bar()
    name, _, option = contender.partition(":")
    os.environ.update(RANK=str(world.rank), LOCAL_RANK=str(world.rank), WORLD_SIZE=str(world.group.size))
    model = load_model(name, option, work.model, world.device)
    config = model.config
    step = BUILDERS[name](Setup(model, world.device, work.micro_batch, work.global_batch, work.seq_length, option))
    del model  # a pipeline keeps only its own layers
    samples = work.samples()
    inputs, rows = "source" if config.is_encoder_decoder else "tokens", []
    for first in range(0, (work.warm_up + work.steps) * work.global_batch, work.global_batch):
        batch = samples.batch(range(first, first + work.global_batch))
        tokens, labels = (torch.from_numpy(batch[key]).to(world.device) for key in (inputs, "labels"))
        started = time.perf_counter()
        shares = world.group.gather_objects((step(tokens, labels).item(), peak_memory_mib(world.device)))
        losses, memories = zip(*shares, strict=True)
        rows.append(
            {"step_time_s": time.perf_counter() - started, "loss": sum(losses), "peak_memory_mib": max(memories)}
        )
    return rows
