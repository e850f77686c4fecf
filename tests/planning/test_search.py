"""The search finds what trying every layout would, and varies all that it should."""

from dataclasses import replace

import pytest

from megatron_lite.config.commands import PLAN
from megatron_lite.planning.candidate import Candidate
from megatron_lite.planning.memory import peak_memory
from megatron_lite.planning.search import USABLE_MEMORY, rank_layouts
from megatron_lite.planning.search_space import SearchSpace, recomputing
from megatron_lite.planning.step_time import step_time
from megatron_lite.training.model_source import named_model

LARGEST = "--model llama3.1-405b --seq-length 8192 --global-batch-size 2048"


def best(flags):
    settings = PLAN.resolve(flags.split())
    return rank_layouts(named_model(settings), settings, 1)[0]


def every_candidate(model, settings):
    space = SearchSpace(model, settings, {})
    for mesh, micro_batch in space.meshes():
        staged = (layout for pipeline in space.pipelines(mesh) for layout in space.zero_stages(pipeline))
        for layout in (layout for each in staged for layout in space.shardings(each)):
            plain = Candidate(model, layout, settings.compute, micro_batch, settings.run.global_batch_size)
            yield plain
            for granularity in space.granularities():
                for layers in range(1, max(plain.stages.partition.layer_counts()) + 1):
                    yield replace(plain, compute=recomputing(settings.compute, granularity, layers))


@pytest.mark.parametrize(
    "flags",
    [
        "--model llama3-8b --num-layers 6 --gpu-memory-gib 9 --network-gbps 100",
        "--model llama3-8b --num-layers 6 --gpu-memory-gib 14 --network-gbps 20",
        "--model olmoe-1b-7b --num-layers 4 --gpu-memory-gib 9 --tp 1",
    ],
)
def test_no_layout_that_fits_is_faster_than_the_choice(flags):
    flags += " --seq-length 4096 --global-batch-size 24 --micro-batch-size 2 --gpus 8 --gpus-per-node 2"
    settings = PLAN.resolve(flags.split())
    model, cluster = named_model(settings), settings.cluster
    usable = USABLE_MEMORY * cluster.memory_bytes
    fitting = [each for each in every_candidate(model, settings) if peak_memory(each).total <= usable]
    plan = best(flags)
    assert plan.memory.total <= usable
    assert plan.time.seconds == pytest.approx(min(step_time(each, cluster).seconds for each in fitting), rel=1e-8)


def test_virtual_stages_shrink_the_bubble_of_a_large_world():
    plan = best(f"{LARGEST} --gpus 16384")
    assert plan.candidate.layout.virtual_stages > 2
    assert plan.time.seconds < best(f"{LARGEST} --gpus 16384 --virtual-stages 2").time.seconds


@pytest.mark.quick
def test_a_slow_network_keeps_sharding_within_a_machine():
    flags = "--model llama3-8b --seq-length 4096 --global-batch-size 256 --gpus 32 --tp 1 --pp 1 --zero-stage 3"
    assert best(f"{flags} --network-gbps 10").candidate.layout.zero_shard_size == 8
    assert best(f"{flags} --network-gbps 10 --zero-shard-size 16").candidate.layout.zero_shard_size == 16


def test_experts_are_dealt_out_where_they_do_not_fit_on_one_rank():
    flags = "--model mixtral-8x7b --seq-length 4096 --global-batch-size 256 --gpus 32 --pp 1 --tp 1 --zero-stage 1"
    assert best(flags).candidate.layout.ep > 1


@pytest.mark.quick
def test_only_as_many_layers_recompute_as_memory_needs():
    flags = "--model llama3-8b --seq-length 8192 --global-batch-size 8 --gpus 8 --tp 1 --pp 1 --cp 1 --zero-stage 3"
    assert best(flags).candidate.compute.recompute is None
    candidate = best(f"{flags} --gpu-memory-gib 58").candidate
    layers = candidate.compute.recompute_num_layers
    fewer = replace(candidate, compute=replace(candidate.compute, recompute_num_layers=layers - 1))
    assert layers < 32 and peak_memory(candidate).total <= USABLE_MEMORY * 58 * 2**30 < peak_memory(fewer).total
    given = best(f"{flags} --checkpoint-activations").candidate.compute
    assert (given.recompute, given.recomputed_layers) == ("full", None)
