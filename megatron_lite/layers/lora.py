"""Freezes a block and adds low-rank adapters to its parallel linear layers, from outside.

An adapter is two projections. The one on the layer's split side is a parallel layer itself, and every rank holds the
other, so what the ranks exchange for an adapter is only as wide as its rank.
"""

from dataclasses import replace

from torch import Tensor, nn

from megatron_lite.config.lora import LoraConfig
from megatron_lite.sharding.freezing import freeze
from megatron_lite.sharding.parameters import LogicalTensor, declared_parameters
from megatron_lite.tensor_parallel.embedding import TRAINED_ROWS, VocabParallelTable
from megatron_lite.tensor_parallel.linear import (
    ColumnParallelLinear,
    LocalLinear,
    Projection,
    ReplicatedLinear,
    RowParallelLinear,
)
from megatron_lite.utils.errors import require

DOWN, UP = ".lora_A", ".lora_B"


def add_adapters(config: LoraConfig, block: nn.Module) -> None:
    freeze(block)
    for parent in list(block.modules()):
        if isinstance(parent, VocabParallelTable) and (name := parent.shardings["weight"].name) in config.trained_rows:
            parent.train_rows_from(config.trained_rows[name])
        for name, child in list(parent.named_children()):
            if isinstance(child, ColumnParallelLinear):
                setattr(parent, name, _AdaptedColumn(child, config))
            elif isinstance(child, RowParallelLinear) and config.adapts(child.projection.name):
                setattr(parent, name, _Adapted(child, RowParallelLinear, config))
            elif type(child) is LocalLinear and config.adapts(child.projection.name):  # so not a router's
                setattr(parent, name, _Adapted(child, ReplicatedLinear, config))


def adapter_tensors(blocks: nn.Module, config: LoraConfig) -> dict[str, LogicalTensor]:
    """Adds adapters to an unsplit model, and returns the tensors of those that `config` asks for."""
    add_adapters(replace(config, lora_targets=()), blocks)
    trained = [sharding.slices[0].tensor for _, _, sharding in declared_parameters(blocks) if not sharding.is_frozen]
    rows = {tensor.name: tensor for tensor in trained if tensor.name.endswith(TRAINED_ROWS)}
    tensors = {tensor: tensor.name.rpartition(".lora_")[0] for tensor in trained if tensor.name not in rows}
    for target in config.lora_targets:
        require(
            any(map(replace(config, lora_targets=(target,)).adapts, tensors.values())),
            f"--lora-targets {target} is no projection of this model. "
            f"These are: {', '.join(dict.fromkeys(name.rpartition('.')[2] for name in tensors.values()))}.",
        )
    return rows | {tensor.name: tensor for tensor, projection in tensors.items() if config.adapts(projection)}


class _AdaptedColumn(nn.Module):
    def __init__(self, base: ColumnParallelLinear, config: LoraConfig) -> None:
        super().__init__()
        # Like attention's, this dropout draws from the kernels' generator, which is seeded for each block and rank.
        self.base, self.config, self.dropout = base, config, nn.Dropout(config.lora_dropout)
        self.numbers = [number for number, each in enumerate(base.projections) if config.adapts(each.name)]
        halves = [_halves(base.projections[number], config) for number in self.numbers]
        self.down = nn.ModuleList(ReplicatedLinear(down, base.group) for down, _ in halves)
        self.up = nn.ModuleList(ColumnParallelLinear([up], base.group) for _, up in halves)

    def forward(self, hidden: Tensor, tokens: int) -> list[Tensor]:
        outputs = self.base(hidden, tokens)
        for number, down, up in zip(self.numbers, self.down, self.up, strict=True):
            (change,) = up(down(self.dropout(hidden)) * self.config.scale, tokens)
            outputs[number] = outputs[number] + change
        return outputs


class _Adapted(nn.Module):
    """A layer with one projection, whose result is for the local tokens."""

    def __init__(
        self,
        base: RowParallelLinear | LocalLinear,
        down_class: type[RowParallelLinear | ReplicatedLinear],
        config: LoraConfig,
    ) -> None:
        super().__init__()
        self.base, self.config, self.dropout = base, config, nn.Dropout(config.lora_dropout)
        down, up = _halves(base.projection, config)
        self.down, self.up = down_class(down, base.group), ReplicatedLinear(up, base.group)

    def forward(self, inputs: Tensor) -> Tensor:
        # Not torch.add's alpha, which Inductor drops when it fuses the sum with the matmul.
        return self.base(inputs) + self.up(self.down(self.dropout(inputs)) * self.config.scale)


def _halves(projection: Projection, config: LoraConfig) -> tuple[Projection, Projection]:
    """Returns an adapter's two projections. The first has the variance of PEFT's, and the second starts at zero."""
    name, std = projection.name, (3 * projection.in_features) ** -0.5
    return (
        replace(projection, name=name + DOWN, out_features=config.lora_rank, init_std=std, bias=False),
        replace(projection, name=name + UP, in_features=config.lora_rank, init_std=0.0, bias=False),
    )
