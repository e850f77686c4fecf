"""A model of your own, trained and saved under any layout. It learns to count in steps of 3.

python examples/own_model.py --tp 2 --pp 2 --dp 2 --zero-stage 3 --train-iters 60 --lr 1e-2 --save runs/own
"""

from collections.abc import Sequence

import numpy as np
import torch.nn.functional as F
from torch import Tensor, nn

import megatron_lite as ml

VOCABULARY, HIDDEN, CHANNELS, LAYERS = 50, 32, 70, 3
TABLE = ml.LogicalTensor("table", (VOCABULARY, HIDDEN), init_std=0.1)


class Embedding(nn.Module):
    def __init__(self, group: ml.TensorParallelGroup) -> None:
        super().__init__()
        self.table = ml.VocabParallelEmbedding(TABLE, group)

    def forward(self, batch: ml.MicroBatch) -> tuple[Tensor]:
        return (self.table(batch["tokens"]),)


class Layer(ml.ShardedModule):
    """A gated unit with a running mean over the sequence in place of attention."""

    gain: Tensor

    def __init__(self, name: str, group: ml.TensorParallelGroup) -> None:
        super().__init__()
        self.norm = ml.RMSNorm(f"{name}.norm", HIDDEN, 1e-5, group)
        inward = [ml.Projection(f"{name}.{each}", HIDDEN, CHANNELS, init_std=0.1) for each in ("gate", "value")]
        self.up = ml.ColumnParallelLinear(inward, group)
        self.down = ml.RowParallelLinear(ml.Projection(f"{name}.down", CHANNELS, HIDDEN, init_std=0.1), group)
        # A parameter of our own. Every rank holds it; one that sees only some tokens has a term of its gradient.
        gain = ml.LogicalTensor(f"{name}.gain", (HIDDEN,), init_mean=0.5)
        self.declare("gain", ml.Sharding((gain.whole(),), group.everyone, partial=group.sequence_parallel))

    def forward(self, batch: ml.MicroBatch, hidden: Tensor) -> tuple[Tensor]:
        samples, length = batch["tokens"].shape
        gate, value = self.up(self.norm(hidden), samples * length)  # all tokens, and this rank's channels
        mean = value.view(samples, length, -1).cumsum(1).flatten(0, 1) / length
        return (hidden + self.gain * self.down(F.silu(gate) * (value + mean)),)


class Head(nn.Module):
    def __init__(self, group: ml.TensorParallelGroup) -> None:
        super().__init__()
        self.output = ml.VocabParallelHead(TABLE, group)  # the same table, so tied, on whichever stage

    def forward(self, batch: ml.MicroBatch, hidden: Tensor) -> tuple[Tensor, Tensor]:
        return self.output(hidden, batch["labels"], batch.token_weight)


class Mixer(ml.Model):
    seq_length = 16

    def blocks(self) -> list[ml.BlockInfo]:
        layers = [ml.BlockInfo(f"layer {index}", ml.Cost(1, 1, 1), is_layer=True) for index in range(LAYERS)]
        return [ml.BlockInfo("embedding", ml.Cost()), *layers, ml.BlockInfo("head", ml.Cost(1))]

    def build_block(self, index: int, group: ml.TensorParallelGroup, ring: ml.Group) -> nn.Module:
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
        tokens = (np.array(positions)[:, None] + 3 * np.arange(Mixer.seq_length)) % VOCABULARY
        return {"tokens": tokens, "labels": (tokens + 3) % VOCABULARY}


if __name__ == "__main__":
    ml.train(Mixer(), Counting())
