"""A step's sums over the whole job, and the means that they give."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from megatron_lite.distributed.async_work import AsyncWork
from megatron_lite.distributed.backends import MAX
from megatron_lite.distributed.collectives import all_reduce
from megatron_lite.distributed.device import to_device
from megatron_lite.distributed.mesh import Mesh, World
from megatron_lite.layers.objective import COUNTED, Loss, Metric, TotalLoss
from megatron_lite.training.batches import HostBatch, total_counts


@dataclass(frozen=True)
class Totals:
    """Each term's sum over a global batch or an evaluation, with the counts that divide them."""

    terms: Mapping[str, Metric]
    sums: Mapping[str, float]
    counts: Mapping[str, float]  # by what a term is per

    @staticmethod
    def of(terms: Mapping[str, Metric], sums: Sequence[float], counts: Sequence[float]) -> "Totals":
        """Names the sums, which are in the order of `terms`, and the counts, which are in that of `COUNTED`."""
        return Totals(terms, dict(zip(terms, sums, strict=True)), dict(zip(COUNTED, counts, strict=True)))

    def __add__(self, other: "Totals") -> "Totals":
        sums = {name: self.sums[name] + other.sums[name] for name in self.sums}
        return Totals(self.terms, sums, {name: self.counts[name] + other.counts[name] for name in self.counts})

    def means(self) -> dict[str, float]:
        means = {name: self.sums[name] / max(self.counts[term.per], 1) for name, term in self.terms.items()}
        weighted = {name: term.weight * means[name] for name, term in self.terms.items() if isinstance(term, Loss)}
        totals = {name: term.parts for name, term in self.terms.items() if isinstance(term, TotalLoss)}
        return means | {name: sum(weighted[part] for part in parts) for name, parts in totals.items()}


class Reduced(NamedTuple):
    sums: dict[str, list[float]]
    counts: list[float]
    maxima: list[float]


def reduce_over_world(
    world: World, to_sum: Mapping[str, Sequence[Tensor]], counts: np.ndarray, to_maximise: Sequence[float] = ()
) -> Reduced:
    """Sums the device's scalars and the host's counts over all ranks, and maximises the rest, with one wait.

    Every rank gets the same bits, so all decide alike.
    """
    on_device = [scalar for scalars in to_sum.values() for scalar in scalars]
    from_host = to_device(np.array([*counts, *to_maximise], np.float64), world.device)
    numbers, summed = torch.cat([torch.stack(on_device), from_host]), len(on_device) + len(counts)
    summing = all_reduce(numbers[:summed], world.group)
    AsyncWork([summing, all_reduce(numbers[summed:], world.group, MAX) if to_maximise else None]).wait()
    results = iter(numbers.cpu().tolist())
    sums = {name: list(islice(results, len(scalars))) for name, scalars in to_sum.items()}
    return Reduced(sums, list(islice(results, len(counts))), list(results))


class LossGradients:
    """Gives each loss's sum its gradient, such that the step's final scaling by the labels turns it into its mean.

    A loss per sample or token needs the global counts. They are summed on the device, and the host does not wait.
    """

    def __init__(
        self, terms: Mapping[str, Metric], token_weight: float, batches: Sequence[HostBatch], mesh: Mesh
    ) -> None:
        self._token_weight, self._device, self._ring_size = token_weight, mesh.device, mesh.cp.size
        self._summing = AsyncWork()
        if any(isinstance(term, Loss) and term.per != "label" for term in terms.values()):
            # Each rank of a ring counts the whole samples, which leaves the ratio as it is.
            self._counts = to_device(total_counts(batches), mesh.device)
            self._summing = all_reduce(self._counts, mesh.dp_cp)

    def __call__(self, loss: Loss) -> Tensor:
        weight = loss.weight * self._token_weight
        if loss.per == "label":
            return torch.full((), weight, device=self._device)
        self._summing.wait()
        counts = dict(zip(COUNTED, self._counts.clamp(min=self._ring_size), strict=True))
        return (weight * counts["label"] / counts[loss.per]).float()

    def finish(self) -> None:
        """Ends the sum on ranks whose blocks have no such loss."""
        self._summing.wait()
