"""Kills a job's ranks again and again, and checks that it loses no checkpoint and ends on an unbroken run's weights.

By default the ranks are forked from one server, so that a thousand starts take minutes. With --torchrun that launcher
restarts them, as on a cluster, and the time from each kill to the next step is measured.
"""

import argparse
import multiprocessing
import os
import random
import shlex
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from megatron_lite.checkpoint.loading import open_model, require_intact
from megatron_lite.checkpoint.run_folder import saved_steps, step_folder
from megatron_lite.cli import pretrain_llama
from megatron_lite.config.commands import PRETRAIN_LLAMA
from megatron_lite.data.pretrain.builtin_sample import build_sample
from megatron_lite.distributed.mesh import Group
from megatron_lite.utils.errors import JobFailed, exiting_on_mistakes, require
from megatron_lite.utils.files import UNFINISHED

_JOB = (
    "--device cpu --num-layers 2 --hidden-size 32 --num-attention-heads 4 --ffn-hidden-size 64 --seq-length 32 "
    "--global-batch-size 3 --hidden-dropout 0.1 --lr 1e-3 --lr-decay-style constant --eval-iters 0 --log-interval 1"
)
_ENDLESS = ["--train-iters", "100000000"]
_POLL_SECONDS = 0.002


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=1000)
    parser.add_argument("--flags", default="--dp 2", help="The layout, and any other flags of the job.")
    parser.add_argument("--torchrun", action="store_true")
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, _output_to(Path(scratch, "log")) as report:
        prefix, tokenizer = build_sample(Path(scratch))
        job = [*shlex.split(f"{_JOB} {given.flags}"), "--data-path", prefix, "--tokenizer", tokenizer]
        soak = Soak(job, Path(scratch), random.Random(given.seed))
        report(soak.under_torchrun(given.kills) if given.torchrun else soak.forked(given.kills, report))
        report(soak.compare_with_unbroken_run())


