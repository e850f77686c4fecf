"""The blocks of a decoder-only transformer: its embedding, its layers and its head."""

from torch import Tensor, nn

from megatron_lite.layers.dropout import hidden_dropout
from megatron_lite.layers.micro_batch import BlockOutputs, MicroBatch
from megatron_lite.layers.mixture_of_experts import MixtureOfExperts
from megatron_lite.layers.objective import OutputLayer
from megatron_lite.sharding.parameters import LogicalTensor
from megatron_lite.tensor_parallel.embedding import VocabParallelEmbedding
from megatron_lite.tensor_parallel.group import TensorParallelGroup


class TransformerLayer(nn.Module):
    """A pre-norm layer. Recomputation finds its parts by the names `attention` and `mlp`."""

    def __init__(
        self,
        attention_norm: nn.Module,
        attention: nn.Module,
        mlp_norm: nn.Module,
        mlp: nn.Module,
        dropout_rate: float,
        group: TensorParallelGroup,
    ) -> None:
        super().__init__()
        self.attention_norm, self.attention = attention_norm, attention
        self.mlp_norm, self.mlp = mlp_norm, mlp
        self.has_experts = isinstance(mlp, MixtureOfExperts)
        self.dropout_rate, self.group = dropout_rate, group

    def forward(self, batch: MicroBatch, hidden: Tensor) -> BlockOutputs:
        """Takes and returns [local tokens, hidden]."""
        hidden = hidden + self.dropout(self.attention(self.attention_norm(hidden), batch), batch, 0)
        change, sums = self.feed_forward(self.mlp_norm(hidden), batch)
        hidden = hidden + self.dropout(change, batch, 1)
        return (hidden, sums) if sums else (hidden,)

    def feed_forward(self, hidden: Tensor, batch: MicroBatch) -> tuple[Tensor, dict[str, Tensor]]:
        """Applies the MLP or the experts. The layer must return the sums, which hold the router's losses."""
        return self.mlp(hidden, batch) if self.has_experts else (self.mlp(hidden), {})

    def dropout(self, hidden: Tensor, batch: MicroBatch, site: int) -> Tensor:
        """Applies the hidden dropout. Each use in a layer has a `site` of its own."""
        return hidden_dropout(hidden, self.dropout_rate, site, batch, self.group)


class EmbeddingBlock(nn.Module):
    def __init__(self, table: LogicalTensor, group: TensorParallelGroup) -> None:
        super().__init__()
        self.table = VocabParallelEmbedding(table, group)

    def forward(self, batch: MicroBatch) -> BlockOutputs:
        return (self.table(batch["tokens"]),)


class HeadBlock(nn.Module):
    def __init__(self, norm: nn.Module, output: OutputLayer) -> None:
        super().__init__()
        self.norm, self.output = norm, output

    def forward(self, batch: MicroBatch, hidden: Tensor) -> BlockOutputs:
        return self.output(self.norm(hidden), batch, batch["tokens"].numel())
