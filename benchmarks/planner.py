"""Holds the planner's step times against 2 CPU ranks on slow links, or against other projects' published H100 runs."""

import argparse
import itertools
import shlex
import statistics
import tempfile
from collections.abc import Mapping, Sequence

from benchmarks.contenders import Work, measure
from benchmarks.link import Link, enter_link
from benchmarks.published_runs import RUNS
from benchmarks.train import write_model
from megatron_lite.config.cluster import ClusterConfig
from megatron_lite.config.commands import PLAN, VERIFY
from megatron_lite.config.flags import as_flags
from megatron_lite.config.resolve import Environment
from megatron_lite.models.model import Model
from megatron_lite.planning.candidate import Candidate
from megatron_lite.planning.search import rank_layouts
from megatron_lite.planning.step_time import step_time
from megatron_lite.training.model_source import named_model
from megatron_lite.utils.errors import exiting_on_mistakes, require

_RANKS = 2
_LAYOUTS = ("--dp 2", "--dp 2 --zero-stage 3", "--tp 2", "--pp 2 --pipeline-schedule zbv")
_MODEL = "tiny --num-layers 6 --hidden-size 256 --ffn-hidden-size 704 --vocab-size 8192 --max-position-embeddings 512"


def main() -> None:
    given = _parse_arguments()
    if given.published:
        report_published()
        return
    links = [enter_link(rate) for rate in given.links]
    model = named_model(VERIFY.resolve(["--model", *given.model.split(), "--seq-length", str(given.seq_length)]))
    with tempfile.TemporaryDirectory() as folder:
        sizes = given.seq_length, given.micro_batch, given.global_batch
        work = Work(folder, "cpu", _RANKS, *sizes, warm_up=1, steps=given.steps)
        predicted = {link: {flags: predict(model, flags, work, link) for flags in given.layouts} for link in links}
        measured: dict[Link, dict[str, list[float]]] = {link: {flags: [] for flags in given.layouts} for link in links}
        write_model(model.config, folder)
        for number, link, flags in itertools.product(range(1, given.rounds + 1), links, given.layouts):
            seconds = work.global_batch * work.seq_length / measure(flags, work, link).rate
            print(f"round {number}: {link.rate}: {flags}: {seconds:.2f} s", flush=True)
            measured[link][flags].append(seconds)
    for link in links:
        print(f"\nSeconds a step over a {link.rate} link, medians of {given.rounds} rounds")
        report_ranking(measured[link], predicted[link])


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("layouts", nargs="*", default=_LAYOUTS, help="After --: flags for 2 ranks, each set in quotes.")
    parser.add_argument("--published", action="store_true", help="Compare with the H100 runs, and measure nothing.")
    parser.add_argument("--links", nargs="+", default=["10gbit", "400mbit"], metavar="RATE")
    parser.add_argument("--model", default=_MODEL, help="A preset and any size flags.")
    for name, default in {"seq-length": 512, "micro-batch": 1, "global-batch": 4, "steps": 3, "rounds": 3}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    given = parser.parse_args()
    require(min(given.steps, given.rounds) >= 1, "--steps and --rounds must be at least 1.")
    return given


def predict(model: Model, flags: str, work: Work, link: Link) -> float:
    """Returns the planner's seconds for a step of that layout."""
    words = ["--device", "cpu", "--micro-batch-size", str(work.micro_batch), *shlex.split(flags)]
    settings = VERIFY.resolve(words, Environment(work.ranks))
    candidate = Candidate(model, settings.layout, settings.compute, settings.run.micro_batch_size, work.global_batch)
    cluster = ClusterConfig(gpus=work.ranks, gpu="cpu", network_gbps=8 * link.bytes_per_second / 1e9)
    return step_time(candidate, cluster).seconds


def report_ranking(measured: Mapping[str, Sequence[float]], predicted: Mapping[str, float]) -> None:
    """Prints both rankings. A pair of layouts is told apart if all rounds of one were faster than all of the other."""
    medians = {flags: statistics.median(seconds) for flags, seconds in measured.items()}
    by_measurement, by_prediction = sorted(medians, key=medians.__getitem__), sorted(medians, key=predicted.__getitem__)
    width = max(map(len, medians)) + 2
    print(f"{'':{width}}{'measured':>9}{'range':>13}{'rank':>6}{'predicted':>11}{'rank':>6}{'error':>8}")
    for rank, flags in enumerate(by_measurement, start=1):
        spread = f"{min(measured[flags]):.2f}-{max(measured[flags]):.2f}"
        print(
            f"{flags:{width}}{medians[flags]:9.2f}{spread:>13}{rank:6}{predicted[flags]:11.2f}"
            f"{by_prediction.index(flags) + 1:6}{predicted[flags] / medians[flags] - 1:+8.0%}"
        )
    pairs = list(itertools.combinations(by_measurement, 2))
    agreed = {(fast, slow) for fast, slow in pairs if predicted[fast] < predicted[slow]}
    apart = {(fast, slow) for fast, slow in pairs if max(measured[fast]) < min(measured[slow])}
    loss = medians[by_prediction[0]] / medians[by_measurement[0]] - 1
    print(
        f"The planner orders {len(agreed)} of {len(pairs)} pairs as measured, and {len(agreed & apart)} of the "
        f"{len(apart)} whose ranges do not overlap. Its choice takes {loss:.0%} longer than the fastest."
    )


def report_published() -> None:
    """Prints tokens/s for each GPU. A published MFU is converted with the FLOPs that docs/performance.md defines."""
    print(f"{'':48}{'published':>10}{'predicted':>10}{'error':>7}  left to the planner")
    for run in RUNS:
        settings = PLAN.resolve(run.flags.split())
        model, cluster = named_model(settings), settings.cluster
        (plan,) = rank_layouts(model, settings, 1)
        predicted = plan.candidate.global_batch * model.seq_length / cluster.gpus / plan.time.seconds
        published = run.tokens_per_s or (run.mfu or 0) * cluster.gpu_spec.flops / (model.flops_per_token() or 0)
        chosen = as_flags({name: value for name, value in plan.choices.items() if name not in settings.explicit}, ())
        print(f"{run.name:48}{published:10,.0f}{predicted:10,.0f}{predicted / published - 1:+7.0%}  {' '.join(chosen)}")


if __name__ == "__main__":
    with exiting_on_mistakes():
        main()
