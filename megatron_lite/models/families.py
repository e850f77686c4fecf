"""The kinds of model that can be rebuilt from a checkpoint's record."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from megatron_lite.config.huggingface import to_huggingface
from megatron_lite.config.llama import LlamaConfig
from megatron_lite.models.blocks import Model
from megatron_lite.models.llama import Llama

Stored = Mapping[str, Any]


@dataclass(frozen=True)
class Family:
    build: Callable[[Stored, int], Model]  # from the stored options and a sequence length
    export_config: Callable[[Stored, str | None], dict[str, Any]]  # and the model_type that it came with


FAMILIES = {
    "llama": Family(
        build=lambda stored, length: Llama(LlamaConfig.from_stored(stored), length),
        export_config=lambda stored, model_type: to_huggingface(LlamaConfig.from_stored(stored), model_type),
    ),
}
