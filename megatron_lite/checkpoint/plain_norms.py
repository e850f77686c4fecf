"""Rewrites norms of 1 + w as plain ones, for a model that no Hugging Face family can hold otherwise."""

from collections.abc import Set
from dataclasses import dataclass, replace

from torch import Tensor

from megatron_lite.checkpoint.stored_model import StoredModel
from megatron_lite.checkpoint.stored_tensors import StoredTensors
from megatron_lite.layers.norm import LayerNorm, RMSNorm
from megatron_lite.models.registry import family_named
from megatron_lite.sharding.parameters import Slice


@dataclass(frozen=True)
class _WithOneAdded(StoredTensors):
    source: StoredTensors
    norms: Set[str]

    def read_into(self, out: Tensor, part: Slice) -> None:
        if part.tensor.name in self.norms:
            whole = self.source.read(part.tensor.name) + 1  # in fp32, so that it is rounded only once
            out.copy_(whole[part.box.within(part.tensor.whole().box)])
        else:
            self.source.read_into(out, part)


def with_plain_norms(stored: StoredModel) -> StoredModel:
    """Returns the same function with `norm_zero_centered` off."""
    modules = family_named(stored.record.family).stored_model(stored.record.config).unsplit().modules()
    norms = {
        module.shardings["weight"].name
        for module in modules
        if isinstance(module, RMSNorm | LayerNorm) and module.zero_centered
    }
    record = replace(stored.record, config={**stored.record.config, "norm_zero_centered": False})
    weights = stored.weights
    return replace(stored, record=record, merged=_WithOneAdded(weights.folder, weights.tensors, weights, norms))
