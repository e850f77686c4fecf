"""Dropout whose mask for a token is the same under every layout. `site` tells a block's uses apart."""

import torch.nn.functional as F
from torch import Tensor

from megatron_lite.kernels.dropout import dropout, hash32
from megatron_lite.layers.micro_batch import MicroBatch
from megatron_lite.tensor_parallel.group import TensorParallelGroup


def token_keys(batch: MicroBatch, side: str, site: int) -> Tensor:
    """Returns a dropout key for each token of `batch.sequences[side]`."""
    assert batch.dropout_keys is not None
    sequences = batch.sequences[side]
    return hash32(batch.dropout_keys + site)[sequences.samples] + sequences.token_indices


def keys_by_rank(batch: MicroBatch, side: str, site: int, group: TensorParallelGroup) -> Tensor:
    """Returns the tokens' keys as [ranks that hold different tokens, local tokens]."""
    keys = token_keys(batch, side, site)
    local = group.local_tokens(keys.shape[0])
    return F.pad(keys, (0, group.gathered_tokens(local) - keys.shape[0])).view(-1, local)


def hidden_dropout(
    hidden: Tensor, rate: float, site: int, batch: MicroBatch, group: TensorParallelGroup, side: str = "tokens"
) -> Tensor:
    """Applies dropout to the residual stream, [local tokens, hidden]."""
    if rate == 0 or batch.dropout_keys is None:
        return hidden
    return dropout(hidden, rate, group.local_part(token_keys(batch, side, site)))
