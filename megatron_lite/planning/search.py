"""Finds the fastest layouts that fit, among those that the user's flags leave open.

It settles the mesh, the schedule, ZeRO and recomputation in turn, and always goes on with the partial choice that has
the lowest bound on its time. So few layouts are ever simulated, and the work does not grow with the number of GPUs.
"""

import bisect
import heapq
import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from megatron_lite.config.settings import TrainingSettings
from megatron_lite.models.model import Model
from megatron_lite.optim.registry import optimizer_named
from megatron_lite.planning.candidate import Candidate
from megatron_lite.planning.memory import Memory, memory_lower_bound, peak_memory
from megatron_lite.planning.search_space import SearchSpace, recomputing
from megatron_lite.planning.stage_times import whole_model_seconds
from megatron_lite.planning.step_time import StepTime, pipeline_lower_bound, step_lower_bound, step_time
from megatron_lite.utils.errors import require
from megatron_lite.utils.garbage import without_garbage_collection

USABLE_MEMORY = 0.9  # the rest is for the CUDA context, NCCL and fragmentation


@dataclass(frozen=True)
class Plan:
    candidate: Candidate
    memory: Memory
    time: StepTime

    @property
    def choices(self) -> dict[str, Any]:
        """Returns the options that the planner varies. Those that this plan has no use for are None."""
        layout, compute = self.candidate.layout, self.candidate.compute
        return {
            "tp": layout.tp,
            "pp": layout.pp,
            "cp": layout.cp if layout.cp > 1 else None,
            "ep": layout.ep if self.candidate.model.has_experts else None,
            "pipeline_schedule": layout.schedule if layout.stages > 1 else None,
            "virtual_stages": layout.virtual_stages,
            "zero_stage": layout.zero_stage,
            "zero_shard_size": layout.zero_shard_size,
            "micro_batch_size": self.candidate.micro_batch,
            "recompute_granularity": compute.recompute_granularity,
            "recompute_num_layers": compute.recompute_num_layers,
        }


@dataclass(frozen=True)
class _Branch:
    """A partial choice. No plan that `refine` leads to takes less than `seconds`."""

    seconds: float
    candidate: Candidate
    refine: Callable[[Candidate], Iterator["_Branch"]] | None  # None once all is settled and `seconds` is exact


@without_garbage_collection()
def rank_layouts(
    model: Model,
    settings: TrainingSettings,
    count: int,
    pinned: Mapping[str, Any] | None = None,
    trained_fraction: float = 1.0,
) -> list[Plan]:
    """Returns up to `count` plans, the fastest first, of which no two have the same mesh and schedule."""
    search, cluster = _Search(model, settings, pinned or {}, trained_fraction), settings.cluster
    plans = [Plan(each, peak_memory(each), step_time(each, cluster)) for each in itertools.islice(search.run(), count)]
    require(
        plans or search.smallest < math.inf,
        f"No layout divides this model and {settings.run.global_batch_size} samples among {cluster.gpus} x "
        f"{cluster.gpu} with these flags. {search.space.refusal}".strip(),
    )
    require(
        plans,
        f"No layout fits: the smallest needs at least {search.smallest / 2**30:,.1f} GiB on a rank, of which "
        f"{search.usable / 2**30:,.1f} are usable. Add GPUs, or lower --seq-length.",
    )
    return plans


