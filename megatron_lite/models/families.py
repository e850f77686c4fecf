"""The kinds of model that can be rebuilt from a checkpoint's record or a Hugging Face folder."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

from megatron_lite.config import huggingface_llama, huggingface_t5
from megatron_lite.config.architecture import Architecture
from megatron_lite.config.llama import LlamaConfig
from megatron_lite.config.t5 import T5Config
from megatron_lite.errors import require
from megatron_lite.models import llama, t5_blocks
from megatron_lite.models.blocks import Model
from megatron_lite.models.t5 import T5


@dataclass(frozen=True)
class Family:
    config: type[Architecture]
    build: Callable[[Any, int, int], Model]  # from a config, and the most tokens in a source and in a target
    model_types: Collection[str]  # in config.json
    import_config: Callable[[Mapping[str, Any]], Architecture]
    unread_keys: Callable[[Mapping[str, Any]], list[str]]  # of a config.json
    export_config: Callable[[Any, str | None], dict[str, Any]]  # given the model_type that it came with
    embedding: str
    output_layer: str
    embedding_aliases: tuple[str, ...]
    ties_by_default: bool  # transformers ties a head that is missing or equals the embedding, whatever config.json says
    spare_tensors: tuple[str, ...]  # endings of names that some published files hold and nothing reads

    def from_stored(self, stored: Mapping[str, Any]) -> Model:
        """For uses that do not depend on the length of a sample."""
        return self.build(self.config.from_stored(stored), 1, 1)


FAMILIES = {
    "llama": Family(
        config=LlamaConfig,
        build=lambda config, source, target: llama.Llama(config, source + target),
        model_types=huggingface_llama.MODEL_TYPES,
        import_config=huggingface_llama.from_huggingface,
        unread_keys=huggingface_llama.unread_keys,
        export_config=huggingface_llama.to_huggingface,
        embedding=llama.EMBEDDING,
        output_layer=llama.OUTPUT_LAYER,
        embedding_aliases=(),
        ties_by_default=False,
        spare_tensors=("rotary_emb.inv_freq",),
    ),
    "t5": Family(
        config=T5Config,
        build=T5,
        model_types=huggingface_t5.MODEL_TYPES,
        import_config=huggingface_t5.from_huggingface,
        unread_keys=huggingface_t5.unread_keys,
        export_config=huggingface_t5.to_huggingface,
        embedding=t5_blocks.EMBEDDING,
        output_layer=t5_blocks.OUTPUT_LAYER,
        embedding_aliases=("encoder.embed_tokens.weight", "decoder.embed_tokens.weight"),
        ties_by_default=True,
        spare_tensors=("EncDecAttention.relative_attention_bias.weight",),
    ),
}


def family_named(name: str) -> Family:
    require(name in FAMILIES, f"The model is of the kind '{name}'. Only the program that defines it can open it.")
    return FAMILIES[name]
