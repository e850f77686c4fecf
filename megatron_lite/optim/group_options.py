"""How each tensor is trained. Neighbouring tensors with equal options share a parameter group."""

from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import NamedTuple

from torch import nn

from megatron_lite.config.optimizer import OptimizerConfig
from megatron_lite.optim.optimizer import MatrixOptimizer, Optimizer, Role
from megatron_lite.sharding.parameters import LogicalTensor, declared_parameters


class GroupOptions(NamedTuple):
    """The fields of `ParamGroup` that follow from a tensor's name and use, and so never from the layout."""

    role: Role
    lr_mult: float
    weight_decay_mult: float | None
    is_whole_matrix: bool
    is_table: bool


def group_options(
    blocks: Iterable[nn.Module], config: OptimizerConfig, optimizer: type[Optimizer]
) -> dict[str, GroupOptions]:
    """Returns the options of each trained tensor of those blocks, by name."""
    uses: dict[LogicalTensor, set[str | None]] = {}
    for block in blocks:
        for module, _, sharding in declared_parameters(block):
            for part in () if sharding.is_frozen else sharding.slices:
                uses.setdefault(part.tensor, set()).add(module.table_of)
    lr_mults, weight_decay_mults = config.multipliers("lr_mult"), config.multipliers("weight_decay_mult")
    options = {}
    for tensor, tables in uses.items():
        lr_mult = _last_match(tensor.name, lr_mults)
        is_projection = len(tensor.shape) == 2 and tables == {None}
        is_excluded = any(fnmatchcase(tensor.name, pattern) for pattern in config.muon_exclude)
        options[tensor.name] = GroupOptions(
            role=_role(tensor, tables),
            lr_mult=1.0 if lr_mult is None else lr_mult,
            weight_decay_mult=_last_match(tensor.name, weight_decay_mults),
            is_whole_matrix=issubclass(optimizer, MatrixOptimizer) and is_projection and not is_excluded,
            is_table=tables != {None},
        )
    return options


def _role(tensor: LogicalTensor, tables: set[str | None]) -> Role:
    if len(tensor.shape) == 1:
        return "vector"
    return "embedding" if "tokens" in tables else "matrix"


def _last_match(name: str, values: Mapping[str, float]) -> float | None:
    return next((values[pattern] for pattern in reversed(list(values)) if fnmatchcase(name, pattern)), None)
