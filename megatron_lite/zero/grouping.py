"""Finds a rank's distinct weights and who holds replicas of them, and groups them into flat buckets."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import nn

from megatron_lite.distributed.mesh import Group, Mesh, Ranks
from megatron_lite.sharding.parameters import ShardedModule, Sharding, Slice, declared_parameters

# Kernels are fastest on aligned addresses.
ALIGNMENT = 64


@dataclass
class Weight:
    """One parameter, however many modules of this rank use it."""

    sharding: Sharding
    users: list[tuple[ShardedModule, str]] = field(default_factory=list)
    blocks: set[int] = field(default_factory=set)
    offset: int = 0  # in its bucket

    @property
    def span(self) -> slice:
        return slice(self.offset, self.offset + self.sharding.numel)


@dataclass(frozen=True)
class BucketPlan:
    """Weights that are treated alike. Every rank of its three groups has this same bucket, element for element."""

    weights: tuple[Weight, ...]
    size: int  # a multiple of the shard group's size
    nominal_size: int  # as if TP and EP split evenly. Ranks that schedule transfers by it all decide alike.
    shard_group: Group  # ZeRO shards the bucket over these ranks
    dp_replica_group: Group  # these hold the same shard, and compute it from other samples
    mp_replica_group: Group  # these hold it on other tensor-parallel ranks or pipeline stages

    @property
    def name(self) -> str:
        return self.weights[0].sharding.name

    @property
    def tensor_names(self) -> tuple[str, ...]:
        return tuple(part.tensor.name for weight in self.weights for part in weight.sharding.slices)

    @property
    def blocks(self) -> set[int]:
        return set().union(*(weight.blocks for weight in self.weights))

    @property
    def holds_vectors(self) -> bool:
        return len(self.weights[0].sharding.shape) == 1

    @property
    def has_experts(self) -> bool:
        return self.weights[0].sharding.experts is not None

    @property
    def is_read_in_backward(self) -> bool:
        return any(module.backward_reads_weights for weight in self.weights for module, _ in weight.users)

    @property
    def is_frozen(self) -> bool:
        return self.weights[0].sharding.is_frozen

    @property
    def is_first_replica(self) -> bool:
        return self.dp_replica_group.rank == 0 and self.mp_replica_group.rank == 0

    @property
    def identical_replicas(self) -> int:
        """Returns how many times the sum over `mp_replica_group` counts each gradient."""
        sharding = self.weights[0].sharding
        return 1 if sharding.partial else len(sharding.holders)

    def slices(self, span: range) -> Iterator[tuple[Slice, int]]:
        """Yields each slice of a logical tensor that lies in that run of the bucket, and where it starts."""
        for weight in self.weights:
            position = max(span.start, weight.offset)
            for part in weight.sharding.flat_range(span.start - weight.offset, span.stop - weight.offset):
                yield part, position
                position += part.box.numel


class _BucketKey(NamedTuple):
    """What the weights of one bucket have in common. Buckets are updated and gathered in the order of their keys."""

    blocks: tuple[int, ...]  # empty for norms and biases, which all blocks need and which therefore come first
    is_experts: bool
    replica_ranks: Ranks
    is_partial: bool
    is_frozen: bool
    shared_name: str  # stages have different neighbours for a weight that they share, so it stays alone


def plan_buckets(blocks_by_stage: Sequence[Mapping[int, nn.Module]], mesh: Mesh) -> list[BucketPlan]:
    """Plans a bucket for each block's matrices, another for its experts, and one for all norms and biases.

    The other pipeline ranks' blocks only tell which weights those ranks share with this one.
    """
    names_by_stage = [{weight.sharding.name for weight in _distinct_weights(blocks)} for blocks in blocks_by_stage]
    buckets: dict[_BucketKey, list[Weight]] = defaultdict(list)
    for weight in _distinct_weights(blocks_by_stage[mesh.pp.rank]):
        sharding = weight.sharding
        stages = [stage for stage, names in enumerate(names_by_stage) if sharding.name in names]
        key = _BucketKey(
            blocks=tuple(sorted(weight.blocks)) if len(sharding.shape) > 1 else (),
            is_experts=sharding.experts is not None,
            replica_ranks=tuple(sorted(mesh.rank_at(pp=pp, tp=tp) for pp in stages for tp in sharding.holders)),
            is_partial=sharding.partial or len(sharding.holders) == 1,  # with one replica, both mean the same
            is_frozen=sharding.is_frozen,
            shared_name=sharding.name if len(stages) > 1 else "",
        )
        buckets[key].append(weight)
    groups = mesh.world.join_groups([key.replica_ranks for key in buckets if not key.is_frozen], "replicas")
    plans = []
    for key in sorted(buckets):
        ranks = key.replica_ranks
        replicas = mesh.world.without_communicator(ranks) if key.is_frozen else groups[ranks]
        shard, replicate = (
            (mesh.edp_shard, mesh.edp_replicate) if key.is_experts else (mesh.dp_shard, mesh.dp_replicate)
        )
        weights = tuple(buckets[key])
        size = _round_up(_assign_offsets(weights), ALIGNMENT * shard.size)
        nominal_size = sum(_nominal_size(weight.sharding, mesh) for weight in weights)
        plans.append(BucketPlan(weights, size, nominal_size, shard, replicate, replicas))
    return plans


def _nominal_size(sharding: Sharding, mesh: Mesh) -> int:
    if experts := sharding.experts:
        return sharding.numel // len(experts.local) * experts.total // mesh.ep.size
    return sum(tensor.whole().box.numel // mesh.tp.size for tensor in {part.tensor for part in sharding.slices})


def _distinct_weights(blocks: Mapping[int, nn.Module]) -> list[Weight]:
    weights: dict[Sharding, Weight] = {}
    for index in sorted(blocks):
        for module, attribute, sharding in declared_parameters(blocks[index]):
            weight = weights.setdefault(sharding, Weight(sharding))
            weight.users.append((module, attribute))
            weight.blocks.add(index)
    return list(weights.values())


def _assign_offsets(weights: Sequence[Weight]) -> int:
    """Lays the weights end to end, and returns where the last one ends."""
    size = 0
    for weight in weights:
        weight.offset = size
        size = _round_up(size + weight.sharding.numel, ALIGNMENT)
    return size


def _round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple
