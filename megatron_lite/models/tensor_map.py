"""How a family's files hold our logical tensors. One description serves import and export."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Fused:
    """Several of our projections whose rows the files hold in one. It serves their weights and their biases."""

    name: str  # the end of the fused module's name, as if it were ours: "self_attn.qkv_proj"
    parts: tuple[str, ...]  # the ends of ours, in order: ("self_attn.q_proj", ...)
    groups: int = 1  # each part's rows are cut into this many runs, and the parts take turns


@dataclass(frozen=True)
class TensorMap:
    """The steps from our tensors to those of the files, in order. All patterns are regular expressions."""

    fused: Sequence[Fused] = ()
    transposed: Sequence[str] = ()  # patterns of the matrices that the files hold as [in, out]
    stacks_experts: bool = False  # `experts.N.X.weight` become `experts.X`, and their biases `experts.X_bias`
    renamed: Mapping[str, str] = field(default_factory=dict)  # patterns, and what the files have instead
    aliases: Mapping[str, str] = field(default_factory=dict)  # patterns in other files' names, and their usual form
    carried: Sequence[str] = ()  # patterns of the files' tensors that are not trained, and that an export copies