class _Search:
    def __init__(
        self, model: Model, settings: TrainingSettings, pinned: Mapping[str, Any], trained_fraction: float
    ) -> None:
        self.space, self._cluster = SearchSpace(model, settings, pinned), settings.cluster
        self.usable = USABLE_MEMORY * self._cluster.memory_bytes
        self.smallest = math.inf  # the least memory that any layout has been found to need
        self._new_candidate = partial(
            Candidate,
            model,
            compute=settings.compute,
            global_batch=settings.run.global_batch_size or 0,
            optimizer=optimizer_named(settings.optimizer.optimizer),
            trained_fraction=trained_fraction,
        )

    def run(self) -> Iterator[Candidate]:
        """Yields the best candidate of each mesh and schedule, the fastest first."""
        # A branch's path through the options breaks ties.
        queue: list[tuple[float, tuple[int, ...], _Branch]] = []

        def add(branches: Iterator[_Branch], path: tuple[int, ...]) -> None:
            for number, branch in enumerate(branches):
                heapq.heappush(queue, (round(branch.seconds, 9), (*path, number), branch))

        add(self._meshes(), ())
        found = set()
        while queue:
            _, path, branch = heapq.heappop(queue)
            layout = branch.candidate.layout
            shape = (layout.tp, layout.pp, layout.cp, layout.ep, layout.schedule)
            is_mesh = len(path) == 1  # whose schedule is still open
            if shape in found and not is_mesh:
                continue
            if branch.refine:
                add(branch.refine(branch.candidate), path)
            else:
                found.add(shape)
                yield branch.candidate

    def _meshes(self) -> Iterator[_Branch]:
        for layout, micro_batch in self.space.meshes():
            candidate = self._new_candidate(layout=layout, micro_batch=micro_batch)
            # Without recomputation or deferred weight gradients, which can only add time.
            plain = replace(candidate, layout=replace(layout, pipeline_schedule="1f1b", virtual_stages=None))
            one_pass = whole_model_seconds(plain, self._cluster)
            yield _Branch(one_pass * candidate.micro_batches / layout.pp, candidate, self._pipelines)

    def _pipelines(self, mesh: Candidate) -> Iterator[_Branch]:
        for layout in self.space.pipelines(mesh.layout):
            candidate = replace(mesh, layout=layout)
            yield _Branch(pipeline_lower_bound(candidate, self._cluster), candidate, self._zero_stages)

    def _zero_stages(self, pipeline: Candidate) -> Iterator[_Branch]:
        for layout in self.space.zero_stages(pipeline.layout):
            candidate = replace(pipeline, layout=layout)
            # Hybrid sharding needs more memory, and so at least this much recomputation.
            if bounds := [pipeline_lower_bound(each, self._cluster) for each in self._fitting(candidate)]:
                yield _Branch(min(bounds), candidate, self._shardings)

    def _shardings(self, sharded: Candidate) -> Iterator[_Branch]:
        for layout in self.space.shardings(sharded.layout):
            for candidate in self._fitting(replace(sharded, layout=layout)):
                yield _Branch(step_lower_bound(candidate, self._cluster), candidate, self._simulated)

    def _simulated(self, candidate: Candidate) -> Iterator[_Branch]:
        yield _Branch(step_time(candidate, self._cluster).seconds, candidate, None)

    def _fitting(self, candidate: Candidate) -> list[Candidate]:
        """Returns the candidate if it fits, or else one for each granularity with the fewest layers that make room."""
        if (state := memory_lower_bound(candidate)) > self.usable:
            self.smallest = min(self.smallest, state)
            return []
        if self._fits(candidate):
            return [candidate]
        most = max(candidate.stages.partition.layer_counts())
        fitting: list[Candidate] = []
        for granularity in reversed(self.space.granularities()):
            with_layers = partial(_recomputing, candidate, granularity, most)
            if self._fits(with_layers(most)):
                fitting.insert(0, self._first_to_fit(with_layers, most))
            elif not fitting:  # even the leanest is too large
                break
        return fitting

    def _first_to_fit(self, with_layers: Callable[[int], Candidate], most: int) -> Candidate:
        return with_layers(bisect.bisect(range(most), False, lo=1, key=lambda layers: self._fits(with_layers(layers))))

    def _fits(self, candidate: Candidate) -> bool:
        needed = peak_memory(candidate).total
        self.smallest = min(self.smallest, needed)
        return needed <= self.usable


def _recomputing(candidate: Candidate, granularity: str, most: int, layers: int) -> Candidate:
    """Returns the candidate with that many layers of each stage recomputed, where no stage has more than `most`."""
    return replace(candidate, compute=recomputing(candidate.compute, granularity, layers if layers < most else None))
