"""A norm whose weight every tensor-parallel rank holds."""

from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor

from megatron_lite.sharding.parameters import LogicalTensor, ShardedModule, Sharding
from megatron_lite.tensor_parallel.group import TensorParallelGroup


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
