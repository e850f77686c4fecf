"""Compares the state that several ranks hold. Replicas stay equal bit for bit, unless hardware corrupts one."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megatron_lite.distributed.backends import MAX
from megatron_lite.distributed.collectives import all_reduce
from megatron_lite.distributed.device import to_device
from megatron_lite.distributed.mesh import Group
from megatron_lite.optim.optimizer import ParamGroup
from megatron_lite.zero.bucket import Bucket
from megatron_lite.zero.engine import ZeroEngine


class Mismatch(NamedTuple):
    what: str
    suspects: list[int]  # the ranks that are outvoted, or all replicas if no value has a majority
    agreeing: int  # the ranks in the majority


def compare_replicas(engine: ZeroEngine[Any]) -> Mismatch | None:
    """Returns a difference in one of this rank's groups. All ranks call it together, before an update."""
    groups: dict[tuple[int, bool, tuple[int, ...]], Group] = {}
    checksums: dict[tuple[int, bool, tuple[int, ...]], dict[str, Tensor]] = defaultdict(dict)
    trained = zip(engine.buckets, engine.groups, strict=True)
    for bucket, param_groups in [*trained, *((bucket, []) for bucket in engine.frozen)]:
        plan = bucket.plan
        for axis, group in enumerate((plan.shard_group, plan.dp_replica_group, plan.mp_replica_group)):
            if group.process_group is not None:
                key = axis, plan.has_experts, group.ranks
                groups[key] = group
                for name, flat in _replicated(engine, bucket, param_groups, is_sharded=axis == 0):
                    what = f"{name} of {_describe(bucket)}"
                    checksums[key][what] = _checksum(flat, engine.device) + checksums[key].get(what, 0)
    # The groups overlap, so all ranks go through all of them, in one order.
    mismatches = [_compare(checksums[key], groups[key]) for key in sorted(checksums)]
    return next(filter(None, mismatches), None)


def _replicated(
    engine: ZeroEngine[Any], bucket: Bucket, param_groups: Sequence[tuple[range, ParamGroup]], is_sharded: bool
) -> Iterator[tuple[str, Tensor]]:
    """Yields the flat tensors that all members of a group hold. `is_sharded`: the group is the one that ZeRO uses."""
    if is_sharded and bucket.zero_stage < 3:
        yield "the weights", bucket.whole_weights()
    if not is_sharded or bucket.zero_stage == 0:
        yield "the main parameters", bucket.shard.main
        for _, group in param_groups:
            for name in engine.optimizer.state_names_of(group.is_whole_matrix):
                yield f"the optimizer's {name}", engine.optimizer.read_state(group, name)


def _describe(bucket: Bucket) -> str:
    others = len(bucket.plan.tensor_names) - 1
    return bucket.plan.name + (f" or the {others} tensors stored with it" if others else "")


def _checksum(flat: Tensor, device: torch.device) -> Tensor:
    """Sums the bits as int64, which wraps round. Any one flipped bit changes that."""
    total = flat.detach().view(torch.int32 if flat.nbytes % 8 else torch.int64).sum()
    return to_device(total.numpy(), device) if total.is_cpu else total


def _compare(checksums: dict[str, Tensor], group: Group) -> Mismatch | None:
    names = sorted(checksums)
    own = torch.stack([checksums[name] for name in names])
    extremes = torch.stack([own, ~own])  # the largest complement is that of the smallest
    all_reduce(extremes, group, MAX).wait()
    differs = (extremes[0] != ~extremes[1]).tolist()
    if not any(differs):
        return None
    first = differs.index(True)
    return _vote(names[first], group.gather_objects(own[first].item()), group.ranks)


def _vote(what: str, values: Sequence[int], ranks: Sequence[int]) -> Mismatch:
    commonest, count = Counter(values).most_common(1)[0]
    if 2 * count <= len(values):
        return Mismatch(what, list(ranks), agreeing=0)
    return Mismatch(what, [rank for rank, value in zip(ranks, values, strict=True) if value != commonest], count)
