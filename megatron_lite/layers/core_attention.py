"""Causal attention on heads that are already projected and rotated."""

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_lite.config.decoder import DecoderConfig
from megatron_lite.context_parallel.ring import RingAttention
from megatron_lite.distributed.mesh import Group
from megatron_lite.kernels.attention import attend, causal_attention
from megatron_lite.kernels.capped_attention import capped
from megatron_lite.layers.micro_batch import MicroBatch
from megatron_lite.sharding.parameters import LogicalTensor, ShardedModule, Sharding
from megatron_lite.tensor_parallel.group import TensorParallelGroup


class CoreAttention(ShardedModule):
    """Chooses the kernel for this rank's heads. Under context parallelism the keys and values pass round a ring."""

    sinks: Tensor | None  # a score for each head, which takes its part of the softmax and has no value

    def __init__(self, name: str, config: DecoderConfig, index: int, heads: range, group: TensorParallelGroup) -> None:
        """`index` is the layer's, and `heads` are this rank's query heads."""
        super().__init__()
        self.window, self.softcap = config.window(index), config.attention_softcap
        self.dropout, self.scale = config.attention_dropout, config.softmax_scale
        self.over_ring = RingAttention(group.mesh.cp, self.window, self.softcap)
        self.in_tiles = RingAttention(Group(), self.window, self.softcap)
        self.is_split = group.mesh.cp.size > 1
        if config.attention_sinks:
            sinks = LogicalTensor(f"{name}.sinks", (config.num_attention_heads,), init_std=config.init_method_std)
            self.declare("sinks", Sharding((sinks.slice(0, heads),), group.this_rank, partial=True))
        else:
            self.sinks = None

    def forward(self, query: Tensor, key: Tensor, value: Tensor, batch: MicroBatch) -> Tensor:
        """Takes and returns [batch, sequence, heads, head size]. Values may have a head size of their own."""
        query_size, value_size = query.shape[-1], value.shape[-1]
        size = max(query_size, value_size)
        if self.scale or size > query_size:  # all kernels multiply the scores by size ^ -0.5
            query = query * ((self.scale or query_size**-0.5) * size**0.5)
        if query_size == value_size:
            return self._attend(query, key, value, batch)
        # FlashAttention takes one head size. The zeros change no score.
        query, key, value = (F.pad(each, (0, size - each.shape[-1])) for each in (query, key, value))
        return self._attend(query, key, value, batch)[..., :value_size]

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, batch: MicroBatch) -> Tensor:
        if batch.cache is not None:
            key, value = batch.cache.extend(self, key, value)
            if "distances" in batch.tensors:  # not the prompts themselves, which never see the padding to their right
                return self._for_new_token(query, key, value, batch["distances"])
        elif self.is_split or "documents" in batch.tensors:
            return self.over_ring(query, key, value, batch.tensors.get("documents"), sinks=self.sinks)
        if self.softcap or self.sinks is not None or (self.window and self.window < query.shape[1]):
            return self.in_tiles(query, key, value, None, sinks=self.sinks)
        return causal_attention(query, key, value, 0.0 if batch.dropout_keys is None else self.dropout)

    def _for_new_token(self, query: Tensor, key: Tensor, value: Tensor, distances: Tensor) -> Tensor:
        """Attends from one new token. `distances` [rows, keys] are to it, and negative for a prompt's padding."""
        is_seen = ((distances >= 0) & (distances < (self.window or key.shape[1])))[:, None, None]
        # The queries of a KV head attend as the rows of one matrix, so that no kernel copies the cache for each.
        grouped = query.view(len(query), key.shape[2], -1, query.shape[-1])  # [rows, KV heads, group, head size]
        if not self.softcap and self.sinks is None:
            return attend(grouped.transpose(1, 2), key, value, is_seen, 0.0).transpose(1, 2).reshape(query.shape)
        scores = (grouped @ key.permute(0, 2, 3, 1)).float() * query.shape[-1] ** -0.5
        scores = (capped(scores, self.softcap) if self.softcap else scores).masked_fill(~is_seen, -torch.inf)
        lse = scores.logsumexp(-1, keepdim=True)
        if self.sinks is not None:
            lse = torch.logaddexp(lse, self.sinks.view(key.shape[2], -1, 1))
        return ((scores - lse).exp().to(value.dtype) @ value.transpose(1, 2)).view(query.shape)
