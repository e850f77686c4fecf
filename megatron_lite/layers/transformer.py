"""The blocks of a decoder-only transformer: its embedding, its layers and its head."""

import torch
from torch import Tensor, nn

from megatron_lite.config.decoder import DecoderConfig
from megatron_lite.layers.dropout import hidden_dropout
from megatron_lite.layers.micro_batch import BlockOutputs, MicroBatch
from megatron_lite.layers.mixture_of_experts import MixtureOfExperts
from megatron_lite.layers.objective import OutputLayer
from megatron_lite.sharding.parameters import LogicalTensor
from megatron_lite.tensor_parallel.embedding import VocabParallelEmbedding
from megatron_lite.tensor_parallel.group import TensorParallelGroup


class TransformerLayer(nn.Module):
    """A residual layer. Recomputation finds its parts by the names `attention` and `mlp`."""

    def __init__(
        self,
        attention_norm: nn.Module,
        attention: nn.Module,
        mlp_norm: nn.Module,
        mlp: nn.Module,
        dropout_rate: float,
        group: TensorParallelGroup,
        *,
        output_norms: tuple[nn.Module, nn.Module] | None = None,
        multiplier: float = 1.0,
        is_parallel: bool = False,
    ) -> None:
        """The norms and the multiplier act on what the two parts add. If it `is_parallel`, both read its input."""
        super().__init__()
        self.output_norms = nn.ModuleList(output_norms or ())
        self.multiplier, self.is_parallel = multiplier, is_parallel
        self.attention_norm, self.attention = attention_norm, attention
        self.mlp_norm, self.mlp = mlp_norm, mlp
        self.has_experts = isinstance(mlp, MixtureOfExperts)
        self.dropout_rate, self.group = dropout_rate, group

    def forward(self, batch: MicroBatch, hidden: Tensor) -> BlockOutputs:
        """Takes and returns [local tokens, hidden]."""
        attended = self._added(hidden, self.attention(self.attention_norm(hidden), batch), batch, 0)
        change, sums = self.feed_forward(self.mlp_norm(hidden if self.is_parallel else attended), batch)
        hidden = self._added(attended, change, batch, 1)
        return (hidden, sums) if sums else (hidden,)

    def feed_forward(self, hidden: Tensor, batch: MicroBatch) -> tuple[Tensor, dict[str, Tensor]]:
        """Applies the MLP or the experts. The layer must return the sums, which hold the router's losses."""
        return self.mlp(hidden, batch) if self.has_experts else (self.mlp(hidden), {})

    def dropout(self, hidden: Tensor, batch: MicroBatch, site: int) -> Tensor:
        """Applies the hidden dropout. Each use in a layer has a `site` of its own."""
        return hidden_dropout(hidden, self.dropout_rate, site, batch, self.group)

    def _added(self, hidden: Tensor, change: Tensor, batch: MicroBatch, site: int) -> Tensor:
        if self.output_norms:
            change = self.output_norms[site](change)
        if self.multiplier != 1:
            change = change * self.multiplier
        return hidden + self.dropout(change, batch, site)


class EmbeddingBlock(nn.Module):
    def __init__(
        self, table: LogicalTensor, positions: LogicalTensor | None, config: DecoderConfig, group: TensorParallelGroup
    ) -> None:
        super().__init__()
        self.table = VocabParallelEmbedding(table, group)
        self.positions = VocabParallelEmbedding(positions, group) if positions else None
        if self.positions is not None:
            self.positions.table_of = "positions"
        self.multiplier, self.dropout_rate, self.group = (
            config.embedding_multiplier,
            config.embedding_dropout_rate,
            group,
        )

    def forward(self, batch: MicroBatch) -> BlockOutputs:
        tokens = batch["tokens"]
        hidden = self.table(tokens)
        if self.multiplier != 1:
            hidden = hidden * self.multiplier
        if self.positions is not None:
            in_order = torch.arange(tokens.shape[1], device=tokens.device).expand_as(tokens)
            hidden = hidden + self.positions(batch.tensors.get("positions", in_order))
        return (hidden_dropout(hidden, self.dropout_rate, 0, batch, self.group),)


class HeadBlock(nn.Module):
    def __init__(self, norm: nn.Module, output: OutputLayer, logits_scaling: float) -> None:
        super().__init__()
        self.norm, self.output, self.logits_scaling = norm, output, logits_scaling

    def forward(self, batch: MicroBatch, hidden: Tensor) -> BlockOutputs:
        hidden = self.norm(hidden)
        if self.logits_scaling != 1:  # the same as dividing the logits, which are far more
            hidden = hidden / self.logits_scaling
        return self.output(hidden, batch, batch["tokens"].numel())
