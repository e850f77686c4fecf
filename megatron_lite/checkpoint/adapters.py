"""A checkpoint of a LoRA run holds only the adapters, and names the model that they belong to."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

from torch import Tensor

from megatron_lite.checkpoint.carried import carried_notices
from megatron_lite.checkpoint.growing import grown
from megatron_lite.checkpoint.stored_model import ModelRecord, StoredModel
from megatron_lite.checkpoint.stored_tensors import StoredTensors
from megatron_lite.config.experts import BALANCING_OPTIONS
from megatron_lite.config.lora import LoraConfig
from megatron_lite.config.options import flag_name
from megatron_lite.layers.lora import DOWN, UP
from megatron_lite.models.registry import family_named
from megatron_lite.sharding.parameters import WEIGHT, LogicalTensor, Slice, TensorSource
from megatron_lite.tensor_parallel.embedding import TRAINED_ROWS
from megatron_lite.utils.errors import require

NOT_IN_LOGITS = (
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
            source.read_into(out, replace(part, tensor=replace(part.tensor, name=name)))
            return self._overwrite_trained_rows(out, part)
        rows, columns = map(range, part.box.starts, part.box.stops)
        up, down = (
            self.adapters.read(f"{module}{UP}.weight", rows),
            self.adapters.read(f"{module}{DOWN}.weight", None, columns),
        )
        out.copy_(source.read(name, rows, columns).addmm_(up, down, alpha=self.scales[module]))

    def _overwrite_trained_rows(self, out: Tensor, part: Slice) -> None:
        name = part.tensor.name + TRAINED_ROWS
        if name not in self.adapters.tensors:
            return
        table = LogicalTensor(name, self.tensors[part.tensor.name].shape)  # a teacher's may be read only in part
        first = table.shape[0] - self.adapters.tensors[name].shape[0]
        if shared := part.box.overlap(table.slice(0, range(first, table.shape[0])).box):
            rows = range(shared.starts[0] - first, shared.stops[0] - first)
            out[shared.within(part.box)].copy_(self.adapters.read(name, rows, range(shared.starts[1], shared.stops[1])))


@dataclass(frozen=True)
class NewAdapters:
    """What a LoRA run starts from: random adapters, and the model's own values in the rows that it trains."""

    model: StoredTensors
    random: TensorSource

    def read_into(self, out: Tensor, part: Slice) -> None:
        name = part.tensor.name.removesuffix(TRAINED_ROWS)
        if name == part.tensor.name:
            return self.random.read_into(out, part)
        table = LogicalTensor(name, self.model.tensors[name].shape)
        start = table.shape[0] - part.tensor.shape[0] + part.box.starts[0]
        return self.model.read_into(out, Slice(table, replace(part.box, starts=(start, part.box.starts[1]))))


def changed_options(before: ModelRecord, after: ModelRecord) -> list[str]:
    """Returns the flags that make the first model compute as the second does, such as "--rope-theta 500000.0"."""
    old, new = (asdict(family_named(each.family).stored_config(each.config)) for each in (before, after))
    return [
        f"{flag_name(name)} {' '.join(map(str, value)) if isinstance(value, tuple) else value}"
        for name, value in new.items()
        if value != old.get(name) and value is not None and name not in NOT_IN_LOGITS
    ]


def adapter_record(config: LoraConfig, base: StoredModel, name: str) -> dict[str, Any]:
    """Returns what a checkpoint says of its adapters and their model, which `name` opens again."""
    options = {option: getattr(config, option) for option in config.options()}
    rows = {"trained_rows": dict(config.trained_rows)} if config.trained_rows else {}
    return {"config": options, "base": name, "fingerprint": base.weights.fingerprint(), **rows}


def on_base(adapters: StoredModel, base: StoredModel) -> StoredModel:
    """Returns the adapters as a whole model, whose `weights` are those of `base` with them merged in."""
    record, config = adapters.record.adapter, adapters.record.lora
    assert record and config
    require(
        base.weights.fingerprint() == record["fingerprint"],
        f"The adapters in {adapters.folder} were trained on other weights than those in {base.folder}. "
        "Give the right model as --base-model.",
    )
    if config.trained_rows:
        base = grown(base, adapters.record.config["vocab_size"])
    own = adapters.tensors[WEIGHT]
    scales = {name.partition(DOWN)[0]: config.scale for name in own.tensors if DOWN in name}
    merged = MergedTensors(adapters.folder, base.weights.tensors, base.weights, own, scales, {})
    # The model may have moved, and its carried tensors with it.
    moved = replace(adapters.record, carried=base.record.carried)
    return replace(adapters, record=moved, base=base, merged=merged, notices=carried_notices(moved))
