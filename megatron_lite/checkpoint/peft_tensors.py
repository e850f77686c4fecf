"""LoRA adapters between PEFT's modules, which may fuse several projections, and our projections.

PEFT's A is [rank, in] and its B [out, rank], also where the model's own weight is transposed.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from megatron_lite.checkpoint.huggingface_tensors import parts_of
from megatron_lite.checkpoint.peft_config import TENSOR_PREFIX
from megatron_lite.checkpoint.stored_tensors import StoredTensor, StoredTensors
from megatron_lite.layers.lora import DOWN, UP
from megatron_lite.models.tensor_map import FileTensor, Part
from megatron_lite.sharding.parameters import Slice
from megatron_lite.utils.errors import require


def split_adapter(module: str, down: StoredTensor, up: StoredTensor, form: FileTensor) -> dict[str, StoredTensor]:
    """Returns the adapters of the projections that a module holds. They share its A, and each has its rows of B."""
    parts = tuple(replace(part, shape=(part.shape[0], up.shape[1])) for part in form.parts[0])
    tensors = {}
    for name, rows in parts_of(module, up, FileTensor((parts,))):
        tensors[_half(name, DOWN)], tensors[_half(name, UP)] = down, rows
    return tensors


@dataclass(frozen=True)
class JoinedAdapters(StoredTensors):
    """Our adapters under PEFT's names.

    Those of a fused module become one of their summed rank: the As are stacked, and B is block-diagonal.
    """

    adapters: StoredTensors
    modules: Mapping[str, Sequence[Part]]  # by PEFT's name, the weights in it that have an adapter

    @staticmethod
    def of(adapters: StoredTensors, forms: Mapping[str, FileTensor], rank: int) -> "JoinedAdapters":
        """Joins the adapters by the modules of transformers' model, whose tensors are `forms`."""
        modules, shapes = {}, {}
        for name, form in forms.items():
            parts = [part for each in form.parts for part in each if _half(part.name, DOWN) in adapters.tensors]
            if not parts:
                continue
            require(
                name.endswith(".weight") and not form.is_stacked,
                f"{parts[0].name} has an adapter, but is part of {name} in transformers, which is no linear layer. "
                "Merge the adapters with --to hf.",
            )
            modules[name.removesuffix(".weight")] = parts
            rows, columns = form.shape[::-1] if form.is_transposed else form.shape
            shapes[TENSOR_PREFIX + _half(name, DOWN)] = StoredTensor((rank * len(parts), columns), ())
            shapes[TENSOR_PREFIX + _half(name, UP)] = StoredTensor((rows, rank * len(parts)), ())
        return JoinedAdapters(adapters.folder, shapes, adapters, modules)

    def targets(self, model: Collection[str], in_full: bool) -> dict[str, int]:
        """Returns names for PEFT that choose just these modules of the model, each with the adapters that it joins."""
        counts = {module: len(parts) for module, parts in self.modules.items()}
        short = {module.rpartition(".")[2]: count for module, count in counts.items()}
        modules = (name.removesuffix(".weight") for name in model if name.endswith(".weight"))
        chosen = {module: short[end] for module in modules if (end := module.rpartition(".")[2]) in short}
        return short if chosen == counts and not in_full else counts

    def read_into(self, out: Tensor, part: Slice) -> None:
        name = part.tensor.name.removeprefix(TENSOR_PREFIX).removesuffix(".weight")
        if name.endswith(DOWN):
            whole = torch.cat(
                [self.adapters.read(_half(each.name, DOWN)) for each in self.modules[name.removesuffix(DOWN)]]
            )
        else:
            whole, parts = torch.zeros(part.tensor.shape), self.modules[name.removesuffix(UP)]
            for each, columns in zip(parts, whole.chunk(len(parts), dim=1), strict=True):
                columns[each.file_rows()] = self.adapters.read(_half(each.name, UP))
        out.copy_(whole[part.box.within(part.tensor.whole().box)])


def _half(weight: str, half: str) -> str:
    return f"{weight.removesuffix('.weight')}{half}.weight"
