"""The feed-forward part of a transformer layer."""

from collections.abc import Callable, Sequence
from functools import partial

import torch.nn.functional as F
from torch import Tensor, nn

from megatron_lite.config.decoder import DecoderConfig
from megatron_lite.kernels.dropout import dropout
from megatron_lite.tensor_parallel.group import TensorParallelGroup
from megatron_lite.tensor_parallel.linear import ColumnParallelLinear, Projection, RowParallelLinear, residual_dtype

Activation = Callable[[Tensor], Tensor]
ACTIVATIONS: dict[str, Activation] = {
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_new": partial(F.gelu, approximate="tanh"),
    "silu": F.silu,
    "relu2": lambda hidden: F.relu(hidden).square(),
}


class MLP(nn.Module):
    """With two projections `up` it is gated: the first one's activation multiplies the second."""

    def __init__(
        self,
        up: Sequence[Projection],
        down: Projection,
        activation: Activation,
        group: TensorParallelGroup,
        *,
        dropout_rate: float = 0.0,
        overflows_fp16: bool = False,
    ) -> None:
        super().__init__()
        self.group, self.activation = group, activation
        self.dropout_rate, self.overflows_fp16 = dropout_rate, overflows_fp16
        self.first_channel = down.local_channels(down.in_features, group).start
        self.up = ColumnParallelLinear(up, group)
        self.down = RowParallelLinear(down, group)

    def forward(self, hidden: Tensor, dropout_keys: Tensor | None = None) -> Tensor:
        """Takes any run of local tokens. The keys are [local tokens, ranks], and so can be cut alike."""
        first, *linear = self.up(hidden, self.group.gathered_tokens(hidden.shape[0]))
        inner = self.activation(first)
        if self.overflows_fp16:
            inner = inner.to(residual_dtype(inner.dtype))
        if linear:
            inner = inner * linear[0]
        if dropout_keys is not None:
            inner = dropout(inner, self.dropout_rate, dropout_keys.t().flatten(), self.first_channel)
        return self.down(inner)


def configured_mlp(name: str, config: DecoderConfig, width: int, group: TensorParallelGroup) -> MLP:
    hidden, bias = config.hidden_size, config.mlp_bias
    parts = ("gate", "up") if config.gated_linear_unit else ("up",)
    up = [Projection(f"{name}.{each}_proj", hidden, width, config.init_method_std, bias) for each in parts]
    down = Projection(f"{name}.down_proj", width, hidden, config.output_init_std, bias)
    return MLP(up, down, ACTIVATIONS[config.activation_func], group)
