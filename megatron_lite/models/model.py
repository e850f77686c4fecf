"""What the rest of the library needs to know about a model: it is a list of blocks."""

from abc import ABC, abstractmethod
from collections.abc import Mapping

import numpy as np
import torch
from torch import nn

from megatron_lite.config.layout import LayoutConfig
from megatron_lite.distributed.device import to_device
from megatron_lite.layers.kv_cache import KVCache
from megatron_lite.layers.micro_batch import MicroBatch
from megatron_lite.layers.objective import Metric
from megatron_lite.models.costs import BlockInfo, BlockUsage
from megatron_lite.sharding.parameters import LogicalTensor, logical_tensors
from megatron_lite.tensor_parallel.group import TensorParallelGroup


class Model(ABC):
    """A recipe for blocks, which holds no weights. A pipeline stage builds only its own blocks.

    A block is called as `block(batch, *activations)` and returns a tuple of activations. The first block gets none.
    The last returns what `VocabParallelHead` does, or for a batch without labels the logits. Any block may end its
    tuple with a dict that has sums of the model's `loss_terms` over the local tokens.
    """

    seq_length: int  # the most tokens in a sample; of an encoder and a decoder, in its source
    has_dropout = False
    has_attention_dropout = False  # whose masks follow the layout
    has_experts = False
    needs_last_load = False  # whether its routers' loss rests on the experts' load in the last step
    supports_context_parallel = False
    teacher: "Model | None" = None  # a frozen model whose stages run beside this one's, for distillation

    @abstractmethod
    def blocks(self) -> list[BlockInfo]: ...

    @abstractmethod
    def build_block(self, index: int, group: TensorParallelGroup) -> nn.Module: ...

    @abstractmethod
    def activation_shapes(self, index: int, batch: MicroBatch, group: TensorParallelGroup) -> list[tuple[int, ...]]:
        """Returns the shapes that a block takes. Both sides of a stage boundary ask, so they need no handshake."""

    def loss_terms(self) -> Mapping[str, Metric]:
        """Declares the named sums that blocks return, so that ranks without those blocks know them too."""
        return {}

    def flops_per_token(self) -> float | None:
        """Counts FLOPs as PaLM's MFU does: 6 for each weight in a matmul, and attention without its mask's discount."""
        return None

    def usage(self, index: int, recompute: str | None, fused: bool) -> BlockUsage:
        """Describes a block's memory and traffic. If `fused`, element-wise operations keep no intermediate results."""
        raise NotImplementedError(f"{type(self).__name__} does not describe its memory, so it cannot be planned for.")

    def describe(self) -> str:
        return type(self).__name__

    def activation_type(self, dtype: torch.dtype) -> torch.dtype:
        """Returns the dtype of what passes between blocks, if the weights have `dtype`."""
        return dtype

    def micro_batch(self, arrays: Mapping[str, np.ndarray], device: torch.device) -> MicroBatch:
        """Moves samples to the device. A model may add what all its blocks need alike, such as rotary tables."""
        return MicroBatch({name: to_device(array, device) for name, array in arrays.items()})

    def generation_batch(self, cache: KVCache) -> MicroBatch:
        """Makes the micro-batch whose pass gives the logits of each row's next token."""
        raise NotImplementedError(f"{type(self).__name__} cannot generate.")

    def check_layout(self, layout: LayoutConfig) -> None:  # noqa: B027 (optional)
        """Raises `UserError` if the model cannot be split like that."""

    def without_choices(self) -> "Model":
        """Returns the model with every token sent to every expert, so that no rounding can flip a choice."""
        return self

    def unsplit(self) -> nn.ModuleList:
        """Builds all blocks for one rank, without memory."""
        group = TensorParallelGroup()
        with torch.device("meta"):
            return nn.ModuleList(self.build_block(index, group) for index in range(len(self.blocks())))

    def logical_tensors(self) -> dict[str, LogicalTensor]:
        return logical_tensors(self.unsplit())
