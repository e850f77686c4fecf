"""A checkpoint of a LoRA run holds only the adapters, and names the model that they belong to."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

from torch import Tensor

from megatron_lite.checkpoint.carried import carried_notices
from megatron_lite.checkpoint.stored_model import ModelRecord, StoredModel
from megatron_lite.checkpoint.stored_tensors import StoredTensors
from megatron_lite.config.experts import BALANCING_OPTIONS
from megatron_lite.config.lora import LoraConfig
from megatron_lite.config.options import flag_name
from megatron_lite.layers.lora import DOWN, UP
from megatron_lite.models.registry import family_named
from megatron_lite.sharding.parameters import WEIGHT, Slice
from megatron_lite.utils.errors import require

_NOT_IN_LOGITS = (
    "embedding_dropout",
    "hidden_dropout",
    "attention_dropout",
    "init_method_std",
    "max_position_embeddings",
    *BALANCING_OPTIONS,
)


@dataclass(frozen=True)
class MergedTensors(StoredTensors):
    """A model's weights with LoRA adapters added. A whole tensor among the adapters takes the place of the model's."""

    base: StoredTensors
    adapters: StoredTensors
    scales: Mapping[str, float]  # by the name of the adapted module
    copies: Mapping[str, str]  # the model's name for a tensor that it has tied to another

    def read_into(self, out: Tensor, part: Slice) -> None:
        name, module = part.tensor.name, part.tensor.name.removesuffix(".weight")
        source, name = (
            (self.adapters, name) if name in self.adapters.tensors else (self.base, self.copies.get(name, name))
        )
        if module not in self.scales:
            return source.read_into(out, replace(part, tensor=replace(part.tensor, name=name)))
        rows, columns = map(range, part.box.starts, part.box.stops)
        up, down = (
            self.adapters.read(f"{module}{UP}.weight", rows),
            self.adapters.read(f"{module}{DOWN}.weight", None, columns),
        )
        out.copy_(source.read(name, rows, columns).addmm_(up, down, alpha=self.scales[module]))


def changed_options(before: ModelRecord, after: ModelRecord) -> list[str]:
    """The flags that make the first model compute as the second does, such as "--rope-theta 500000.0"."""
    old, new = (asdict(family_named(each.family).stored_config(each.config)) for each in (before, after))
    return [
        f"{flag_name(name)} {' '.join(map(str, value)) if isinstance(value, tuple) else value}"
        for name, value in new.items()
        if value != old.get(name) and value is not None and name not in _NOT_IN_LOGITS
    ]


def adapter_record(config: LoraConfig, base: StoredModel, name: str) -> dict[str, Any]:
    """`name` is how `base` can be opened again."""
    return {"config": asdict(config), "base": name, "fingerprint": base.weights.fingerprint()}


def on_base(adapters: StoredModel, base: StoredModel) -> StoredModel:
    """Its `weights` are then the merged ones, so whatever needs only a model can use it like any other."""
    record, config = adapters.record.adapter, adapters.record.lora
    assert record and config
    require(
        base.weights.fingerprint() == record["fingerprint"],
        f"The adapters in {adapters.folder} were trained on other weights than those in {base.folder}. "
        "Give the right model as --base-model.",
    )
    own = adapters.tensors[WEIGHT]
    scales = {name.partition(DOWN)[0]: config.scale for name in own.tensors if DOWN in name}
    merged = MergedTensors(adapters.folder, base.weights.tensors, base.weights, own, scales, {})
    # The model may have moved, and its carried tensors with it.
    moved = replace(adapters.record, carried=base.record.carried)
    return replace(adapters, record=moved, base=base, merged=merged, notices=carried_notices(moved))
