"""A step's sums over the whole job, and the means that they give."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from megatron_lite.distributed.async_work import AsyncWork
from megatron_lite.distributed.collectives import all_reduce
from megatron_lite.distributed.device import to_device
from megatron_lite.distributed.mesh import Mesh
from megatron_lite.layers.objective import Loss, Metric
from megatron_lite.training.batches import HostBatch


@dataclass(frozen=True)
class Totals:
    """Each term's sum over a global batch or an evaluation, with the counts that divide them."""

    terms: Mapping[str, Metric]
    sums: Mapping[str, float]
    labels: int = 0
    samples: int = 0

    def __add__(self, other: "Totals") -> "Totals":
        sums = {name: self.sums[name] + other.sums[name] for name in self.sums}
        return Totals(self.terms, sums, self.labels + other.labels, self.samples + other.samples)

    def means(self) -> dict[str, float]:
        counts = {"label": self.labels, "sample": self.samples}
        return {name: self.sums[name] / max(counts[term.per], 1) for name, term in self.terms.items()}


class LossGradients:
    """Gives each loss's sum its gradient, such that the step's final scaling by the labels turns it into its mean.

    A loss per sample needs the global counts for that. They are summed on the device, and the host does not wait.
    """

    def __init__(
        self, terms: Mapping[str, Metric], token_weight: float, batches: Sequence[HostBatch], mesh: Mesh
    ) -> None:
        self._token_weight, self._device, self._ring_size = token_weight, mesh.device, mesh.cp.size
        self._summing = AsyncWork()
        if any(isinstance(term, Loss) and term.per == "sample" for term in terms.values()):
            counts = [sum(batch.label_count for batch in batches), sum(batch.sample_count for batch in batches)]
            # Each rank of a ring counts the whole samples, which leaves the ratio as it is.
            self._counts = to_device(np.array(counts, np.float64), mesh.device)
            self._summing = all_reduce(self._counts, mesh.dp_cp)

    def __call__(self, loss: Loss) -> Tensor:
        weight = loss.weight * self._token_weight
        if loss.per == "label":
            return torch.full((), weight, device=self._device)
        self._summing.wait()
        labels, samples = self._counts
        return (weight * labels.clamp(min=self._ring_size) / samples).float()

    def finish(self) -> None:
        """Ends the sum on ranks whose blocks have no such loss."""
        self._summing.wait()
