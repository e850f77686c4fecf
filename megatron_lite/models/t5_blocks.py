"""T5's blocks. Under fp16 the residual stream is fp32, as trained T5s take it far beyond 65,504."""

from collections.abc import Callable
from functools import partial

import torch.nn.functional as F
from torch import Tensor, nn

from megatron_lite.config.t5 import T5Config
from megatron_lite.distributed.random import dropout
from megatron_lite.models.blocks import MicroBatch
from megatron_lite.models.dropout import hidden_dropout, keys_by_rank
from megatron_lite.models.t5_attention import DECODER, ENCODER, CrossAttention, SelfAttention
from megatron_lite.tensor_parallel.embedding import VocabParallelEmbedding
from megatron_lite.tensor_parallel.group import TensorParallelGroup
from megatron_lite.tensor_parallel.head import VocabParallelHead
from megatron_lite.tensor_parallel.linear import ColumnParallelLinear, Projection, RowParallelLinear, wide_type
from megatron_lite.tensor_parallel.norm import RMSNorm
from megatron_lite.tensor_parallel.sharding import LogicalTensor
from megatron_lite.tensor_parallel.splits import aligned_share

EMBEDDING, OUTPUT_LAYER = "shared.weight", "lm_head.weight"
_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_new": partial(F.gelu, approximate="tanh"),
    "silu": F.silu,
}
# A layer's uses of dropout.
_SELF_SCORES, _SELF_OUTPUT, _CROSS_SCORES, _CROSS_OUTPUT, _MLP_INSIDE, _MLP_OUTPUT = range(6)


class MLP(nn.Module):
    def __init__(self, name: str, config: T5Config, group: TensorParallelGroup) -> None:
        super().__init__()
        hidden, width = config.hidden_size, config.ffn_hidden_size
        self.group, self.activation, self.dropout = group, _ACTIVATIONS[config.activation], config.hidden_dropout
        self.first_channel = aligned_share(width, group.size, group.index).start
        inward = ("wi_0", "wi_1") if config.gated_mlp else ("wi",)
        self.up = ColumnParallelLinear([Projection(f"{name}.{n}", hidden, width, hidden**-0.5) for n in inward], group)
        self.down = RowParallelLinear(Projection(f"{name}.wo", width, hidden, width**-0.5), group)

    def forward(self, hidden: Tensor, dropout_keys: Tensor | None = None) -> Tensor:
        """Any rows will do, as each is treated alone. The keys are [held rows, ranks], and so can be cut alike."""
        gate, *linear = self.up(hidden, self.group.gathered_rows(hidden.shape[0]))
        inner = self.activation(gate).to(wide_type(gate.dtype))
        if linear:
            inner = inner * linear[0]
        if dropout_keys is not None:
            inner = dropout(inner, self.dropout, dropout_keys.t().flatten(), self.first_channel)
        return self.down(inner)


class _Block(nn.Module):
    def __init__(self, side: str, config: T5Config, group: TensorParallelGroup) -> None:
        super().__init__()
        self.side, self.config, self.group = side, config, group

    def new_norm(self, name: str) -> RMSNorm:
        return RMSNorm(name, self.config.hidden_size, self.config.norm_epsilon, self.group)

    def drop(self, hidden: Tensor, batch: MicroBatch, site: int = 0) -> Tensor:
        return hidden_dropout(hidden, self.config.hidden_dropout, site, batch, self.group, self.side)


class Layer(_Block):
    def __init__(self, side: str, index: int, config: T5Config, group: TensorParallelGroup) -> None:
        super().__init__(side, config, group)
        name = f"{side}.block.{index}.layer"
        self.attention_norm = self.new_norm(f"{name}.0.layer_norm")
        self.attention = SelfAttention(f"{name}.0.SelfAttention", side, config, _SELF_SCORES, group)
        if side == DECODER:
            self.cross_norm = self.new_norm(f"{name}.1.layer_norm")
            self.cross_attention = CrossAttention(f"{name}.1.EncDecAttention", config, _CROSS_SCORES, group)
        mlp = f"{name}.{2 if side == DECODER else 1}"
        self.mlp_norm, self.mlp = self.new_norm(f"{mlp}.layer_norm"), MLP(f"{mlp}.DenseReluDense", config, group)
        self.is_last = side == DECODER and index == config.decoder_num_layers - 1

    def forward(self, batch: MicroBatch, hidden: Tensor, memory: Tensor | None = None) -> tuple[Tensor, ...]:
        """[held rows, hidden]. The decoder's layers hand the encoder's output, `memory`, on to each other."""
        hidden = hidden + self.drop(self.attention(self.attention_norm(hidden), batch), batch, _SELF_OUTPUT)
        if self.side == DECODER:
            attended = self.cross_attention(self.cross_norm(hidden), batch, memory)
            hidden = hidden + self.drop(attended, batch, _CROSS_OUTPUT)
        drops = self.config.hidden_dropout and batch.dropout_keys is not None
        keys = [keys_by_rank(batch, self.side, _MLP_INSIDE, self.group).t()] if drops else []
        hidden = hidden + self.drop(self.mlp(self.mlp_norm(hidden), *keys), batch, _MLP_OUTPUT)
        return (hidden,) if memory is None or self.is_last else (hidden, memory)


class Embedding(_Block):
    def __init__(self, side: str, config: T5Config, group: TensorParallelGroup) -> None:
        super().__init__(side, config, group)
        self.table = VocabParallelEmbedding(_table(EMBEDDING, config), group)

    def forward(self, batch: MicroBatch, *memory: Tensor) -> tuple[Tensor, ...]:
        rows = self.table(batch[self.side])
        return self.drop(rows.to(wide_type(rows.dtype)), batch), *memory


class EncoderEnd(_Block):
    def __init__(self, config: T5Config, group: TensorParallelGroup) -> None:
        super().__init__(ENCODER, config, group)
        self.norm = self.new_norm("encoder.final_layer_norm")

    def forward(self, batch: MicroBatch, hidden: Tensor) -> tuple[Tensor]:
        return (self.drop(self.norm(hidden).to(hidden.dtype), batch),)


class Head(_Block):
    def __init__(self, config: T5Config, group: TensorParallelGroup) -> None:
        super().__init__(DECODER, config, group)
        self.norm = self.new_norm("decoder.final_layer_norm")
        self.output = VocabParallelHead(_table(EMBEDDING if config.tie_embeddings else OUTPUT_LAYER, config), group)

    def forward(self, batch: MicroBatch, hidden: Tensor) -> tuple[Tensor, ...]:
        hidden = self.drop(self.norm(hidden), batch)
        if self.config.scale_outputs:
            hidden = hidden * self.config.hidden_size**-0.5
        if "labels" not in batch.tensors:
            return (self.output.logits(hidden, batch.sequences[DECODER].tokens),)
        return self.output(hidden, batch["labels"], batch.token_weight)


def _table(name: str, config: T5Config) -> LogicalTensor:
    """As a head it starts so that the logits have a variance of 1."""
    is_unscaled_head = (name == OUTPUT_LAYER or config.tie_embeddings) and not config.scale_outputs
    std = config.hidden_size**-0.5 if is_unscaled_head else 1.0
    return LogicalTensor(name, (config.vocab_size, config.hidden_size), init_std=std)
