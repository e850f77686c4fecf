"""Finds the shards that hold each logical matrix, and gives it one owner among the ranks of its pipeline stage.

Every rank of the stage computes the same plan.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from megatron_lite.distributed.mesh import Mesh
from megatron_lite.sharding.boxes import Box
from megatron_lite.sharding.parameters import LogicalTensor, Slice
from megatron_lite.zero.grouping import BucketPlan

# What a rank owns in one round, on average. It bounds the buffers, of which two rounds' are in use at a time.
ROUND_ELEMENTS = 2**27


class _PlacedSlice(NamedTuple):
    """Where a slice lies in a bucket."""

    part: Slice
    block: int
    bucket: int  # its number on the ranks that hold it
    offset: int
    shard_size: int


class Run(NamedTuple):
    """Consecutive elements of a slice that lie in one rank's shard."""

    holder: int  # the rank's place in the stage
    bucket: int
    in_bucket: range
    box: Box  # of the whole slice
    in_box: range


@dataclass
class Matrix:
    """A logical matrix, whose runs cover each element once."""

    tensor: LogicalTensor
    block: int
    runs: list[Run] = field(default_factory=list)
    owner: int = 0  # the rank's place in the stage

    @property
    def cost(self) -> int:
        """Returns a multiple of the FLOPs of a Newton-Schulz iteration."""
        short, long = sorted(self.tensor.shape)
        return short * short * (2 * long + short)


def find_matrices(plans: Sequence[BucketPlan], names: Collection[str], mesh: Mesh) -> list[Matrix]:
    """Returns those of the named matrices whose first replica is on this stage. All its ranks call this together."""
    dense = mesh.tp.gather_objects(list(_placed_slices(plans, names, of_experts=False)))
    experts = mesh.ep.gather_objects(list(_placed_slices(plans, names, of_experts=True)))
    matrices = _joined(dict(enumerate(dense)), mesh.tp.size)
    for member, slices in enumerate(experts):  # an expert is whole on its member
        matrices += _joined({member: slices}, mesh.ep.size)
    return sorted(matrices, key=lambda matrix: (matrix.block, matrix.tensor.name))


def plan_rounds(matrices: Sequence[Matrix], ranks: int) -> list[list[Matrix]]:
    """Sets owners that even out the work, and cuts each owner's matrices into rounds, in the order given."""
    loads, fair_load = [0] * ranks, sum(matrix.cost for matrix in matrices) / ranks
    for matrix in sorted(matrices, key=lambda matrix: -matrix.cost):
        holder = _main_holder(matrix)  # there, the least of it has to travel
        matrix.owner = holder if loads[holder] + matrix.cost <= fair_load else loads.index(min(loads))
        loads[matrix.owner] += matrix.cost
    count = math.ceil(sum(math.prod(matrix.tensor.shape) for matrix in matrices) / (ranks * ROUND_ELEMENTS))
    rounds: dict[int, list[Matrix]] = defaultdict(list)
    done = [0] * ranks
    for matrix in matrices:  # each goes to the round in which the middle of its work falls
        rounds[count * (done[matrix.owner] + matrix.cost // 2) // loads[matrix.owner]].append(matrix)
        done[matrix.owner] += matrix.cost
    return [rounds[number] for number in sorted(rounds)]


def _placed_slices(plans: Sequence[BucketPlan], names: Collection[str], of_experts: bool) -> Iterator[_PlacedSlice]:
    for number, plan in enumerate(plans):
        if plan.has_experts == of_experts and plan.mp_replica_group.rank == 0:
            for part, offset in plan.slices(range(plan.size)):
                if part.tensor.name in names:
                    yield _PlacedSlice(part, min(plan.blocks), number, offset, plan.size // plan.shard_group.size)


def _joined(slices_by_member: Mapping[int, Sequence[_PlacedSlice]], members: int) -> list[Matrix]:
    """Joins the slices of the TP or EP ranks. Along the stage, those vary fastest, then the ranks that ZeRO shards."""
    matrices: dict[LogicalTensor, Matrix] = {}
    for member, slices in slices_by_member.items():
        for part, block, bucket, offset, shard_size in slices:
            matrix = matrices.setdefault(part.tensor, Matrix(part.tensor, block))
            end = offset + part.box.numel
            for shard in range(offset // shard_size, math.ceil(end / shard_size)):
                start, stop = max(offset, shard * shard_size), min(end, (shard + 1) * shard_size)
                in_box = range(start - offset, stop - offset)
                matrix.runs.append(Run(shard * members + member, bucket, range(start, stop), part.box, in_box))
    return list(matrices.values())


def _main_holder(matrix: Matrix) -> int:
    elements: Counter[int] = Counter()
    for run in matrix.runs:
        elements[run.holder] += len(run.in_box)
    return elements.most_common(1)[0][0]
