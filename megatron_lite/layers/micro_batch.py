"""The micro-batch that every block of a model is given."""

from collections.abc import Iterator, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from torch import Tensor

from megatron_lite.layers.kv_cache import KVCache
from megatron_lite.layers.varlen import VarlenBatch

# A block's activations, and perhaps last a dict of named sums.
BlockOutputs = tuple[Any, ...]


@dataclass(frozen=True)
class MicroBatch:
    """Every block on every stage sees the micro-batch, so only activations travel between stages."""

    tensors: Mapping[str, Tensor]  # "tokens", "labels", and whatever else `Model.micro_batch` makes of the data
    token_weight: float = 1.0  # the head multiplies its summed cross-entropy by this
    _: KW_ONLY
    dropout_keys: Tensor | None = None  # [batch], new for each step, sample and block; None turns dropout off
    kernel_seed: int = 0  # for the dropout inside fused attention
    sequences: Mapping[str, VarlenBatch] = field(default_factory=dict)  # which sample each row of activations is of
    lengths_vary: bool = False  # other micro-batches of the run have other shapes
    cache: KVCache | None = None  # while generating
    first_block: int = 0  # earlier ones are passed over, as an encoder is after the first generated token

    def __getitem__(self, name: str) -> Tensor:
        return self.tensors[name]

    def length_dims(self) -> Iterator[tuple[Tensor, int]]:
        """Yields each tensor with the dimension that follows the samples' lengths."""
        of_sequences = [
            each for rows in self.sequences.values() for each in (rows.samples, rows.token_indices, rows.is_real)
        ]
        for tensor in (*self.tensors.values(), *of_sequences):
            yield tensor, 1 if tensor.ndim == 2 else 0
