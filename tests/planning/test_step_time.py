"""The time model: its shortcuts are exact, axes contend for links, and it agrees with the slow-link timings."""

import re

import numpy as np
import pytest

from benchmarks.planner import report_published, report_ranking
from benchmarks.published_runs import RUNS
from megatron_lite.config.cluster import ClusterConfig
from megatron_lite.config.commands import VERIFY
from megatron_lite.config.resolve import Environment
from megatron_lite.pipeline.schedules import training_schedule
from megatron_lite.pipeline.simulator import pass_order, peak_activations
from megatron_lite.planning.candidate import Candidate
from megatron_lite.planning.interconnect import interconnect_of
from megatron_lite.planning.stage_times import stage_times
from megatron_lite.planning.step_time import step_time, step_timeline
from megatron_lite.planning.zero_time import zero_time
from megatron_lite.training.model_source import named_model
from tests.commands import ROOT

REFERENCE = "--model llama-56m --seq-length 512 --global-batch-size 8 --device cpu"


def candidate_of(flags):
    settings = VERIFY.resolve(flags.split(), Environment(has_gpu=True))
    run = settings.run
    return Candidate(
        named_model(settings), settings.layout, settings.compute, run.micro_batch_size, run.global_batch_size
    )


def on_cpu(flags, gbps):
    candidate = candidate_of(f"{REFERENCE} {flags}")
    return step_time(candidate, ClusterConfig(gpus=candidate.layout.world_size, gpu="cpu", network_gbps=gbps))


@pytest.mark.parametrize("schedule", ["1f1b", "interleaved --virtual-stages 3", "zero-bubble", "zbv"])
@pytest.mark.parametrize("batch", [16, 35, 41, 67])
def test_a_few_micro_batches_stand_for_all(schedule, batch):
    candidate = candidate_of(f"--model llama3-8b --pp 4 --pipeline-schedule {schedule} --global-batch-size {batch}")
    layout, cluster = candidate.layout, ClusterConfig(gpus=4, gpus_per_node=1)
    update = zero_time(candidate, cluster, stage_times(candidate, cluster)).exposed
    whole = step_timeline(candidate, cluster).duration + update
    assert step_time(candidate, cluster).seconds == pytest.approx(whole, rel=0.01)
    sizes = np.arange(1.0, layout.stages + 1)
    few, every = (
        peak_activations(pass_order(training_schedule(layout.schedule, 4, layout.stages, count)), sizes, sizes[::-1])
        for count in (candidate.simulated_micro_batches, batch)
    )
    assert candidate.simulated_micro_batches < batch and few.tolist() == every.tolist()


@pytest.mark.quick
def test_a_collective_uses_the_network_links_of_all_its_members_in_a_machine():
    links = interconnect_of(ClusterConfig(gpus=64))
    assert links.ring(8, 1)[1] == 0 and links.ring(4, 2)[1] == 0
    assert links.ring(8, 8)[1] == pytest.approx(8 * links.ring(64, 1)[1])
    assert links.all_to_all(16, 1)[1] == pytest.approx(8 / 15 * links.sends(16, 1)[1])


@pytest.mark.quick
def test_no_step_is_shorter_than_all_its_traffic_on_a_shared_link():
    """Alone, this pipeline's sends would hide behind TP's transfers."""
    time = on_cpu("--tp 2 --pp 2 --pipeline-schedule interleaved --virtual-stages 4 --global-batch-size 64", 0.01)
    sends = time.traffic["pp"] * 7 / 8  # the first and the last stage send only one way
    assert time.seconds >= 4 * (time.traffic["tp"] + sends) / (0.01e9 / 8) * (1 - 1e-9)


@pytest.mark.quick
def test_zero_hides_less_where_experts_use_the_same_network():
    def passes(ep):
        model = "--model olmoe-1b-7b --seq-length 4096 --micro-batch-size 4 --global-batch-size 512"
        cluster = ClusterConfig(gpus=64, gpus_per_node=1, network_gbps=25)
        return stage_times(candidate_of(f"{model} --dp 64 --ep {ep}"), cluster)

    alone, shared = passes(1), passes(8)
    assert shared.costs[0].forward > alone.costs[0].forward
    assert shared.free_in_forward[0, 1] < alone.free_in_forward[0, 1]


def test_the_cpu_model_gives_the_slow_link_timings_of_the_manual():
    layouts = {"DP 2": "--dp 2", "DP 2, ZeRO-3": "--dp 2 --zero-stage 3", "TP 2": "--tp 2"}
    layouts["PP 2, `zbv`"] = "--pp 2 --pipeline-schedule zbv"
    page = (ROOT / "docs/performance.md").read_text()
    for name, flags in layouts.items():
        rate, unit, measured = re.search(rf"^\| {name} \| (\d+)([mg])bit \|[^|]+\| (\d+) ", page, re.MULTILINE).groups()
        gbps = int(rate) / (1000 if unit == "m" else 1)
        assert 8 * 512 / on_cpu(flags, gbps).seconds == pytest.approx(int(measured), rel=0.1)


def test_the_manual_gives_todays_errors_against_published_runs(capsys):
    report_published()
    printed, page = capsys.readouterr().out, (ROOT / "docs/planner.md").read_text()
    for run in RUNS:
        figures = re.search(rf"^{run.name} +([\d,]+) +([\d,]+) +([+-]\d+)%", printed, re.MULTILINE).groups()
        assert "| {} | {} | {} % |".format(*figures) in page


@pytest.mark.quick
def test_the_benchmark_counts_the_pairs_that_the_planner_orders_rightly(capsys):
    report_ranking({"a": [1.0, 1.2], "b": [1.1, 1.3], "c": [3.0, 3.0]}, {"a": 2.0, "b": 1.0, "c": 4.0})
    summary = capsys.readouterr().out.splitlines()[-1]
    assert "2 of 3 pairs" in summary and "2 of the 2 whose" in summary and "9% longer" in summary
