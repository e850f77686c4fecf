"""What a parameter holds, in terms of the unsplit model.

This one record drives initialisation, loading, saving, the sums over copies and the gradient norm.
"""

from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass
from typing import Protocol

import torch
from torch import Tensor, nn

from megatron_lite.errors import UserError
from megatron_lite.tensor_parallel.boxes import Box
from megatron_lite.tensor_parallel.gradient_sink import GradientSink

WEIGHT = "weight"  # one kind of state that a logical tensor has; the optimizer's moments are others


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
    tensor: LogicalTensor
    box: Box


class TensorSource(Protocol):
    """Anything that weights can come from: a seed, Hugging Face files, a checkpoint."""

    def read_into(self, out: Tensor, part: Slice) -> None: ...


@dataclass(frozen=True)
class Sharding:
    """A parameter is its slices, stacked along dimension 0. Blocks that declare equal shardings share a parameter."""

    slices: tuple[Slice, ...]
    holders: range  # the members of the tensor-parallel group that hold these same slices
    partial: bool  # each holder's gradient is a term of a sum; otherwise each has all of it
    _: KW_ONLY
    is_frozen: bool = False  # it then has no gradient, no master and no optimizer state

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
        """Elements start to stop of the flattened parameter, in order."""
        for part in self.slices:
            for box in part.box.flat_range(max(start, 0), min(stop, part.box.numel)):
                yield Slice(part.tensor, box)
            start, stop = start - part.box.numel, stop - part.box.numel


class ShardedModule(nn.Module):
    """A module that describes its parameters. They have no memory until an engine binds them."""

    backward_reads_weights = True  # if not, ZeRO-3 need not gather them again

    def __init__(self) -> None:
        super().__init__()
        self.shardings: dict[str, Sharding] = {}
        self.sinks: dict[str, GradientSink] = {}

    def declare(self, attribute: str, sharding: Sharding) -> None:
        self.shardings[attribute] = sharding
        self.bind(attribute, nn.Parameter(torch.empty(sharding.shape, device="meta")), GradientSink())

    def bind(self, attribute: str, parameter: nn.Parameter, sink: GradientSink) -> None:
        self.register_parameter(attribute, parameter)
        self.sinks[attribute] = sink


def declared_parameters(root: nn.Module) -> Iterator[tuple[ShardedModule, str, Sharding]]:
    for path, module in root.named_modules():
        for attribute, _ in module.named_parameters(recurse=False):
            if not isinstance(module, ShardedModule) or attribute not in module.shardings:
                raise UserError(f"Parameter {path}.{attribute} has no sharding. Create it with ShardedModule.declare.")
            yield module, attribute, module.shardings[attribute]
