"""Finds a rank's distinct weights and who holds copies of them, and groups them into flat buckets."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from torch import nn

from megatron_lite.distributed.groups import Group, ParallelContext
from megatron_lite.tensor_parallel.embedding import VocabParallelTable
from megatron_lite.tensor_parallel.sharding import ShardedModule, Sharding, Slice, declared_parameters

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
    """Weights that are treated alike. Every rank in `copies` has this same bucket, element for element."""

    weights: tuple[Weight, ...]
    size: int  # a multiple of the data-parallel ranks
    copies: Group

    @property
    def name(self) -> str:
        return self.weights[0].sharding.name

    @property
    def blocks(self) -> set[int]:
        return set().union(*(weight.blocks for weight in self.weights))

    @property
    def holds_matrices(self) -> bool:
        return len(self.weights[0].sharding.shape) > 1

    @property
    def holds_tables(self) -> bool:
        return any(isinstance(module, VocabParallelTable) for weight in self.weights for module, _ in weight.users)

    @property
    def is_read_in_backward(self) -> bool:
        return any(module.backward_reads_weights for weight in self.weights for module, _ in weight.users)

    @property
    def is_frozen(self) -> bool:
        return self.weights[0].sharding.is_frozen

    @property
    def identical_copies(self) -> int:
        """How many times the sum over `copies` counts each gradient."""
        sharding = self.weights[0].sharding
        return 1 if sharding.partial else len(sharding.holders)

    def slices(self, span: range) -> Iterator[tuple[Slice, int]]:
        """What lies in that run of the bucket: each slice of a logical tensor, and where it starts."""
        for weight in self.weights:
            position = max(span.start, weight.offset)
            for part in weight.sharding.flat_range(span.start - weight.offset, span.stop - weight.offset):
                yield part, position
                position += part.box.numel


def plan_buckets(blocks_by_stage: Sequence[Mapping[int, nn.Module]], context: ParallelContext) -> list[BucketPlan]:
    """A bucket for each block's matrices, and one for all norms and biases. That comes first, as all need it.

    The other pipeline ranks' blocks only tell which weights those ranks share with this one.
    """
    weights = _distinct_weights(blocks_by_stage[context.pp.index])
    names_by_stage = [{weight.sharding.name for weight in _distinct_weights(blocks)} for blocks in blocks_by_stage]
    alike = defaultdict(list)
    for weight in weights:
        sharding = weight.sharding
        stages = [stage for stage, names in enumerate(names_by_stage) if sharding.name in names]
        holders = tuple(sorted(context.rank_at(pp=pp, tp=tp) for pp in stages for tp in sharding.holders))
        if sharding.is_frozen:  # its copies have nothing to exchange
            holders = (context.world.rank,)
        users = tuple(sorted(weight.blocks)) if len(sharding.shape) > 1 else ()
        is_partial = sharding.partial or len(sharding.holders) == 1  # with one holder, both mean the same
        # Stages have different neighbours for a weight that they share, so it stays alone.
        alike[users, holders, is_partial, sharding.is_frozen, sharding.name if len(stages) > 1 else ""].append(weight)
    groups = context.world.join_groups([key[1] for key in alike], "copies")
    return [_laid_out(alike[key], groups[key[1]], context.zero.size) for key in sorted(alike)]


def _distinct_weights(blocks: Mapping[int, nn.Module]) -> list[Weight]:
    weights: dict[Sharding, Weight] = {}
    for index in sorted(blocks):
        for module, attribute, sharding in declared_parameters(blocks[index]):
            weight = weights.setdefault(sharding, Weight(sharding))
            weight.users.append((module, attribute))
            weight.blocks.add(index)
    return list(weights.values())


def _laid_out(weights: list[Weight], copies: Group, replicas: int) -> BucketPlan:
    size = 0
    for weight in weights:
        weight.offset = size
        size = _round_up(size + weight.sharding.numel, ALIGNMENT)
    return BucketPlan(tuple(weights), _round_up(size, ALIGNMENT * replicas), copies)


def _round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple
