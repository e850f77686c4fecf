"""The loss of every label of some samples, under any layout."""

from collections.abc import Mapping
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from megatron_lite.context_parallel.batch_split import local_cp_tokens
from megatron_lite.data.samples import Samples
from megatron_lite.distributed.collectives import all_reduce
from megatron_lite.distributed.device import to_device
from megatron_lite.layers.micro_batch import MicroBatch
from megatron_lite.layers.objective import LOSS, HeadOutputs, Loss, Metric, Objective
from megatron_lite.tensor_parallel.group import TensorParallelGroup
from megatron_lite.training.batches import HostBatch, make_micro_batches
from megatron_lite.training.engine import TrainEngine


class LabelLosses(Objective):
    """The cross-entropy, as an objective that keeps each label's part. Set it before the engine is built."""

    terms: ClassVar[Mapping[str, Metric]] = {LOSS: Loss()}

    def __init__(self) -> None:
        self._kept: list[Tensor] = []  # [local tokens] for each micro-batch, on ranks that have the head

    def sums(self, outputs: HeadOutputs, batch: MicroBatch) -> dict[str, Tensor]:
        self._kept.append(-outputs.log_probs)
        return {LOSS: self._kept[-1].sum()}

    def measure(self, engine: TrainEngine, samples: Samples, indices: range, micro_batch_size: int) -> np.ndarray:
        """Returns [samples, labels] of samples that have one length, with 0 for no label. Every rank calls this."""
        mesh, layout = engine.mesh, engine.layout
        group = TensorParallelGroup.of(mesh, layout.sequence_parallel, layout.tp_comm_overlap)
        batches = make_micro_batches(samples, indices, micro_batch_size, mesh.dp)
        self._kept = []
        engine.evaluate([batches])
        width = batches[0].arrays["labels"].shape[1]
        losses = torch.zeros(1 + len(indices) * width, device=mesh.device)  # the first takes the padding
        if self._kept and (group.sequence_parallel or mesh.tp.rank == 0):
            for batch, kept in zip(batches, self._kept, strict=True):
                # The labels' places go through the same splits as the labels did.
                places = _places(batch, indices.start)
                local = local_cp_tokens({"tokens": places, "labels": places}, mesh.cp)["labels"].clip(min=0)
                losses.index_add_(0, group.local_part(to_device(local.ravel(), mesh.device)), kept.float())
        all_reduce(losses, mesh.world.group).wait()
        return losses[1:].view(len(indices), width).cpu().numpy()


def _places(batch: HostBatch, first_sample: int) -> np.ndarray:
    """Numbers the labels of all samples from 1, and returns the micro-batch's. Fillers have no loss to add there."""
    width = batch.arrays["labels"].shape[1]
    return 1 + (np.array(batch.sample_indices, np.int64)[:, None] - first_sample) * width + np.arange(width)
