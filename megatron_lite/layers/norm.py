"""Norms of the residual stream, and of queries and keys."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_lite.sharding.parameters import LogicalTensor, ShardedModule, Sharding
from megatron_lite.tensor_parallel.all_reduce import AllReduce
from megatron_lite.tensor_parallel.group import TensorParallelGroup
from megatron_lite.tensor_parallel.linear import Projection


class RMSNorm(ShardedModule):
    weight: Tensor

    def __init__(self, name: str, width: int, epsilon: float, group: TensorParallelGroup, *, per_head: bool = False):
        super().__init__()
        self.epsilon = epsilon
        self.kernel: Callable[..., Tensor] = F.rms_norm
        # A rank that sees only some tokens or heads has only a partial sum of the weight's gradient.
        partial = per_head or group.sequence_parallel
        weight = LogicalTensor(f"{name}.weight", (width,), init_mean=1.0)
        self.declare("weight", Sharding((weight.whole(),), group.all_ranks, partial))

    def forward(self, hidden: Tensor) -> Tensor:
        """Normalises the last dimension. The result has the weight's dtype, also if the input is wider."""
        return self.kernel(hidden, self.weight.shape, self.weight.to(hidden.dtype), self.epsilon).to(self.weight.dtype)


class QKNormAcrossHeads(ShardedModule):
    """OLMo's RMSNorm of queries and of keys, each over all heads at once, of which a rank has only some."""

    query_weight: Tensor
    key_weight: Tensor

    def __init__(
        self, name: str, query: Projection, key: Projection, epsilon: float, group: TensorParallelGroup
    ) -> None:
        super().__init__()
        self.epsilon, self.sum_over_heads = epsilon, AllReduce([group])
        # Several ranks may hold one KV head, which must count once.
        self.divisors = query.out_features, key.out_features * len(key.holders or group.this_rank)
        for attribute, norm, projection in (("query_weight", "q_norm", query), ("key_weight", "k_norm", key)):
            weight = LogicalTensor(f"{name}.{norm}.weight", (projection.out_features,), init_mean=1.0)
            local = weight.slice(0, projection.local_channels(projection.out_features, group))
            self.declare(attribute, Sharding((local,), projection.holders or group.this_rank, partial=True))

    def forward(self, query: Tensor, key: Tensor) -> tuple[Tensor, Tensor]:
        """Takes and returns [tokens, this rank's channels]."""
        squares = [
            each.float().square().sum(1, keepdim=True) / divisor
            for each, divisor in zip((query, key), self.divisors, strict=True)
        ]
        query_scale, key_scale = (self.sum_over_heads(torch.stack(squares)) + self.epsilon).rsqrt().unbind()
        return (query * query_scale).to(query.dtype) * self.query_weight, (key * key_scale).to(
            key.dtype
        ) * self.key_weight
