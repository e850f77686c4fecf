"""Dropout whose mask for a token is the same under every layout. `site` tells a block's uses apart."""

import torch.nn.functional as F
from torch import Tensor

from megatron_lite.distributed.random import dropout, scramble
from megatron_lite.models.blocks import MicroBatch
from megatron_lite.tensor_parallel.group import TensorParallelGroup


def token_keys(batch: MicroBatch, side: str, site: int) -> Tensor:
    """[tokens] of `batch.sequences[side]`."""
    assert batch.dropout_keys is not None
    sequences = batch.sequences[side]
    return scramble(batch.dropout_keys + site)[sequences.samples] + sequences.places


def keys_by_rank(batch: MicroBatch, side: str, site: int, group: TensorParallelGroup) -> Tensor:
    """[ranks that hold different rows, held rows]."""
    keys = token_keys(batch, side, site)
    held = group.held_rows(keys.shape[0])
    return F.pad(keys, (0, group.gathered_rows(held) - keys.shape[0])).view(-1, held)


def hidden_dropout(
    hidden: Tensor, rate: float, site: int, batch: MicroBatch, group: TensorParallelGroup, side: str = "tokens"
) -> Tensor:
    """On the residual stream, [held rows, hidden]."""
    if rate == 0 or batch.dropout_keys is None:
        return hidden
    return dropout(hidden, rate, keys_by_rank(batch, side, site, group)[group.index * group.sequence_parallel])
