"""A stored model with a larger vocabulary. Each new row of its embedding and its head is the mean of the old ones.

A new token's logit is then the mean of the old logits, so it takes at most an average token's probability.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from megatron_lite.checkpoint.stored_model import ModelRecord, StoredModel
from megatron_lite.checkpoint.stored_tensors import StoredTensor, StoredTensors, runs_of_rows
from megatron_lite.models.registry import family_named
from megatron_lite.sharding.boxes import Box
from megatron_lite.sharding.parameters import LogicalTensor, Slice


@dataclass(frozen=True)
class _GrownTensors(StoredTensors):
    source: StoredTensors
    old_tables: Mapping[str, LogicalTensor]
    _means: dict[str, Tensor] = field(default_factory=dict)

    def read_into(self, out: Tensor, part: Slice) -> None:
        table = self.old_tables.get(part.tensor.name)
        if table is None:
            return self.source.read_into(out, part)
        old = part.box.overlap(table.whole().box)
        old_rows = old.shape[0] if old else 0
        if old:
            self.source.read_into(out[:old_rows], Slice(table, old))
        if old_rows < len(out):
            out[old_rows:] = self._mean(table)[part.box.starts[1] : part.box.stops[1]].to(out)
        return None

    def _mean(self, table: LogicalTensor) -> Tensor:
        """Sums on one thread and in a fixed order, so that every rank of every layout gets the same bits."""
        if table.name not in self._means:
            total = np.zeros(table.shape[1])
            for run in runs_of_rows(Box.whole(table.shape)):
                rows = self.source.read(table.name, range(run.starts[0], run.stops[0]))
                total += rows.numpy().sum(0, dtype=np.float64)
            self._means[table.name] = torch.from_numpy(total / table.shape[0]).float()
        return self._means[table.name]


def table_names(record: ModelRecord) -> tuple[str, ...]:
    """Returns the names of the tensors that have a row for each token."""
    model = family_named(record.family).model
    return (model.embedding_name,) if record.config["tie_embeddings"] else (model.embedding_name, model.head_name)


def grown(stored: StoredModel, vocab_size: int) -> StoredModel:
    """Returns the model with that many tokens, or `stored` itself if it has as many."""
    record, source = stored.record, stored.weights
    if vocab_size <= record.config["vocab_size"]:
        return stored
    if source.tensors:  # a dry run needs none
        source.require_match(family_named(record.family).stored_model(record.config).logical_tensors())
        tables = {name: LogicalTensor(name, source.tensors[name].shape) for name in table_names(record)}
        shapes = {name: StoredTensor((vocab_size, table.shape[1]), ()) for name, table in tables.items()}
        stored = stored.with_weights(_GrownTensors(source.folder, {**source.tensors, **shapes}, source, tables))
    return replace(stored, record=replace(record, config={**record.config, "vocab_size": vocab_size}))
