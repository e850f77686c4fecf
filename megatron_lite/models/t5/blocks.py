"""T5's blocks. Under fp16 the residual stream is fp32, as trained T5s take it far beyond 65,504."""

from torch import Tensor, nn

from megatron_lite.config.t5 import T5Config
from megatron_lite.layers.dropout import hidden_dropout, keys_by_rank
from megatron_lite.layers.micro_batch import MicroBatch
from megatron_lite.layers.mlp import ACTIVATIONS, MLP
from megatron_lite.layers.norm import RMSNorm
from megatron_lite.layers.objective import Objective, OutputLayer
from megatron_lite.models.t5.attention import DECODER, ENCODER, CrossAttention, SelfAttention
from megatron_lite.sharding.parameters import LogicalTensor
from megatron_lite.tensor_parallel.embedding import VocabParallelEmbedding
from megatron_lite.tensor_parallel.group import TensorParallelGroup
from megatron_lite.tensor_parallel.linear import Projection, residual_dtype

EMBEDDING, HEAD = "shared.weight", "lm_head.weight"
# A layer's uses of dropout.
_SELF_SCORES, _SELF_OUTPUT, _CROSS_SCORES, _CROSS_OUTPUT, _MLP_INSIDE, _MLP_OUTPUT = range(6)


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
        self.mlp_norm = self.new_norm(f"{mlp}.layer_norm")
        self.mlp = _mlp(f"{mlp}.DenseReluDense", config, group)
        self.is_last = side == DECODER and index == config.decoder_num_layers - 1

    def forward(self, batch: MicroBatch, hidden: Tensor, memory: Tensor | None = None) -> tuple[Tensor, ...]:
        """Takes [local tokens, hidden]. The decoder's layers hand the encoder's output, `memory`, on to each other."""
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
        return self.drop(rows.to(residual_dtype(rows.dtype)), batch), *memory


class EncoderEnd(_Block):
    def __init__(self, config: T5Config, group: TensorParallelGroup) -> None:
        super().__init__(ENCODER, config, group)
        self.norm = self.new_norm("encoder.final_layer_norm")

    def forward(self, batch: MicroBatch, hidden: Tensor) -> tuple[Tensor]:
        return (self.drop(self.norm(hidden).to(hidden.dtype), batch),)


class Head(_Block):
    def __init__(self, config: T5Config, objective: Objective, group: TensorParallelGroup) -> None:
        super().__init__(DECODER, config, group)
        self.norm = self.new_norm("decoder.final_layer_norm")
        self.output = OutputLayer(_table(EMBEDDING if config.tie_embeddings else HEAD, config), objective, group)

    def forward(self, batch: MicroBatch, hidden: Tensor) -> tuple[Tensor, ...]:
        hidden = self.drop(self.norm(hidden), batch)
        if self.config.scale_outputs:
            hidden = hidden * self.config.hidden_size**-0.5
        return self.output(hidden, batch, batch.sequences[DECODER].tokens)


def _mlp(name: str, config: T5Config, group: TensorParallelGroup) -> MLP:
    hidden, width = config.hidden_size, config.ffn_hidden_size
    names = ("wi_0", "wi_1") if config.gated_mlp else ("wi",)
    up = [Projection(f"{name}.{each}", hidden, width, hidden**-0.5) for each in names]
    down = Projection(f"{name}.wo", width, hidden, width**-0.5)
    return MLP(up, down, ACTIVATIONS[config.activation], group, dropout_rate=config.hidden_dropout, overflows_fp16=True)


def _table(name: str, config: T5Config) -> LogicalTensor:
    """Declares the embedding or the head. A head starts so that the logits have a variance of 1."""
    is_unscaled_head = (name == HEAD or config.tie_embeddings) and not config.scale_outputs
    std = config.hidden_size**-0.5 if is_unscaled_head else 1.0
    return LogicalTensor(name, (config.vocab_size, config.hidden_size), init_std=std)
