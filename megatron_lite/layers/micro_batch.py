"""The micro-batch that every block of a model is given."""

from collections.abc import Iterator, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import torch
from torch import Tensor

from megatron_lite.layers.kv_cache import KVCache
from megatron_lite.layers.varlen import VarlenBatch
from megatron_lite.tensor_parallel.soft_targets import TeacherOutputs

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
    labelled_rows: Tensor | None = None  # the tokens that have a label, and a few more; the head skips all others
    teacher: "MicroBatch | None" = None  # in distillation, the same samples as the teacher takes them
    teacher_outputs: TeacherOutputs | None = None  # on the last stage, what the teacher has made of them

    def __getitem__(self, name: str) -> Tensor:
        return self.tensors[name]

    def samples_of_tokens(self) -> tuple[int, Tensor]:
        """Returns the number of samples, and which of them each of the flattened tokens belongs to."""
        if "sample_numbers" in self.tensors:  # a row has several, or a preference pair has two rows
            return self["sample_sizes"].shape[0], self["sample_numbers"].flatten()
        samples, length = self["tokens"].shape
        return samples, torch.arange(samples * length, device=self["tokens"].device) // length

    def length_dims(self) -> Iterator[tuple[Tensor, int]]:
        """Yields each tensor with the dimension that follows the samples' lengths."""
        of_sequences = [
            each for rows in self.sequences.values() for each in (rows.samples, rows.token_indices, rows.is_real)
        ]
        for tensor in (*self.tensors.values(), *of_sequences):
            yield tensor, 1 if tensor.ndim == 2 else 0
        if self.dropout_keys is not None and "sample_numbers" in self.tensors:  # rows hold more or fewer samples
            yield self.dropout_keys, 0
