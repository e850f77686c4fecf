"""Applies a `TensorMap` lazily, both ways: our tensors as read from the files', and theirs as read from ours."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from megatron_lite.checkpoint.stored_tensors import StoredTensor, StoredTensors, runs_of_rows
from megatron_lite.models.family import Family
from megatron_lite.models.huggingface_wrappers import TEXT_PREFIXES
from megatron_lite.models.tensor_map import FileTensor, Part, Shape, TensorMap, matches, substituted
from megatron_lite.sharding.boxes import Box
from megatron_lite.sharding.parameters import LogicalTensor, Slice
from megatron_lite.utils.errors import require


@dataclass(frozen=True)
class PartOfFileTensor(StoredTensor):
    """One of our tensors, which a file holds fused with others, transposed or stacked."""

    source: StoredTensor
    form: FileTensor
    part: Part
    expert: int

    def read_box(self, box: Box) -> Iterator[tuple[Box, Tensor]]:
        # The rows of the other parts that lie between ours are read too.
        for some in runs_of_rows(box, self.part.period / self.part.run):
            yield some, self._read(some)

    def _read(self, box: Box) -> Tensor:
        rows = self.part.file_rows(range(box.starts[0], box.stops[0]))
        first, count = int(rows[0]), int(rows[-1] - rows[0]) + 1
        starts, shape = (first, *box.starts[1:]), (count, *box.shape[1:])
        if self.form.is_transposed:
            starts, shape = starts[::-1], shape[::-1]
        span = Box((self.expert, *starts), (1, *shape)) if self.form.is_stacked else Box(starts, shape)
        values = self.source.values(span).reshape(shape)
        values = values.T if self.form.is_transposed else values
        return values if count == len(rows) else values[rows - first]


@dataclass(frozen=True)
class FileTensors(StoredTensors):
    """The tensors of Hugging Face's files, put together from ours."""

    ours: StoredTensors
    forms: Mapping[str, FileTensor]

    @staticmethod
    def of(ours: StoredTensors, forms: Mapping[str, FileTensor]) -> "FileTensors":
        shapes = {name: StoredTensor(form.shape, ()) for name, form in forms.items()}
        return FileTensors(ours.folder, shapes, ours, forms)

    def read_into(self, out: Tensor, part: Slice) -> None:
        form, box = self.forms[part.tensor.name], part.box
        if not form.is_stacked:
            return self._fill(out, box, form.parts[0], form.is_transposed)
        for matrix, parts in zip(out, form.parts[box.starts[0] : box.stops[0]], strict=True):
            self._fill(matrix, Box(box.starts[1:], box.shape[1:]), parts, form.is_transposed)
        return None

    def _fill(self, out: Tensor, box: Box, parts: tuple[Part, ...], is_transposed: bool) -> None:
        if is_transposed:
            out, box = out.T, Box(box.starts[::-1], box.shape[::-1])
        for part in parts:
            rows = part.file_rows() - box.starts[0]
            first, stop = torch.searchsorted(rows, torch.tensor([0, box.shape[0]])).tolist()
            if first == stop:
                continue
            rows = rows[first:stop]
            wanted = Slice(
                LogicalTensor(part.name, part.shape), Box((first, *box.starts[1:]), (len(rows), *box.shape[1:]))
            )
            if rows[-1] - rows[0] + 1 == len(rows):
                self.ours.read_into(out[int(rows[0]) : int(rows[-1]) + 1], wanted)
            else:
                self.ours.read_into(values := out.new_empty(wanted.box.shape), wanted)
                out[rows] = values


class FileNames:
    """Finds what each tensor of a family's files holds, under any of the names that it may have there."""

    def __init__(self, family: Family, options: Mapping[str, object]) -> None:
        untied = {**options, "tie_embeddings": False}  # the files may hold a head in any case
        self.tensor_map: TensorMap = family.tensor_map(family.stored_config(untied))
        self._ours = shapes_of(family.stored_model(untied).logical_tensors())
        self._forms = self.tensor_map.file_tensors(self._ours)

    def usual_name(self, name: str) -> str:
        for replacements in (self.tensor_map.aliases, TEXT_PREFIXES):
            name = name if name in self._forms else substituted(replacements, name)
        return name

    def is_carried(self, name: str) -> bool:
        return matches(self.tensor_map.carried, self.usual_name(name))

    def form(self, name: str) -> FileTensor | None:
        name = self.usual_name(name)
        if name in self._forms:
            return self._forms[name]
        if name in self._ours:  # transformers 5 has our names in memory for some families that its files rename
            return FileTensor.plain(name, self._ours[name])
        return self._other_experts.get(name) if ".experts." in name else None

    @cached_property
    def _other_experts(self) -> dict[str, FileTensor]:
        return self.tensor_map.other_forms_of_experts(self._ours)

    def in_fp32(self) -> set[str]:
        """Returns our names of the tensors that an export does not round."""
        forms = (form for name, form in self._forms.items() if matches(self.tensor_map.in_fp32, name))
        return {part.name for form in forms for parts in form.parts for part in parts}

    def in_our_names(self, tensors: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
        """Returns our tensors in the files'. One that the model has no place for keeps its name, for the error."""
        found: dict[str, StoredTensor] = {}
        for stored_name, stored in tensors.items():
            form = self.form(stored_name)
            for name, tensor in parts_of(stored_name, stored, form) if form else [(stored_name, stored)]:
                require(name not in found, f"The weight files hold {name} twice, once as {stored_name}.")
                found[name] = tensor
        return found


def parts_of(name: str, stored: StoredTensor, form: FileTensor) -> list[tuple[str, StoredTensor]]:
    """Returns our tensors that one of the files' holds, each with its name."""
    if form.is_plain:
        return [(form.parts[0][0].name, stored)]
    require(
        stored.shape == form.shape,
        f"{name} in the weight files has the shape {list(stored.shape)}, but the settings give {list(form.shape)}.",
    )
    return [
        (part.name, PartOfFileTensor(part.shape, (), stored, form, part, expert))
        for expert, parts in enumerate(form.parts)
        for part in parts
    ]


def shapes_of(tensors: Mapping[str, LogicalTensor | StoredTensor]) -> dict[str, Shape]:
    return {name: tensor.shape for name, tensor in tensors.items()}
