"""The values that the planner tries for each option that the user's flags leave open."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cache, lru_cache
from typing import Any

from megatron_lite.config.layout import SCHEDULES, ComputeConfig, LayoutConfig
from megatron_lite.config.settings import TrainingSettings
from megatron_lite.models.family import Transformer
from megatron_lite.models.model import Model
from megatron_lite.pipeline.partition import require_layout
from megatron_lite.utils.errors import UserError

_FEWEST_TOKENS_PER_CP_RANK = 4096  # with fewer, a ring's transfers cannot hide
_MOST_PP, _MOST_EP, _MOST_VIRTUAL_STAGES = 32, 64, 8
_MICRO_BATCHES = (1, 2, 4, 8)
_SHARDING_MACHINES = (1, 4, 16, 64)  # over which hybrid sharding is tried
_RECOMPUTE_OPTIONS = {"checkpoint_activations", "recompute_granularity", "recompute_num_layers", "recompute_method"}


class SearchSpace:
    """Lists the options of one job in the order in which the search settles them. In a tie, the earlier one wins."""

    def __init__(self, model: Model, settings: TrainingSettings, pinned: Mapping[str, Any]) -> None:
        """`pinned` are options that keep a value although the user has not given them."""
        self._model, self._settings, self._cluster = model, settings, settings.cluster
        self._fixed = {**pinned, **(settings.given_layout or {})}
        if "micro_batch_size" in settings.explicit:
            self._fixed["micro_batch_size"] = settings.run.micro_batch_size
        self._block_count = len(model.blocks())
        # Checking a layout is slow, and each comes up once for every micro-batch size.
        self._replace: Callable[..., LayoutConfig] = cache(replace)
        self.refusal = ""  # why the first mesh that the world allows was refused

    def meshes(self) -> Iterator[tuple[LayoutConfig, int]]:
        """Yields each mesh that the model takes, with each micro-batch size. Given sizes must divide the world."""
        cluster, model = self._cluster, self._model
        counts = _divisors(cluster.gpus)
        given = LayoutConfig(**{axis: self._fixed.get(axis, 1) for axis in ("tp", "pp", "cp")})
        given.in_world(cluster.gpus, "There are")  # raises unless those sizes divide the world
        cp_sizes = [count for count in counts if count == 1 or model.seq_length >= count * _FEWEST_TOKENS_PER_CP_RANK]
        for tp, pp, cp, ep in itertools.product(
            self._values("tp", [count for count in counts if count <= cluster.gpus_per_node]),
            self._values("pp", [count for count in counts if count <= min(_MOST_PP, self._block_count)]),
            self._values("cp", cp_sizes),
            self._values("ep", [count for count in counts if count <= (_MOST_EP if model.has_experts else 1)]),
        ):
            if cluster.gpus % (tp * pp * cp):
                continue
            try:
                sizes = {"tp": tp, "pp": pp, "cp": cp, "ep": ep, "dp": self._fixed.get("dp")}
                layout = replace(self._settings.layout, **sizes).in_world(cluster.gpus, "There are")
                require_layout(model, layout)
            except UserError as error:
                self.refusal = self.refusal or str(error)
                continue
            yield from ((layout, size) for size in self._micro_batches(layout.replicas))

    def pipelines(self, layout: LayoutConfig) -> Iterator[LayoutConfig]:
        """Yields the mesh under each schedule and number of virtual stages."""
        layers = self._fixed.get("pipeline_layers", ())
        most = _MOST_VIRTUAL_STAGES if layout.pp > 1 else 2
        interleaved = [len(layers) // layout.pp] if layers else list(range(2, most + 1))
        for schedule in self._values("pipeline_schedule", list(SCHEDULES)):
            for chunks in self._values("virtual_stages", interleaved if schedule == "interleaved" else [None]):
                with suppress(UserError):
                    pipeline = self._replace(
                        layout, pipeline_schedule=schedule, virtual_stages=chunks, pipeline_layers=layers
                    )
                    if pipeline.stages <= self._block_count:
                        yield pipeline
                        if layout.pp == 1:  # where a schedule changes nothing
                            return

    def zero_stages(self, layout: LayoutConfig) -> Iterator[LayoutConfig]:
        for stage in self._values("zero_stage", [1, 2, 3]):
            with suppress(UserError):
                yield self._replace(layout, zero_stage=stage, zero_shard_size=self._fixed.get("zero_shard_size"))

    def shardings(self, layout: LayoutConfig) -> Iterator[LayoutConfig]:
        """Yields the layout as it is, and then sharded over only the replicas in a few machines."""
        yield layout
        if layout.zero_stage and not layout.zero_shard_size:
            limits = (max(1, machines * self._cluster.gpus_per_node // layout.tp) for machines in _SHARDING_MACHINES)
            sizes = {max(size for size in _divisors(layout.dp_cp) if size <= limit) for limit in limits}
            for size in sorted(sizes - {1, layout.dp_cp}, reverse=True):
                yield self._replace(layout, zero_shard_size=size)

    def granularities(self) -> list[str]:
        """Returns the kinds of recomputation to try, the leanest last, or none if the user has settled it."""
        if _RECOMPUTE_OPTIONS & self._settings.explicit:
            return []
        if not isinstance(self._model, Transformer):  # the halves of a user's own layers are unknown
            return ["selective", "full"]
        if self._settings.compute.mlp_chunk_size:  # which recomputes the MLP already
            return ["attention", "full"]
        return ["selective", "attention", "mlp", "full"]

    def _micro_batches(self, replicas: int) -> list[int]:
        run = self._settings.run
        batch = run.samples_per_step(replicas)
        if run.accumulation_steps:  # a DeepSpeed JSON has fixed the micro-batches of a step
            size, rest = divmod(batch, run.accumulation_steps * replicas)
            return [size] if not rest and self._fixed.get("micro_batch_size", size) == size else []
        own_samples = -(-batch // replicas)
        return self._values("micro_batch_size", sorted({min(size, own_samples) for size in _MICRO_BATCHES}))

    def _values(self, name: str, if_open: list[Any]) -> list[Any]:
        return [self._fixed[name]] if name in self._fixed else if_open


@lru_cache(maxsize=1024)
def recomputing(compute: ComputeConfig, granularity: str, layers: int | None) -> ComputeConfig:
    return replace(compute, recompute_granularity=granularity, recompute_num_layers=layers)


@lru_cache(maxsize=256)
def _divisors(number: int) -> list[int]:
    return [count for count in range(1, number + 1) if number % count == 0]
