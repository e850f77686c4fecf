"""Tries the layouts that the user's flags leave open, and ranks those that fit."""

import itertools
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from megatron_lite.config.options import OptionGroup
from megatron_lite.config.settings import TrainingSettings
from megatron_lite.models.model import Model
from megatron_lite.optim.registry import optimizer_named
from megatron_lite.planning.candidate import Candidate
from megatron_lite.planning.memory import Memory, peak_memory
from megatron_lite.planning.step_time import StepTime, least_seconds, step_time
from megatron_lite.utils.errors import UserError, require

AnyGroup = TypeVar("AnyGroup", bound=OptionGroup)

_SHORTEST_SHARE = 4096  # tokens; with fewer, a ring's transfers cannot hide
_MOST_EP = 64
USABLE_MEMORY = 0.9  # the rest is for the CUDA context, NCCL and fragmentation


@dataclass(frozen=True)
class Plan:
    choices: Mapping[str, Any]  # the options that the planner has set
    candidate: Candidate
    memory: Memory
    time: StepTime


def rank_layouts(
    model: Model, settings: TrainingSettings, held: Mapping[str, Any] | None = None, trained_share: float = 1.0
) -> list[Plan]:
    """Returns the best plan for each shape of the mesh and each schedule, the fastest first."""
    cluster, global_batch = settings.cluster, settings.run.global_batch_size
    bounded = [
        (least_seconds(c, cluster), flags, c) for flags, c in _candidates(model, settings, held or {}, trained_share)
    ]
    require(
        bounded, f"No layout divides this model and {global_batch} samples among {cluster.gpus} GPUs with these flags."
    )
    best: dict[tuple[object, ...], Plan] = {}
    ranked: list[Plan] = []
    smallest = float("inf")
    for bound, flags, candidate in sorted(bounded, key=lambda entry: entry[0]):
        layout = candidate.layout
        shape = (layout.tp, layout.pp, layout.cp, layout.ep, layout.schedule)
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
    model: Model, settings: TrainingSettings, held: Mapping[str, Any], trained_share: float
) -> Iterator[tuple[dict[str, Any], Candidate]]:
    cluster, run = settings.cluster, settings.run
    divisors = [count for count in range(1, cluster.gpus + 1) if cluster.gpus % count == 0]
    sets_recompute = {"checkpoint_activations", "recompute_num_layers", "recompute_method"} & settings.explicit
    open_choices: dict[str, list[Any]] = {
        "tp": [count for count in divisors if count <= cluster.gpus_per_node],
        "pp": [count for count in divisors if count <= 32],
        "cp": [count for count in divisors if count == 1 or model.seq_length // count >= _SHORTEST_SHARE],
        **({"ep": [count for count in divisors if count <= _MOST_EP]} if model.has_experts else {}),
        "pipeline_schedule": ["1f1b", "interleaved", "zero-bubble", "zbv"],
        "zero_stage": [1, 2, 3],
        "micro_batch_size": [None] if run.accumulation_steps else [1, 2, 4, 8],
        "recompute_granularity": [None] if sets_recompute else [None, "selective", "full"],
    }
    open_choices |= {name: [value] for name, value in held.items()}
    for group in (settings.layout, settings.compute, run):
        open_choices |= {
            name: [getattr(group, name)] for name in settings.explicit & group.options().keys() & open_choices.keys()
        }
    require(settings.layout.ep == 1 or model.has_experts, "--ep deals out experts, and this model has none.")
    optimizer = optimizer_named(settings.optimizer.optimizer)
    for values in itertools.product(*open_choices.values()):
        choices = dict(zip(open_choices, values, strict=True))
        if choices["pp"] == 1 and choices["pipeline_schedule"] != open_choices["pipeline_schedule"][0]:
            continue
        with suppress(UserError):
            layout = _with_choices(settings.layout, {**choices, **(settings.given_layout or {})}).in_world(cluster.gpus)
            batch = run.global_batch_size or 0
            if run.accumulation_steps:  # a DeepSpeed JSON has fixed the micro-batches of a step
                size = choices["micro_batch_size"] or batch // (run.accumulation_steps * layout.replicas)
                if size * run.accumulation_steps * layout.replicas != batch:
                    continue
                choices["micro_batch_size"] = size
            model.check_layout(layout)
            compute = _with_choices(settings.compute, choices)
            candidate = Candidate(model, layout, compute, choices["micro_batch_size"], batch, optimizer, trained_share)
            is_supported = layout.cp == 1 or model.supports_context_parallel
            if is_supported and candidate.partition:  # which raises if there are too many stages
                yield choices, candidate


def _with_choices(group: AnyGroup, choices: Mapping[str, Any]) -> AnyGroup:
    return replace(group, **{name: value for name, value in choices.items() if name in group.options()})
