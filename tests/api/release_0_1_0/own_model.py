"""A model of your own, trained and saved under any layout. It learns to count in steps of 3.

python examples/own_model.py --tp 2 --pp 2 --dp 2 --zero-stage 3 --train-iters 60 --lr 1e-2 --save runs/own
"""

from collections.abc import Sequence

import numpy as np
import torch.nn.functional as F
from torch import Tensor, nn

import megatron_lite as ml

VOCABULARY, HIDDEN, HEADS, KV_HEADS, HEAD_SIZE, LAYERS = 50, 32, 6, 2, 8, 3
TABLE = ml.LogicalTensor("table", (VOCABULARY, HIDDEN), init_std=0.1)


class Embedding(nn.Module):
    def __init__(self, group: ml.TensorParallelGroup) -> None:
        super().__init__()
        self.table = ml.VocabParallelEmbedding(TABLE, group)

    def forward(self, batch: ml.MicroBatch) -> tuple[Tensor]:
        return (self.table(batch["tokens"]),)


class Layer(ml.ShardedModule):
    """Causal attention without positions, behind a learned gain."""

    gain: Tensor

    def __init__(self, name: str, group: ml.TensorParallelGroup) -> None:
        super().__init__()
        mine = ml.head_share(HEADS, KV_HEADS, group.size, group.index)

        def inward(part: str, count: int, heads: range, holders: range | None = None) -> ml.Projection:
            channels = range(heads.start * HEAD_SIZE, heads.stop * HEAD_SIZE)
            return ml.Projection(f"{name}.{part}", HIDDEN, count * HEAD_SIZE, 0.1, share=channels, holders=holders)

        query = inward("query", HEADS, mine.query_heads)
        key, value = (inward(part, KV_HEADS, mine.kv_heads, mine.kv_holders) for part in ("key", "value"))
        outward = ml.Projection(f"{name}.output", HEADS * HEAD_SIZE, HIDDEN, 0.1, share=query.share)
        self.norm = ml.RMSNorm(f"{name}.norm", HIDDEN, 1e-5, group)
        self.qkv = ml.ColumnParallelLinear([query, key, value], group)
        self.output = ml.RowParallelLinear(outward, group)
        # A parameter of our own. Every rank holds it; one that sees only some tokens has a term of its gradient.
        gain = ml.LogicalTensor(f"{name}.gain", (HIDDEN,), init_mean=0.5)
        self.declare("gain", ml.Sharding((gain.whole(),), group.everyone, partial=group.sequence_parallel))

    def forward(self, batch: ml.MicroBatch, hidden: Tensor) -> tuple[Tensor]:
        samples, length = batch["tokens"].shape
        projected = self.qkv(self.norm(hidden), samples * length)  # all tokens, and this rank's heads
        query, key, value = (each.view(samples, length, -1, HEAD_SIZE).transpose(1, 2) for each in projected)
        mixed = F.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)
        return (hidden + self.gain * self.output(mixed.transpose(1, 2).reshape(samples * length, -1)),)


class Head(nn.Module):
    def __init__(self, group: ml.TensorParallelGroup) -> None:
        super().__init__()
        self.output = ml.VocabParallelHead(TABLE, group)  # the same table, so tied, on whichever stage

    def forward(self, batch: ml.MicroBatch, hidden: Tensor) -> tuple[Tensor, Tensor]:
        return self.output(hidden, batch["labels"], batch.token_weight)


class OwnModel(ml.Model):
    seq_length = 16

    def blocks(self) -> list[ml.BlockInfo]:
        layers = [ml.BlockInfo(f"layer {index}", ml.Cost(1, 1, 1), is_layer=True) for index in range(LAYERS)]
        return [ml.BlockInfo("embedding", ml.Cost()), *layers, ml.BlockInfo("head", ml.Cost(1))]

    def build_block(self, index: int, group: ml.TensorParallelGroup) -> nn.Module:
        if index == 0:
            return Embedding(group)
        return Layer(f"layers.{index - 1}", group) if index <= LAYERS else Head(group)

    def activation_shapes(
        self, index: int, batch: ml.MicroBatch, group: ml.TensorParallelGroup
    ) -> list[tuple[int, ...]]:
        return [(group.held_rows(batch["tokens"].numel()), HIDDEN)]


class Counting:
    per_epoch = 1000

    def batch(self, positions: Sequence[int]) -> dict[str, np.ndarray]:
        tokens = (np.array(positions)[:, None] + 3 * np.arange(OwnModel.seq_length)) % VOCABULARY
        return {"tokens": tokens, "labels": (tokens + 3) % VOCABULARY}


if __name__ == "__main__":
    ml.train(OwnModel(), Counting())
