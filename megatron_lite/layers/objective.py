"""Losses and metrics as named sums, and the output layer that computes a model's objective."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, Literal

import torch
from torch import Tensor, nn

from megatron_lite.data.samples import IGNORED_LABEL
from megatron_lite.layers.micro_batch import BlockOutputs, MicroBatch
from megatron_lite.sharding.parameters import LogicalTensor
from megatron_lite.tensor_parallel.all_reduce import AllReduce
from megatron_lite.tensor_parallel.group import TensorParallelGroup
from megatron_lite.tensor_parallel.head import VocabParallelHead
from megatron_lite.tensor_parallel.soft_targets import SoftTargets
from megatron_lite.utils.errors import require

LOSS, ACCURACY = "loss", "accuracy"
CROSS_ENTROPY = "cross_entropy"  # where the loss is something else
TOKENS_PER_EXPERT = "tokens_per_expert"  # a router's counts, which a block returns among its sums
# A sample's tokens end with its last label. A preference pair is one sample, with labels in both its answers.
COUNTED = ("label", "sample", "token", "chosen label")


@dataclass(frozen=True, kw_only=True)
class Metric:
    """A sum over the global batch, which is logged after division by the count of its labels, samples or tokens."""

    per: Literal["label", "sample", "token", "chosen label"] = "label"

    def __post_init__(self) -> None:
        require(self.per in COUNTED, f"per is {self.per!r}, but must be one of {', '.join(COUNTED)}.")


@dataclass(frozen=True, kw_only=True)
class Loss(Metric):
    """A metric whose mean, times `weight`, is added to what training minimises."""

    weight: float = 1.0


@dataclass(frozen=True, kw_only=True)
class TotalLoss(Loss):
    """The weighted sum of other losses' means, which may be over different counts. No block returns it."""

    parts: tuple[str, ...]


class HeadOutputs:
    """What the output layer knows of this rank's local tokens. Each attribute has a row for each of them."""

    def __init__(self, layer: "OutputLayer", hidden: Tensor, batch: MicroBatch) -> None:
        self.hidden = hidden  # the layer's input
        self._head, self._sum_over_sample, self._batch = layer.head, layer.sum_over_sample, batch
        self._labels = batch["labels"]

    @property
    def is_labelled(self) -> Tensor:
        return self._head.group.local_part(self._labels.flatten() != IGNORED_LABEL)

    @property
    def log_probs(self) -> Tensor:
        """The log-probability of each label, or 0 without one."""
        return self._scores[0]

    @property
    def log_sum_exp(self) -> Tensor:
        """The log-sum-exp of each labelled token's logits, or 0 without a label."""
        return self._scores[1]

    @property
    def token_ranks(self) -> int:
        """The number of ranks that a sample's tokens are split over."""
        return math.prod(group.size for group in self._sum_over_sample.groups)

    def sum_by_sequence(self, per_token: Tensor, sequence_numbers: Tensor, count: int) -> Tensor:
        """Maps [..., local tokens] to [..., sequences], with the tokens of all `token_ranks`, differentiably.

        `sequence_numbers` covers the micro-batch's flattened tokens, as the labels do.
        """
        numbers = self._head.group.local_part(sequence_numbers)
        # In fp64, so that long answers keep their small differences, and the order of a GPU's sums cannot show.
        zeros = per_token.new_zeros(*per_token.shape[:-1], count, dtype=torch.float64)
        return self._sum_over_sample(zeros.index_add(-1, numbers, per_token.double()))

    def fused_loss(self, soft_targets: SoftTargets | None = None) -> tuple[Tensor, Tensor]:
        """Returns what `VocabParallelHead` does."""
        weight, rows = self._batch.token_weight, self._batch.labelled_rows
        return self._head.fused_loss(self.hidden, self._labels, weight, rows, soft_targets)

    @cached_property
    def _scores(self) -> tuple[Tensor, Tensor]:
        return self._head.token_scores(self.hidden, self._labels, self._batch.labelled_rows)


class Objective:
    """Adds losses and metrics to a built-in model. A term named "loss" takes the place of the cross-entropy."""

    terms: ClassVar[Mapping[str, Metric]] = {}
    # What an objective with terms may do, unless it says otherwise.
    reads_padding = True  # the hidden states after a sample's last label, which experts must then compute
    needs_head_in_backward = True  # for the gradients of `log_probs` or `log_sum_exp`

    def sums(self, outputs: HeadOutputs, batch: MicroBatch) -> dict[str, Tensor]:
        """Returns each term's sum over the local tokens, as a scalar."""
        return {}

    def block_outputs(self, outputs: HeadOutputs, batch: MicroBatch) -> BlockOutputs:
        """Returns the result of the model's last block."""
        cross_entropy = () if LOSS in self.terms else outputs.fused_loss()
        return *cross_entropy, self.sums(outputs, batch)


class OutputLayer(nn.Module):
    """The vocabulary-parallel head with its objective. For a batch without labels it gives logits."""

    def __init__(
        self, table: LogicalTensor, objective: Objective, group: TensorParallelGroup, softcap: float | None = None
    ) -> None:
        super().__init__()
        self.head, self.objective = VocabParallelHead(table, group, softcap=softcap), objective
        self.head.backward_reads_weights = bool(objective.terms) and objective.needs_head_in_backward
        self.sum_over_sample = AllReduce.over_sample(group)

    def forward(self, hidden: Tensor, batch: MicroBatch, tokens: int) -> BlockOutputs:
        if "scored_rows" in batch.tensors:
            return (self.head.label_scores(hidden, tokens, batch["scored_rows"], batch["scored_labels"]),)
        if "labels" not in batch.tensors:
            return (self.head.logits(hidden, tokens, batch.tensors.get("last_rows")),)
        return self.objective.block_outputs(HeadOutputs(self, hidden, batch), batch)
