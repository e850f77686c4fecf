"""What a parameter holds, in terms of the unsplit model.

This one record drives initialisation, loading, saving, the sums over replicas and the gradient norm.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass
from typing import Literal, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from megatron_lite.sharding.boxes import Box
from megatron_lite.sharding.main_grad import MainGrad
from megatron_lite.utils.errors import UserError, require

# The states of a logical tensor, beside those that the optimizer names.
WEIGHT, FROZEN, GRADIENT = "weight", "frozen", "gradient"
STATISTICS = "statistics"  # of buffers that a resume needs, and that are no part of the model


@dataclass(frozen=True)
class LogicalTensor:
    """A tensor of the unsplit model under its Hugging Face name, neither fused nor padded."""

    name: str
    shape: tuple[int, ...]
    init_mean: float = 0.0
    init_std: float = 0.0

    def whole(self) -> "Slice":
        return Slice(self, Box.whole(self.shape))

    def slice(self, dim: int, span: range) -> "Slice":
        return Slice(self, Box.whole(self.shape).narrow(dim, span))


@dataclass(frozen=True)
class Slice:
    """A box of a logical tensor."""

    tensor: LogicalTensor
    box: Box


class TensorSource(Protocol):
    """Anything that weights can come from: a seed, Hugging Face files, a checkpoint."""

    def read_into(self, out: Tensor, part: Slice) -> None: ...


class ExpertShard(NamedTuple):
    """The experts whose matrices a parameter stacks."""

    local: range
    total: int


@dataclass(frozen=True)
class SavedBuffer:
    """A small fp32 tensor without a gradient, which all ranks of a stage hold whole and keep alike."""

    tensor: LogicalTensor
    state_name: str  # WEIGHT, FROZEN or STATISTICS


@dataclass(frozen=True)
class Sharding:
    """A parameter is its slices, stacked along dimension 0. Blocks that declare equal shardings share a parameter."""

    slices: tuple[Slice, ...]
    holders: range  # the tensor-parallel ranks that hold replicas of these slices
    partial: bool  # each replica's gradient is a partial sum; otherwise each has all of it
    _: KW_ONLY
    is_frozen: bool = False  # it then has no gradient, no main parameter and no optimizer state
    experts: ExpertShard | None = None  # if given, EP and not TP decides who holds replicas

    @property
    def name(self) -> str:
        return self.slices[0].tensor.name

    @property
    def shape(self) -> tuple[int, ...]:
        return (sum(part.box.shape[0] for part in self.slices), *self.slices[0].box.shape[1:])

    @property
    def numel(self) -> int:
        return sum(part.box.numel for part in self.slices)

    def flat_range(self, start: int, stop: int) -> Iterator[Slice]:
        """Yields the slices that make up elements `start` to `stop` of the flattened parameter."""
        for part in self.slices:
            for box in part.box.flat_range(max(start, 0), min(stop, part.box.numel)):
                yield Slice(part.tensor, box)
            start, stop = start - part.box.numel, stop - part.box.numel


class ShardedModule(nn.Module):
    """A module that describes its parameters. They have no memory until an engine binds them."""

    backward_reads_weights = True  # if not, ZeRO-3 need not gather them again
    table_of: Literal["tokens", "positions"] | None = None  # if its matrix has a row for each, and is no projection

    def __init__(self) -> None:
        super().__init__()
        self.shardings: dict[str, Sharding] = {}
        self.main_grads: dict[str, MainGrad] = {}
        self.saved_buffers: dict[str, SavedBuffer] = {}

    def declare(self, attribute: str, sharding: Sharding) -> None:
        self.shardings[attribute] = sharding
        self.bind(attribute, nn.Parameter(torch.empty(sharding.shape, device="meta")), MainGrad())

    def declare_buffer(self, attribute: str, tensor: LogicalTensor, state_name: str) -> None:
        self.saved_buffers[attribute] = SavedBuffer(tensor, state_name)
        self.register_buffer(attribute, torch.full(tensor.shape, tensor.init_mean))

    def bind(self, attribute: str, parameter: nn.Parameter, main_grad: MainGrad) -> None:
        self.register_parameter(attribute, parameter)
        self.main_grads[attribute] = main_grad


def declared_parameters(root: nn.Module) -> Iterator[tuple[ShardedModule, str, Sharding]]:
    """Yields each parameter's module, attribute and sharding."""
    for path, module in root.named_modules():
        for attribute, _ in module.named_parameters(recurse=False):
            if not isinstance(module, ShardedModule) or attribute not in module.shardings:
                raise UserError(f"Parameter {path}.{attribute} has no sharding. Create it with ShardedModule.declare.")
            yield module, attribute, module.shardings[attribute]


def declared_buffers(root: nn.Module) -> Iterator[tuple[ShardedModule, str, SavedBuffer]]:
    """Yields the module, the attribute and the description of each buffer that checkpoints hold."""
    for module in root.modules():
        if isinstance(module, ShardedModule):
            yield from ((module, attribute, buffer) for attribute, buffer in module.saved_buffers.items())


def logical_tensors(root: nn.Module) -> dict[str, LogicalTensor]:
    """Returns the tensors that an unsplit model declares, by name. Checkpoints need each element stored just once."""
    slices: dict[str, list[Slice]] = defaultdict(list)
    for sharding in dict.fromkeys(sharding for _, _, sharding in declared_parameters(root)):
        for part in sharding.slices:
            slices[part.tensor.name].append(part)
    for name, parts in slices.items():
        tensors = list(dict.fromkeys(part.tensor for part in parts))
        require(
            len(tensors) == 1,
            f"The tensor {name} is declared both as {tensors[0]} and as {tensors[-1]}. To share it, declare it alike. "
            "Otherwise give each its own name.",
        )
        require(
            tensors[0].whole().box.is_tiled_by([part.box for part in parts]),
            f"The parameters that hold {name} do not cover it exactly once. To share it, give them equal shardings.",
        )
    buffers = [buffer.tensor for _, _, buffer in declared_buffers(root) if buffer.state_name != STATISTICS]
    return {name: parts[0].tensor for name, parts in slices.items()} | {tensor.name: tensor for tensor in buffers}
