"""The log-probability of continuations on a sharded model, from forward passes of the executor that also trains it."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from megatron_lite.context_parallel.batch_split import local_cp_tokens
from megatron_lite.data.samples import shard_batch
from megatron_lite.data.sft.dataset import SftDataset
from megatron_lite.data.sft.example import SftExample
from megatron_lite.distributed.collectives import all_reduce
from megatron_lite.distributed.device import to_device
from megatron_lite.generation.generator import ShardedModel
from megatron_lite.layers.micro_batch import MicroBatch

_BATCHES_PER_ROUND = 16  # on each rank of a pipeline. The host waits for the device after each round.


class Continuation(NamedTuple):
    context: np.ndarray  # at least one token; for an encoder and a decoder, the source
    tokens: np.ndarray  # at least one


def log_likelihoods(
    runner: ShardedModel,
    continuations: Sequence[Continuation],
    has_encoder: bool,
    batch_size: int,
    on_progress: Callable[[int], object] = lambda count: None,
) -> list[tuple[float, bool]]:
    """Returns each continuation's log-probability, and whether each of its tokens is the likeliest.

    Every rank calls this with the same continuations, and gets all results.
    """
    mesh, inputs = runner.mesh, _Inputs(continuations, has_encoder)
    totals = np.zeros((len(continuations), 2))  # the log-probability, and the count of likeliest tokens
    numbers = range(len(inputs.groups))
    sizes = inputs.samples.sizes(numbers)
    longest_first = sorted(numbers, key=lambda number: -sizes[number])
    per_round = _BATCHES_PER_ROUND * batch_size * mesh.dp.size * mesh.pp.size
    for first in numbers[::per_round]:
        some = longest_first[first : first + per_round]
        own = shard_batch(some, [sizes[number] for number in some], batch_size, mesh.dp.rank, mesh.dp.size)
        batches, owners = zip(*(inputs.micro_batch(runner, each) for each in own), strict=True)
        if (results := runner.forward(batches)) and mesh.tp.rank == 0:
            np.add.at(totals, np.concatenate(owners), torch.cat([result[0] for result in results]).cpu().numpy())
        on_progress(sum(len(inputs.groups[number]) for number in some))
    summed = to_device(totals, mesh.device)
    all_reduce(summed, mesh.world.group).wait()
    return [
        (log_probability, likeliest == len(each.tokens))
        for (log_probability, likeliest), each in zip(summed.cpu().tolist(), continuations, strict=True)
    ]


class _Inputs:
    """What the model reads. Continuations that differ only in their last token, such as A to D, share one sample."""

    def __init__(self, continuations: Sequence[Continuation], has_encoder: bool) -> None:
        groups: dict[tuple[bytes, bytes], list[int]] = defaultdict(list)
        for number, each in enumerate(continuations):
            groups[each.context.tobytes(), each.tokens[:-1].tobytes()].append(number)
        self._continuations, self.groups = continuations, list(groups.values())
        examples = [SftExample(*continuations[group[0]], 0, 0, "") for group in self.groups]
        self.samples = SftDataset(examples, has_encoder)

    def micro_batch(self, runner: ShardedModel, numbers: Sequence[int]) -> tuple[MicroBatch, np.ndarray]:
        """Returns the micro-batch of those samples, and the continuation that each of its scores belongs to."""
        # Ranks must keep in step, so one without samples runs the first and scores nothing.
        arrays = self.samples.batch(numbers or [0])
        local = local_cp_tokens(arrays, runner.mesh.cp)
        scored = [np.zeros((3, 0), np.int64)]  # each score's row of the activations, its label and its continuation
        for sample, number in enumerate(numbers):
            if self.samples.has_encoder:  # its activations have no padding
                places = np.arange(arrays["target_lengths"][sample])
                rows = arrays["target_lengths"][:sample].sum() + places
            else:
                indices = local.get("token_indices", np.arange(arrays["tokens"].shape[1]))
                (columns,) = (local["labels"][sample] >= 0).nonzero()
                places = indices[columns] - (len(self.samples.at(number).source) - 1)
                rows = sample * len(indices) + columns
            for owner in self.groups[number]:
                scored.append(np.stack([rows, self._continuations[owner].tokens[places], np.full_like(rows, owner)]))
        rows, labels, owners = np.concatenate(scored, axis=1)
        batch = runner.model.micro_batch(local, device := runner.mesh.device)
        wanted = {"scored_rows": to_device(rows, device), "scored_labels": to_device(labels, device)}
        return replace(batch, tensors={**batch.tensors, **wanted}, lengths_vary=True), owners
