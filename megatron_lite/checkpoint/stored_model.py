"""A model on disk, whatever its format."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from megatron_lite.checkpoint.stored_tensors import StoredTensors
from megatron_lite.config.lora import LoraConfig
from megatron_lite.data.tokenizers.files import NAMED_TEMPLATES
from megatron_lite.sharding.parameters import STATISTICS, WEIGHT
from megatron_lite.utils.errors import require
from megatron_lite.utils.stored import StoredRecord


@dataclass(frozen=True)
class ModelRecord(StoredRecord):
    """All that it takes to rebuild and export a model, apart from its tensors."""

    family: str
    config: Mapping[str, Any]  # the family's options
    dtype: str = "fp32"  # what the weights were last computed or published in
    huggingface: Mapping[str, Any] = field(default_factory=dict)  # keys of config.json that mean nothing to training
    adapter: Mapping[str, Any] | None = None  # if the tensors are LoRA adapters: their options and their model
    carried: Mapping[str, Any] | None = None  # where the tensors are that are not trained, and that an export copies

    stored_keys = ("family", "config", "dtype", "huggingface", "adapter", "carried")

    @property
    def lora(self) -> LoraConfig | None:
        if not self.adapter:
            return None
        return replace(
            LoraConfig.from_stored(self.adapter["config"]), trained_rows=self.adapter.get("trained_rows", {})
        )


class Extent(NamedTuple):
    """A run of a file's bytes. An index stores it as a list, in this order."""

    offset: int
    size: int
    crc32: int


Files = Mapping[str, Sequence[Extent]]


@dataclass(frozen=True)
class StoredModel:
    folder: Path
    record: ModelRecord
    tensors: Mapping[str, StoredTensors]  # by kind: the weights, and the optimizer's moments if there are any
    tokenizer_files: Mapping[str, bytes]  # the tokenizer's files and the like, by name
    state: Mapping[str, Any] | None = None  # the trainer's, in a checkpoint of a run
    files: Files = field(default_factory=dict)  # those that have checksums
    base: "StoredModel | None" = None  # the model that `tensors` adapt
    merged: StoredTensors | None = None  # its weights with them
    notices: tuple[str, ...] = ()  # about settings in its files that are not applied
    carried: StoredTensors | None = None  # in a Hugging Face folder, those of `record.carried`

    @property
    def weights(self) -> StoredTensors:
        return self.merged or self.tensors[WEIGHT]

    def with_weights(self, weights: StoredTensors) -> "StoredModel":
        """Returns the model with other weights, to which the optimizer's state does not belong."""
        return replace(self, merged=weights) if self.base else replace(self, tensors={WEIGHT: weights})

    @property
    def optimizer_state_names(self) -> set[str]:
        return set(self.tensors) - {WEIGHT, STATISTICS}


def file_in(folder: Path, name: object, index: Path) -> Path:
    """Returns the path of a file that an index names, and refuses one outside the folder."""
    last = name.removeprefix(f"{NAMED_TEMPLATES}/") if isinstance(name, str) else ""
    is_plain = last not in ("", ".", "..") and not set(last) & set("/\\\0")
    require(is_plain, f"{index} names the file {name!r}, which is not in its own folder.")
    return folder / str(name)
