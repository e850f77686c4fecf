"""The interface of optimizers: they update flat fp32 tensors, and their state is laid out like those."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import ClassVar, Literal

import torch
from torch import Tensor

from megatron_lite.config.optimizer import OptimizerConfig

Role = Literal["matrix", "embedding", "vector"]
Rates = Mapping[Role, float]  # an update's learning rates


@dataclass
class ParamGroup:
    """This rank's shard of parameters that are treated alike, as one flat tensor."""

    main: Tensor  # the fp32 main parameters
    role: Role  # vectors are norms and biases, and the output layer counts as an embedding
    names: tuple[str, ...]  # of the logical tensors that the group's ranks share out
    weights: Tensor | None = None  # `main` in the compute precision, unless that is fp32
    weight_decay: float = 0.0
    state: dict[str, Tensor] = field(default_factory=dict)
    _: KW_ONLY
    lr_mult: float = 1.0  # it is already in the rate that the optimizer is given
    weight_decay_mult: float | None = None  # it is already in `weight_decay`. None decays all but vectors.
    is_whole_matrix: bool = False  # whether a `MatrixOptimizer` transforms these tensors whole
    is_table: bool = False  # of tokens or of positions, in which a step may use few rows

    def sync_weights(self) -> None:
        if self.weights is not None:
            self.weights.copy_(self.main)


class Optimizer:
    """An element-wise optimizer. A subclass names its state, and defines `step` or the fused `update`."""

    state_names: ClassVar[tuple[str, ...]] = ()  # as checkpoints have them
    options: ClassVar[tuple[str, ...]] = ()  # those of `config` that it reads, apart from weight decay
    continues: ClassVar[tuple[str, ...]] = ()  # other optimizers whose state it can resume from
    depends_on_layout: ClassVar[bool] = False

    def __init__(self, groups: Sequence[ParamGroup], config: OptimizerConfig) -> None:
        self.groups, self.config = groups, config
        self.updates = 0  # made so far
        for group in groups:
            usual = 0.0 if group.role == "vector" else 1.0
            group.weight_decay = config.weight_decay * (
                usual if group.weight_decay_mult is None else group.weight_decay_mult
            )
            group.state = self.new_state(group)

    @classmethod
    def require_installed(cls) -> None:
        """Raises `UserError` if the optimizer needs a package that is missing."""

    @classmethod
    def state_bytes(cls, role: Role) -> float:
        """Returns the size of the state for each parameter, for the planner."""
        return 4 * len(cls.state_names)

    @classmethod
    def state_names_of(cls, is_whole_matrix: bool) -> tuple[str, ...]:
        """Returns those of `state_names` that a tensor has."""
        return cls.state_names

    def new_state(self, group: ParamGroup) -> dict[str, Tensor]:
        return {name: torch.zeros_like(group.main) for name in self.state_names_of(group.is_whole_matrix)}

    def read_state(self, group: ParamGroup, name: str) -> Tensor:
        """Returns a state in fp32. It may be a copy, so a change to it counts only after `write_state`."""
        return group.state[name]

    def write_state(self, group: ParamGroup, name: str, values: Tensor) -> None:
        group.state[name] = values

    def step(self, group: ParamGroup, grad: Tensor, lr: float) -> None:
        """Updates `group.main` and `group.state` in place, from the clipped gradient, which it may overwrite."""
        raise NotImplementedError(f"{type(self).__name__} must define step(group, grad, lr).")

    def update(self, group: ParamGroup, grad: Tensor, lr: float, grad_scale: float) -> None:
        """Scales the gradient, steps, and refreshes the compute weights. A fused kernel can do all in one pass."""
        self.step(group, grad.mul_(grad_scale), lr)
        group.sync_weights()


class MatrixOptimizer(Optimizer):
    """An optimizer that needs the layers' matrices whole, between two element-wise phases on their shards.

    For the groups of such matrices, the engine calls `precondition`, then `transform`, and then `update`, whose `grad`
    is the result and needs no scaling.
    """

    matrix_state_names: ClassVar[tuple[str, ...]] = ()  # those of `state_names` that only these matrices have
    matrix_dtype = torch.float32  # in which they travel and are transformed

    @classmethod
    def state_names_of(cls, is_whole_matrix: bool) -> tuple[str, ...]:
        return tuple(name for name in cls.state_names if (name in cls.matrix_state_names) == is_whole_matrix)

    def precondition(self, group: ParamGroup, grad: Tensor, grad_scale: float) -> None:
        """Overwrites the gradient, which has yet to be scaled, with what `transform` is to see."""
        raise NotImplementedError

    def transform(self, matrices: Tensor) -> None:
        """Overwrites each logical matrix of [count, rows, columns]."""
        raise NotImplementedError


OptimizerFactory = Callable[[Sequence[ParamGroup]], Optimizer]
