"""Losses and metrics as named sums, and the output layer that computes a model's objective."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, Literal

from torch import Tensor, nn

from megatron_lite.data.samples import IGNORED_LABEL
from megatron_lite.layers.micro_batch import BlockOutputs, MicroBatch
from megatron_lite.sharding.parameters import LogicalTensor
from megatron_lite.tensor_parallel.group import TensorParallelGroup
from megatron_lite.tensor_parallel.head import VocabParallelHead
from megatron_lite.utils.errors import require

LOSS, ACCURACY = "loss", "accuracy"
TOKENS_PER_EXPERT = "tokens_per_expert"  # a router's counts, which a block returns among its sums
COUNTED = ("label", "sample", "token")  # a sample's tokens end with its last label


@dataclass(frozen=True, kw_only=True)
class Metric:
    """A sum over the global batch, which is logged after division by the count of its labels, samples or tokens."""

    per: Literal["label", "sample", "token"] = "label"

    def __post_init__(self) -> None:
        require(self.per in COUNTED, f"per is {self.per!r}, but must be one of {', '.join(COUNTED)}.")


@dataclass(frozen=True, kw_only=True)
class Loss(Metric):
    """A metric whose mean, times `weight`, is added to what training minimises."""

    weight: float = 1.0


class HeadOutputs:
    """What the output layer knows of this rank's local tokens. Each attribute has a row for each of them."""

    def __init__(self, head: VocabParallelHead, hidden: Tensor, labels: Tensor) -> None:
        self.hidden = hidden  # the layer's input
        self._head, self._labels = head, labels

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

    @cached_property
    def _scores(self) -> tuple[Tensor, Tensor]:
        return self._head.token_scores(self.hidden, self._labels)


class Objective:
    """Adds losses and metrics to a built-in model. A term named "loss" takes the place of the cross-entropy."""

    terms: ClassVar[Mapping[str, Metric]] = {}

    def sums(self, outputs: HeadOutputs, batch: MicroBatch) -> dict[str, Tensor]:
        """Returns each term's sum over the local tokens, as a scalar."""
        return {}


class OutputLayer(nn.Module):
    """The vocabulary-parallel head with its objective. For a batch without labels it gives logits."""

    def __init__(
        self, table: LogicalTensor, objective: Objective, group: TensorParallelGroup, softcap: float | None = None
    ) -> None:
        super().__init__()
        self.head, self.objective = VocabParallelHead(table, group, softcap=softcap), objective
        self.head.backward_reads_weights = bool(objective.terms)

    def forward(self, hidden: Tensor, batch: MicroBatch, tokens: int) -> BlockOutputs:
        if "scored_rows" in batch.tensors:
            return (self.head.label_scores(hidden, tokens, batch["scored_rows"], batch["scored_labels"]),)
        if "labels" not in batch.tensors:
            return (self.head.logits(hidden, tokens, batch.tensors.get("last_rows")),)
        labels = batch["labels"]
        cross_entropy = () if LOSS in self.objective.terms else self.head(hidden, labels, batch.token_weight)
        return *cross_entropy, self.objective.sums(HeadOutputs(self.head, hidden, labels), batch)
