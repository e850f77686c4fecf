"""Times each check for hangs, slow ranks and corruption by itself, as whole steps vary by far more than they cost."""

import argparse
import statistics
from functools import partial

from benchmarks.reference_step import ReferenceStep, seconds_of
from megatron_lite.config.health import HealthConfig
from megatron_lite.distributed.async_work import AsyncWork
from megatron_lite.distributed.heartbeat import Heartbeat
from megatron_lite.distributed.local_launch import run_locally
from megatron_lite.distributed.mesh import World, poll_seconds
from megatron_lite.distributed.rank import Task
from megatron_lite.distributed.waits import WaitLog
from megatron_lite.zero.replicas import compare_replicas

_LAYOUTS = ("--dp 2", "--dp 2 --zero-stage 0", "--tp 2")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("layouts", nargs="*", default=_LAYOUTS, help="After --: flags for two ranks, in quotes.")
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    for layout in given.layouts:
        print(f"{layout}: {run_locally(Task(partial(_measure, layout, given.rounds), 2))[0]}", flush=True)


def _measure(layout: str, rounds: int, world: World) -> str:
    reference, comparisons = ReferenceStep(layout, world), list[float]()

    def compare() -> None:
        comparisons.append(seconds_of(partial(compare_replicas, reference.engine.zero)))

    waits = len(world.waits._unread)  # of the step that warmed up
    step = statistics.median(seconds_of(partial(reference.run, compare)) - comparisons[-1] for _ in range(rounds))
    reference.engine.zero.wait()
    log = WaitLog(world.device)
    each_wait = seconds_of(lambda: log.watch(AsyncWork(), "a transfer", (0, 1)).wait(), 100_000)
    heartbeat = Heartbeat(world, Task.timeout, Task.silence, print)
    each_beat = seconds_of(lambda: heartbeat._beat(heartbeat._report()), 200)
    costs = {
        f"logging {waits:,} waits": waits * each_wait,
        "heartbeats": step / poll_seconds(world.group.size) * each_beat,
        "comparing replicas": statistics.median(comparisons) / HealthConfig.replica_check_interval,
    }
    parts = ", ".join(f"{name} {1e3 * seconds:.2f} ms" for name, seconds in costs.items())
    return f"a step takes {step:.2f} s, and the checks {sum(costs.values()) / step:.3%} of that ({parts})."


if __name__ == "__main__":
    main()
