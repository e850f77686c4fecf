"""Tries the layouts that the user's flags leave open, and ranks those that fit."""

import itertools
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from megatron_lite.config.cluster import ClusterConfig
from megatron_lite.config.layout import ComputeConfig, LayoutConfig
from megatron_lite.config.run import RunConfig
from megatron_lite.errors import UserError, require
from megatron_lite.models.blocks import Model
from megatron_lite.planning.candidate import Candidate
from megatron_lite.planning.memory import Memory, peak_memory
from megatron_lite.planning.step_time import StepTime, least_seconds, step_time

_SHORTEST_SHARE = 4096  # tokens; with fewer, a ring's transfers cannot hide
USABLE_MEMORY = 0.9  # the rest is for the CUDA context, NCCL and fragmentation


@dataclass(frozen=True)
class Plan:
    flags: Mapping[str, Any]  # the choices that make it
    candidate: Candidate
    memory: Memory
    time: StepTime


def rank_layouts(model: Model, given: Mapping[str, Any], cluster: ClusterConfig, global_batch: int) -> list[Plan]:
    """The fastest first, with the best plan for each shape of the grid and schedule."""
    bounded = [(least_seconds(c, cluster), flags, c) for flags, c in _candidates(model, given, cluster, global_batch)]
    require(
        bounded, f"No layout divides this model and {global_batch} samples among {cluster.gpus} GPUs with these flags."
    )
    best: dict[tuple[object, ...], Plan] = {}
    ranked: list[Plan] = []
    smallest = float("inf")
    for bound, flags, candidate in sorted(bounded, key=lambda entry: entry[0]):
        shape = (candidate.layout.tp, candidate.layout.pp, candidate.layout.cp, candidate.layout.schedule)
        if len(ranked) == cluster.top and bound >= ranked[-1].time.seconds:
            break
        if shape in best and bound >= best[shape].time.seconds:
            continue
        memory = peak_memory(candidate)
        smallest = min(smallest, memory.total)
        if memory.total <= USABLE_MEMORY * cluster.memory_bytes:
            plan = Plan(flags, candidate, memory, step_time(candidate, cluster))
            best[shape] = min(best.get(shape, plan), plan, key=lambda each: each.time.seconds)
            ranked = sorted(best.values(), key=lambda each: each.time.seconds)[: cluster.top]
    require(
        ranked,
        f"No layout fits: the smallest needs {smallest / 2**30:,.1f} GiB on a GPU, of which "
        f"{USABLE_MEMORY * cluster.memory_bytes / 2**30:,.1f} are usable. Add GPUs, or lower --seq-length.",
    )
    return ranked


def _candidates(
    model: Model, given: Mapping[str, Any], cluster: ClusterConfig, global_batch: int
) -> Iterator[tuple[dict[str, Any], Candidate]]:
    divisors = [count for count in range(1, cluster.gpus + 1) if cluster.gpus % count == 0]
    sets_recompute = {"checkpoint_activations", "recompute_num_layers", "recompute_method"} & set(given)
    choices: dict[str, list[Any]] = {
        "tp": [count for count in divisors if count <= cluster.gpus_per_node],
        "pp": [count for count in divisors if count <= 32],
        "cp": [count for count in divisors if count == 1 or model.seq_length // count >= _SHORTEST_SHARE],
        "pipeline_schedule": ["1f1b", "interleaved", "zero-bubble", "zbv"],
        "zero_stage": [1, 2, 3],
        "micro_batch_size": [1, 2, 4, 8],
        "recompute_granularity": [None] if sets_recompute else [None, "selective", "full"],
    }
    choices |= {name: [given[name]] for name in choices if name in given}
    for values in itertools.product(*choices.values()):
        flags = dict(zip(choices, values, strict=True))
        if flags["pp"] == 1 and flags["pipeline_schedule"] != choices["pipeline_schedule"][0]:
            continue
        with suppress(UserError):
            layout = LayoutConfig.from_flags({**given, **flags}).in_world(cluster.gpus)
            compute = ComputeConfig.from_flags({**given, **flags}).on_machine(has_gpu=True)
            RunConfig(micro_batch_size=flags["micro_batch_size"], global_batch_size=global_batch).samples_per_step(
                layout.replicas
            )
            model.check_layout(layout)
            candidate = Candidate(model, layout, compute, flags["micro_batch_size"], global_batch)
            if candidate.partition:  # raises if there are too many stages
                yield flags, candidate
