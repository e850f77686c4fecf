"""What the rest of the library needs to know about a model: it is a list of blocks."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from megatron_lite.tensor_parallel.group import TensorParallelGroup
from megatron_lite.tensor_parallel.sharding import LogicalTensor, declared_parameters


@dataclass(frozen=True)
class MicroBatch:
    """Every block on every stage sees this, so only activations travel between stages."""

    tensors: Mapping[str, Tensor]  # "tokens", "labels", and what `Model.derived_tensors` adds
    token_weight: float = 1.0  # the last block multiplies its summed loss by this
    dropout_keys: Tensor | None = None  # [batch], new for each step, sample and block; None turns dropout off
    kernel_seed: int = 0  # for the dropout inside fused attention

    def __getitem__(self, name: str) -> Tensor:
        return self.tensors[name]


@dataclass(frozen=True)
class Cost:
    """Floating-point operations, or anything else that is proportional to time."""

    forward: float = 0.0
    input_gradient: float = 0.0
    weight_gradient: float = 0.0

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
    The last returns one number: `batch.token_weight` times the sum of its tokens' losses. For a batch without labels
    it returns logits, [tokens, this rank's vocabulary].
    """

    seq_length: int  # the most labels in a sample
    has_dropout = False

    @abstractmethod
    def blocks(self) -> list[BlockInfo]: ...

    @abstractmethod
    def build_block(self, index: int, group: TensorParallelGroup) -> nn.Module: ...

    @abstractmethod
    def activation_shapes(self, index: int, batch: MicroBatch, group: TensorParallelGroup) -> list[tuple[int, ...]]:
        """What block `index` takes. Both sides of a stage boundary work this out, so they need no handshake."""

    def flops_per_token(self) -> float | None:
        """For MFU, by PaLM's count: 6 for each weight in a matmul, plus attention without a discount for its mask."""
        return None

    def usage(self, index: int, recompute: str | None, fused: bool) -> BlockUsage:
        """`fused`: element-wise operations are compiled, and keep no intermediate results."""
        raise NotImplementedError(f"{type(self).__name__} does not describe its memory, so it cannot be planned for.")

    def describe(self) -> str:
        return type(self).__name__

    def derived_tensors(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """What all blocks need alike, such as rotary tables, computed once for a micro-batch."""
        return {}

    def check_tensor_parallel(self, ranks: int) -> None:  # noqa: B027 (optional)
        """Raises `UserError` if the model cannot be split that many ways."""

    def logical_tensors(self) -> dict[str, LogicalTensor]:
        with torch.device("meta"):
            blocks = nn.ModuleList(
                self.build_block(index, TensorParallelGroup()) for index in range(len(self.blocks()))
            )
        parts = (part for _, _, sharding in declared_parameters(blocks) for part in sharding.slices)
        return {part.tensor.name: part.tensor for part in parts}
