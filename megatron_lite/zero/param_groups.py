"""Cuts a rank's shards into the optimizer's parameter groups."""

from collections.abc import Iterator, Mapping
from itertools import groupby

from megatron_lite.optim.group_options import GroupOptions
from megatron_lite.optim.optimizer import ParamGroup
from megatron_lite.zero.bucket import Shard


def param_groups(shard: Shard, options: Mapping[str, GroupOptions]) -> Iterator[tuple[range, ParamGroup]]:
    """Yields a group for each run of tensors with equal options, with the elements of the bucket that it has."""
    plan = shard.plan
    tensors = [(part.tensor.name, start) for part, start in plan.slices(range(plan.size))]
    runs = [list(run) for _, run in groupby(tensors, key=lambda tensor: options[tensor[0]])]
    bounds = [run[0][1] for run in runs] + [plan.size]  # padding goes with the tensor before it
    for run, start, stop in zip(runs, bounds, bounds[1:], strict=False):
        if span := range(max(start, shard.owned.start), min(stop, shard.owned.stop)):
            names = tuple(name for name, _ in run)
            weights = None if shard.weights is None else shard.view(shard.weights, span)
            main = shard.view(shard.main, span)
            yield span, ParamGroup(main, names=names, weights=weights, **options[names[0]]._asdict())
