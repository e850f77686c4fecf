"""Finds our logical tensors in Hugging Face's files, which may name them otherwise or stack a layer's experts."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from megatron_lite.checkpoint.stored_tensors import StoredTensor
from megatron_lite.models.family import Family
from megatron_lite.sharding.boxes import Box
from megatron_lite.utils.errors import require

# transformers' own parameters, [experts, projections x out, in], and the projections that each fuses.
_STACKED = {"experts.gate_up_proj": ("gate_proj", "up_proj"), "experts.down_proj": ("down_proj",)}


def in_our_names(
    tensors: Mapping[str, StoredTensor], family: Family, config: Mapping[str, Any]
) -> dict[str, StoredTensor]:
    """A tensor that the model has no place for keeps its name, so that the check of the weights can name it."""
    ours = family.stored_model(config).logical_tensors() if family.renamed else {}
    our_names = {family.name_in_files(name): name for name in ours}
    found: dict[str, StoredTensor] = {}
    for stored_name, stored in tensors.items():
        for name, tensor in _unstacked(our_names.get(stored_name, stored_name), stored):
            require(name not in found, f"The weight files hold {name} twice, once as {stored_name}.")
            found[name] = tensor
    return found


def _unstacked(name: str, tensor: StoredTensor) -> Iterator[tuple[str, StoredTensor]]:
    projections = _STACKED.get(".".join(name.split(".")[-2:]))
    if projections is None or len(tensor.shape) != 3 or tensor.shape[1] % len(projections):
        yield name, tensor
        return
    (piece,), (experts, rows, columns) = tensor.pieces, tensor.shape
    box = Box.whole((rows // len(projections), columns))
    for expert in range(experts):
        for number, projection in enumerate(projections):
            part = replace(piece, box=box, first_row=number * box.shape[0], stacked_at=(expert,))
            yield f"{name.rpartition('.')[0]}.{expert}.{projection}.weight", StoredTensor(box.shape, (part,))
