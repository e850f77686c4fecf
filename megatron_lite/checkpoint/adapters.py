"""A checkpoint of a LoRA run holds only the adapters, and names the model that they belong to."""

from dataclasses import asdict, dataclass, replace
from typing import Any

from torch import Tensor

from megatron_lite.checkpoint.stored_model import StoredModel
from megatron_lite.checkpoint.stored_tensors import StoredTensors
from megatron_lite.config.lora import LoraConfig
from megatron_lite.errors import require
from megatron_lite.models.lora import DOWN, UP
from megatron_lite.tensor_parallel.sharding import WEIGHT, Slice


@dataclass(frozen=True)
class _MergedTensors(StoredTensors):
    base: StoredTensors
    adapters: StoredTensors
    scale: float

    def read_into(self, out: Tensor, part: Slice) -> None:
        down, up = (f"{part.tensor.name.removesuffix('.weight')}{half}.weight" for half in (DOWN, UP))
        if down not in self.adapters.tensors:
            return self.base.read_into(out, part)
        rows, columns = map(range, part.box.starts, part.box.stops)
        weight = self.base.read(part.tensor.name, rows, columns)
        out.copy_(
            weight.addmm_(self.adapters.read(up, rows), self.adapters.read(down, None, columns), alpha=self.scale)
        )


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
    merged = _MergedTensors(adapters.folder, base.weights.tensors, base.weights, adapters.tensors[WEIGHT], config.scale)
    return replace(adapters, base=base, merged=merged)
