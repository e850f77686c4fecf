"""What the rest of the library needs to know about a model: it is a list of blocks."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import KW_ONLY, dataclass, field

import numpy as np
import torch
from torch import Tensor, nn

from megatron_lite.config.layout import LayoutConfig
from megatron_lite.distributed.device import to_device
from megatron_lite.distributed.groups import Group
from megatron_lite.errors import require
from megatron_lite.models.kv_cache import KVCache
from megatron_lite.models.sequences import Sequences
from megatron_lite.tensor_parallel.group import TensorParallelGroup
from megatron_lite.tensor_parallel.sharding import LogicalTensor, declared_parameters


@dataclass(frozen=True)
class MicroBatch:
    """Every block on every stage sees this, so only activations travel between stages."""

    tensors: Mapping[str, Tensor]  # "tokens", "labels", and whatever else `Model.micro_batch` makes of the data
    token_weight: float = 1.0  # the last block multiplies its summed loss by this
    _: KW_ONLY
    dropout_keys: Tensor | None = None  # [batch], new for each step, sample and block; None turns dropout off
    kernel_seed: int = 0  # for the dropout inside fused attention
    sequences: Mapping[str, Sequences] = field(default_factory=dict)  # which rows of the activations are whose
    lengths_vary: bool = False  # other micro-batches of the run have other shapes
    cache: KVCache | None = None  # while generating
    first_block: int = 0  # earlier ones are passed over, as an encoder is after the first generated token

    def __getitem__(self, name: str) -> Tensor:
        return self.tensors[name]

    def length_dims(self) -> Iterator[tuple[Tensor, int]]:
        """Each tensor with the dimension that follows the samples' lengths: 1 in [batch, length], and otherwise 0."""
        of_sequences = [each for rows in self.sequences.values() for each in (rows.samples, rows.places, rows.is_real)]
        for tensor in (*self.tensors.values(), *of_sequences):
            yield tensor, 1 if tensor.ndim == 2 else 0


@dataclass(frozen=True)
class Cost:
    """Floating-point operations, or anything else that is proportional to time."""

    forward: float = 0.0
    input_gradient: float = 0.0
    weight_gradient: float = 0.0

    @staticmethod
    def of_layer(matmuls: float, scores: float, elements: float) -> "Cost":
        """From the forward pass's operations in linear layers and in attention, and the size of its activations."""
        # Time, not arithmetic: attention runs at half a matmul's rate, and memory bounds the element-wise parts.
        return Cost(matmuls + 2 * scores + 100 * elements, matmuls + 5 * scores + 200 * elements, matmuls)

    @staticmethod
    def of_head(tokens: int, hidden_size: int, vocab_size: int) -> "Cost":
        return Cost(forward=6 * tokens * hidden_size * vocab_size)  # it computes its gradients as it goes

    @property
    def total(self) -> float:
        return self.forward + self.input_gradient + self.weight_gradient

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(
            self.forward + other.forward,
            self.input_gradient + other.input_gradient,
            self.weight_gradient + other.weight_gradient,
        )


@dataclass(frozen=True)
class Footprint:
    """Activations of one sample, in elements, by how tensor parallelism divides them."""

    split: float = 0.0  # by heads or channels
    stream: float = 0.0  # by tokens, under sequence parallelism only
    whole: float = 0.0


@dataclass(frozen=True)
class BlockUsage:
    """What the planner needs to know of a block, for one sample."""

    kept: Footprint = Footprint()
    kept_for_weights: Footprint = Footprint()
    recomputed: float = 0.0  # the share of the forward pass that runs twice
    exchanged: float = 0.0  # elements that a forward pass sums over the tensor-parallel ranks
    passed_round: float = 0.0  # keys and values, which a ring passes from rank to rank
    output: float = 0.0  # elements handed to the next block
    logits: tuple[int, int] = (0, 0)  # tokens and vocabulary


@dataclass(frozen=True)
class BlockInfo:
    name: str
    cost: Cost  # for one sample
    is_layer: bool = False  # layers are compiled and recomputed whole, and --pipeline-layers counts them


class Model(ABC):
    """A recipe for blocks, which holds no weights. A stage builds only its own blocks.

    A block is called as `block(batch, *activations)` and returns a tuple of activations. The first block gets none.
    The last returns `batch.token_weight` times the sum of its tokens' losses, and may add the count of labels that it
    predicted. For a batch without labels it returns logits, [tokens, this rank's vocabulary].
    """

    seq_length: int  # the most tokens in a sample; of an encoder and a decoder, in its source
    has_dropout = False

    @abstractmethod
    def blocks(self) -> list[BlockInfo]: ...

    @abstractmethod
    def build_block(self, index: int, group: TensorParallelGroup) -> nn.Module: ...

    @abstractmethod
    def activation_shapes(self, index: int, batch: MicroBatch, group: TensorParallelGroup) -> list[tuple[int, ...]]:
        """What block `index` takes. Both sides of a stage boundary work this out, so they need no handshake."""

    def across(self, ring: Group) -> "Model":
        """The recipe for blocks whose samples are split over these ranks."""
        require(ring.size == 1, f"{type(self).__name__} does not support context parallelism. Drop --cp {ring.size}.")
        return self

    def flops_per_token(self) -> float | None:
        """For MFU, by PaLM's count: 6 for each weight in a matmul, plus attention without a discount for its mask."""
        return None

    def usage(self, index: int, recompute: str | None, fused: bool) -> BlockUsage:
        """`fused`: element-wise operations are compiled, and keep no intermediate results."""
        raise NotImplementedError(f"{type(self).__name__} does not describe its memory, so it cannot be planned for.")

    def describe(self) -> str:
        return type(self).__name__

    def activation_type(self, dtype: torch.dtype) -> torch.dtype:
        """Of what passes between blocks, if the weights have `dtype`."""
        return dtype

    def micro_batch(self, arrays: Mapping[str, np.ndarray], device: torch.device) -> MicroBatch:
        """Moves samples to the device. A model may add what all its blocks need alike, such as rotary tables."""
        return MicroBatch({name: to_device(array, device) for name, array in arrays.items()})

    def generation_batch(self, cache: KVCache) -> MicroBatch:
        """For the pass that gives the logits of each row's next token."""
        raise NotImplementedError(f"{type(self).__name__} cannot generate.")

    def check_layout(self, layout: LayoutConfig) -> None:
        """Raises `UserError` if the model cannot be split like that."""
        self.across(Group(tuple(range(layout.cp))))  # the ranks would refuse too, but later

    def unsplit(self) -> nn.ModuleList:
        """All blocks, without memory."""
        with torch.device("meta"):
            return nn.ModuleList(self.build_block(i, TensorParallelGroup()) for i in range(len(self.blocks())))

    def logical_tensors(self) -> dict[str, LogicalTensor]:
        parts = (part for _, _, sharding in declared_parameters(self.unsplit()) for part in sharding.slices)
        return {part.tensor.name: part.tensor for part in parts}
