"""How a family's files hold our logical tensors. One description serves import and export."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from megatron_lite.utils.errors import require

Shape = tuple[int, ...]

_EXPERT = re.compile(r"(.+\.experts)\.(\d+)\.(\w+)\.(weight|bias)")


@dataclass(frozen=True)
class Fused:
    """Several of our projections whose rows the files hold in one. It serves their weights and their biases."""

    name: str  # the end of the fused module's name, as if it were ours: "self_attn.qkv_proj"
    parts: tuple[str, ...]  # the ends of ours, in order: ("self_attn.q_proj", ...)
    groups: int = 1  # each part's rows are cut into this many runs, and the parts take turns


@dataclass(frozen=True)
class Part:
    """One of our tensors, and the rows of a file's tensor that hold it: `run` rows in each `period`, from `offset`."""

    name: str
    shape: Shape
    offset: int
    run: int
    period: int

    def file_rows(self, rows: range | None = None) -> Tensor:
        """Returns where those rows of ours, or all, lie in the file's tensor. The numbers ascend."""
        ours = torch.arange(self.shape[0]) if rows is None else torch.arange(rows.start, rows.stop)
        return ours // self.run * self.period + self.offset + ours % self.run


@dataclass(frozen=True)
class FileTensor:
    """One tensor of the files, in terms of ours."""

    parts: tuple[tuple[Part, ...], ...]  # for each expert, or else just once, the tensors that it fuses
    is_stacked: bool = False  # a first dimension counts the experts
    is_transposed: bool = False  # the parts' rows run along its last dimension

    @staticmethod
    def plain(name: str, shape: Shape) -> "FileTensor":
        return FileTensor(((Part(name, shape, 0, shape[0], shape[0]),),))

    @property
    def is_plain(self) -> bool:
        """Whether it is just one of our tensors, perhaps under another name."""
        return len(self.parts[0]) == 1 and not (self.is_stacked or self.is_transposed)

    @property
    def shape(self) -> Shape:
        parts = self.parts[0]
        shape = (sum(part.shape[0] for part in parts), *parts[0].shape[1:])
        shape = shape[::-1] if self.is_transposed else shape
        return (len(self.parts), *shape) if self.is_stacked else shape


@dataclass(frozen=True)
class TensorMap:
    """The steps from our tensors to those of the files, in order. All patterns are regular expressions."""

    fused: Sequence[Fused] = ()
    transposed: Sequence[str] = ()  # patterns of the matrices that the files hold as [in, out]
    # `experts.N.X.weight` become `experts.X`, and their biases `experts.X_bias`. Unless `fused` says how, the experts'
    # gate_proj and up_proj first become a gate_up_proj, one after the other.
    stacks_experts: bool = False
    renamed: Mapping[str, str] = field(default_factory=dict)  # patterns, and what the files have instead
    aliases: Mapping[str, str] = field(default_factory=dict)  # patterns in other files' names, and their usual form
    carried: Sequence[str] = ()  # patterns of the files' tensors that are not trained, and that an export copies
    in_fp32: Sequence[str] = (r"\.e_score_correction_bias$",)  # patterns of the files' tensors that are never rounded

    def file_tensors(self, ours: Mapping[str, Shape]) -> dict[str, FileTensor]:
        """Returns, by name, the tensors that the files have for ours."""
        tensors = {name: FileTensor.plain(name, shape) for name, shape in ours.items()}
        for fused in self.fused:
            tensors = _fuse(tensors, fused)
        if self.stacks_experts:
            tensors = _fuse(tensors, Fused("gate_up_proj", ("gate_proj", "up_proj")), only=_EXPERT)
        for name, tensor in tensors.items():
            if matches(self.transposed, name) and len(tensor.shape) == 2:
                tensors[name] = replace(tensor, is_transposed=True)
        if self.stacks_experts:
            tensors = _stack(tensors)
        renamed = {substituted(self.renamed, name): tensor for name, tensor in tensors.items()}
        require(len(renamed) == len(tensors), "The family's `renamed` gives two tensors the same name.")
        return renamed

    def other_forms_of_experts(self, ours: Mapping[str, Shape]) -> dict[str, FileTensor]:
        """Returns the experts as transformers may also save them: stacked or one by one, renamed or not."""
        experts = {name: shape for name, shape in ours.items() if _EXPERT.fullmatch(name)}
        forms = (
            TensorMap(renamed=self.renamed, stacks_experts=not self.stacks_experts),
            TensorMap(stacks_experts=True),
        )
        return {name: tensor for form in forms for name, tensor in form.file_tensors(experts).items()}


def matches(patterns: Iterable[str], name: str) -> bool:
    return any(re.search(pattern, name) for pattern in patterns)


def substituted(replacements: Mapping[str, str], name: str) -> str:
    for pattern, replacement in replacements.items():
        name = re.sub(pattern, replacement, name)
    return name


def _fuse(
    tensors: Mapping[str, FileTensor], fused: Fused, only: re.Pattern[str] | None = None
) -> dict[str, FileTensor]:
    """Returns the tensors with each set of parts fused into one, which takes the place of the first."""
    result, joined = {}, set()
    for name, tensor in tensors.items():
        module, _, kind = name.rpartition(".")
        if f".{module}".endswith(f".{fused.parts[0]}") and (only is None or only.fullmatch(name)):
            prefix = module.removesuffix(fused.parts[0])
            names = [f"{prefix}{part}.{kind}" for part in fused.parts]
            if all(each in tensors for each in names):
                joined.update(names)
                result[f"{prefix}{fused.name}.{kind}"] = _joined({each: tensors[each].shape for each in names}, fused)
                continue
        result[name] = tensor
    return {name: tensor for name, tensor in result.items() if name not in joined}


def _joined(shapes: Mapping[str, Shape], fused: Fused) -> FileTensor:
    period = sum(shape[0] for shape in shapes.values()) // fused.groups
    parts, offset = [], 0
    for name, shape in shapes.items():
        run, rest = divmod(shape[0], fused.groups)
        require(not rest, f"{name} has {shape[0]} rows, which {fused.name} cannot hold in {fused.groups} groups.")
        parts.append(Part(name, shape, offset, run, period))
        offset += run
    return FileTensor((tuple(parts),))


def _stack(tensors: Mapping[str, FileTensor]) -> dict[str, FileTensor]:
    groups: dict[str, dict[int | None, FileTensor]] = {}  # by the expert's number, which other tensors lack
    for name, tensor in tensors.items():
        if match := _EXPERT.fullmatch(name):
            prefix, number, projection, kind = match.groups()
            groups.setdefault(f"{prefix}.{projection}{'_bias' if kind == 'bias' else ''}", {})[int(number)] = tensor
        else:
            groups[name] = {None: tensor}
    return {
        name: group[None]
        if None in group
        else replace(group[0], parts=tuple(group[number].parts[0] for number in range(len(group))), is_stacked=True)
        for name, group in groups.items()
    }
