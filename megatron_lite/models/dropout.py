"""Dropout on the residual stream."""

import torch
from torch import Tensor

from megatron_lite.distributed.random import dropout, scramble
from megatron_lite.models.blocks import MicroBatch
from megatron_lite.tensor_parallel.group import TensorParallelGroup


def hidden_dropout(hidden: Tensor, rate: float, site: int, batch: MicroBatch, group: TensorParallelGroup) -> Tensor:
    """[held rows, hidden]. A token's mask is the same under every layout. `site` tells a block's uses apart."""
    if rate == 0 or batch.dropout_keys is None:
        return hidden
    samples, length = batch["tokens"].shape
    rows = group.first_row(samples * length) + torch.arange(hidden.shape[0], device=hidden.device)
    sample_keys = scramble(batch.dropout_keys + site)[(rows // length).clamp(max=samples - 1)]
    places = batch["places"][rows % length] if "places" in batch.tensors else rows % length
    return dropout(hidden, rate, sample_keys + places)