class Soak:
    """A job that saves every step and keeps two, so that most moments lie in a save or a pruning."""

    def __init__(self, job: Sequence[str], scratch: Path, moments: random.Random) -> None:
        self._job, self._scratch, self._moments = job, scratch, moments
        self._run, self._metrics = scratch / "run", scratch / "metrics.jsonl"
        self._metrics.touch()
        saving = f"--save {self._run} --save-interval 1 --save-total-limit 2 --metrics-file {self._metrics}"
        self._flags = [*job, *saving.split()]
        self._ranks = PRETRAIN_LLAMA.resolve(job).layout.world_size
        self._newest_seen = 0
        require(self._ranks > 1, "--flags must give a layout of at least two ranks.")

    def forked(self, kills: int, report: Callable[[str], None]) -> str:
        """One kill in four comes as the ranks start, and the others up to 0.3 s after their first step."""
        tally: Counter[str] = Counter()
        for kill in range(1, kills + 1):
            has_ended, logged = threading.Event(), self._logged()
            killer = threading.Thread(target=self._kill_forked_ranks, args=(logged, has_ended, tally))
            killer.start()
            try:
                pretrain_llama.main([*self._flags, *_ENDLESS])
            except JobFailed as failure:
                require("SIGKILL" in str(failure), f"Start {kill} failed by itself: {failure}")
            finally:
                has_ended.set()
                killer.join()
            tally["before the first step"] += self._logged() == logged
            tally["left a folder half written or half deleted"] += any(self._run.glob(f"{UNFINISHED}*"))
            self._require_nothing_lost()
            if kill % 100 == 0:
                report(f"{kill:,} kills, step {self._newest_seen:,}")
        return f"{kills:,} kills lost no checkpoint: " + ", ".join(f"{count:,} {what}" for what, count in tally.items())

    def under_torchrun(self, kills: int) -> str:
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        launcher = f"--master-addr 127.0.0.1 --master-port {port} --nproc-per-node {self._ranks} --max-restarts {kills}"
        command = [sys.executable, "-m", "torch.distributed.run", *launcher.split(), "-m", "megatron_lite"]
        environment = os.environ | {"GLOO_SOCKET_IFNAME": socket.if_indextoname(1)}
        seconds = []
        with subprocess.Popen([*command, "pretrain-llama", *self._flags, *_ENDLESS], env=environment) as agent:
            try:
                self._wait_for_step(0, agent)
                for _ in range(kills):
                    time.sleep(self._moments.uniform(0, 1))
                    ranks, killed_at = _children(agent.pid), time.perf_counter()
                    self._kill([self._moments.choice(ranks)])
                    while set(ranks) & set(_children(agent.pid)):
                        time.sleep(_POLL_SECONDS)
                    self._require_nothing_lost()
                    self._wait_for_step(self._logged(), agent)
                    seconds.append(time.perf_counter() - killed_at)
            finally:
                agent.terminate()
        return (
            f"{kills:,} kills lost no checkpoint. From a kill to the end of the next step: median "
            f"{statistics.median(seconds):.1f} s, {min(seconds):.1f} to {max(seconds):.1f} s."
        )

    def compare_with_unbroken_run(self) -> str:
        length = ["--train-iters", str(max(saved_steps(self._run), default=0) + 2)]
        pretrain_llama.main([*self._flags, *length])
        pretrain_llama.main([*self._job, *length, "--save", str(self._scratch / "unbroken")])
        ours, unbroken = (open_model(str(self._scratch / name)).tensors for name in ("run", "unbroken"))
        for state_name, stored in unbroken.items():
            for name in stored.tensors:
                require(ours[state_name].read(name).equal(stored.read(name)), f"The {state_name} of {name} differs.")
        return f"After {int(length[1]):,} steps, weights and moments equal an unbroken run's bit for bit."

    def _kill_forked_ranks(self, logged: int, has_ended: threading.Event, tally: Counter[str]) -> None:
        is_early, kills_all = self._moments.random() < 0.25, self._moments.random() < 0.5
        while len(ranks := multiprocessing.active_children()) < self._ranks or not (
            is_early or self._logged() > logged
        ):
            if has_ended.wait(_POLL_SECONDS):
                return
        time.sleep(self._moments.uniform(0, 0.3))
        tally["of all ranks" if kills_all else "of one rank"] += 1
        self._kill([rank.pid for rank in (ranks if kills_all else [self._moments.choice(ranks)]) if rank.pid])

    def _kill(self, processes: Sequence[int]) -> None:
        self._newest_seen = max([self._newest_seen, *saved_steps(self._run)])
        for process in processes:
            with suppress(ProcessLookupError):
                os.kill(process, signal.SIGKILL)

    def _require_nothing_lost(self) -> None:
        steps = saved_steps(self._run)
        require(max(steps, default=0) >= self._newest_seen, f"Step {self._newest_seen} was saved, and is gone.")
        for step in steps:
            require_intact(open_model(str(step_folder(self._run, step))), Group())

    def _logged(self) -> int:
        return self._metrics.stat().st_size

    def _wait_for_step(self, logged: int, agent: subprocess.Popen[bytes]) -> None:
        while self._logged() == logged:
            require(agent.poll() is None, f"torchrun has ended:\n{(self._scratch / 'log').read_text()[-3000:]}")
            time.sleep(_POLL_SECONDS)


def _children(process: int) -> list[int]:
    return [int(child) for child in Path(f"/proc/{process}/task/{process}/children").read_text().split()]


@contextmanager
def _output_to(log: Path) -> Iterator[Callable[[str], None]]:
    """Sends all that the ranks print to a file, and yields a function that prints to the console."""
    console, errors = os.dup(1), os.dup(2)
    with log.open("w") as file, open(console, "w", closefd=False) as stream:
        for descriptor in (1, 2):
            os.dup2(file.fileno(), descriptor)
        try:
            yield lambda line: print(line, file=stream, flush=True)
        finally:
            os.dup2(console, 1)
            os.dup2(errors, 2)


if __name__ == "__main__":
    with exiting_on_mistakes():
        main()
