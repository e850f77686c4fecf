"""Norms of the residual stream, and of queries and keys."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_lite.config.decoder import DecoderConfig
from megatron_lite.sharding.parameters import LogicalTensor, ShardedModule, Sharding
from megatron_lite.tensor_parallel.all_reduce import AllReduce
from megatron_lite.tensor_parallel.group import TensorParallelGroup
from megatron_lite.tensor_parallel.linear import Projection


class RMSNorm(ShardedModule):
    weight: Tensor

    def __init__(
        self,
        name: str,
        width: int,
        epsilon: float,
        group: TensorParallelGroup,
        *,
        per_head: bool = False,
        zero_centered: bool = False,
    ):
        """If it is `zero_centered`, it multiplies by 1 + its weight."""
        super().__init__()
        self.epsilon, self.zero_centered = epsilon, zero_centered
        self.kernel: Callable[..., Tensor] = F.rms_norm
        self.declare("weight", _norm_sharding(f"{name}.weight", width, 0.0 if zero_centered else 1.0, group, per_head))

    def forward(self, hidden: Tensor) -> Tensor:
        """Normalises the last dimension. The result has the weight's dtype, also if the input is wider."""
        hidden, scale = _with_scale(hidden, self.weight, self.zero_centered)
        return self.kernel(hidden, scale.shape, scale, self.epsilon).to(self.weight.dtype)


class LayerNorm(ShardedModule):
    """It has the arguments of `RMSNorm`, and also subtracts the mean and adds a bias."""

    weight: Tensor
    bias: Tensor

    def __init__(
        self, name: str, width: int, epsilon: float, group: TensorParallelGroup, *, per_head: bool, zero_centered: bool
    ) -> None:
        super().__init__()
        self.epsilon, self.zero_centered = epsilon, zero_centered
        self.declare("weight", _norm_sharding(f"{name}.weight", width, 0.0 if zero_centered else 1.0, group, per_head))
        self.declare("bias", _norm_sharding(f"{name}.bias", width, 0.0, group, per_head))

    def forward(self, hidden: Tensor) -> Tensor:
        hidden, scale = _with_scale(hidden, self.weight, self.zero_centered)
        return F.layer_norm(hidden, scale.shape, scale, self.bias.to(scale.dtype), self.epsilon).to(self.weight.dtype)


def configured_norm(
    name: str, config: DecoderConfig, width: int, group: TensorParallelGroup, per_head: bool = False
) -> RMSNorm | LayerNorm:
    norm = LayerNorm if config.normalization == "layernorm" else RMSNorm
    return norm(name, width, config.norm_epsilon, group, per_head=per_head, zero_centered=config.norm_zero_centered)


def _norm_sharding(name: str, width: int, initial: float, group: TensorParallelGroup, per_head: bool) -> Sharding:
    # A rank that sees only some tokens or heads has only a partial sum of the gradient.
    partial = per_head or group.sequence_parallel
    return Sharding((LogicalTensor(name, (width,), init_mean=initial).whole(),), group.all_ranks, partial)


def _with_scale(hidden: Tensor, weight: Tensor, zero_centered: bool) -> tuple[Tensor, Tensor]:
    """Returns a norm's input and its scale in one dtype. 1 + weight is fp32, as bf16 would round the weight away."""
    return (hidden.float(), 1 + weight.float()) if zero_centered else (hidden, weight.to(hidden.dtype))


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
        query, key = (query * query_scale).to(query.dtype), (key * key_scale).to(key.dtype)
        return query * self.query_weight, key * self.key_weight
