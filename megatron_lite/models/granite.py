"""Granite's dense models."""

from collections.abc import Mapping
from typing import Any, ClassVar

from megatron_lite.config.decoder import DecoderConfig
from megatron_lite.models.llama import Llama, decoder_shape

_GRANITE_3_3 = {
    **{"vocab_size": 49159, "max_position_embeddings": 131072, "rope_theta": 1e7, "tie_embeddings": True},
    **{"embedding_multiplier": 12.0, "residual_multiplier": 0.22, "softmax_scale": 1 / 128, "logits_scaling": 16.0},
}


class Granite(Llama):
    """Fixed factors on the embeddings, attention's scores, what each part adds, and the logits."""

    name = "granite"
    title = "Granite 3"
    presets: ClassVar = {"granite3.3-8b": decoder_shape(40, 4096, 12800, 32, 8) | _GRANITE_3_3}
    transformers_class = "GraniteForCausalLM"
    keys: ClassVar = {
        **Llama.keys,
        **{name: name for name in ("embedding_multiplier", "residual_multiplier", "logits_scaling")},
    }
    defaults: ClassVar = Llama.defaults | {"attention_multiplier": 1.0}
    own_keys = (*Llama.own_keys, "attention_multiplier")

    def read_own_keys(self, stored: Mapping[str, Any]) -> dict[str, Any]:
        return super().read_own_keys(stored) | {"softmax_scale": stored["attention_multiplier"]}

    def write_own_keys(self, config: DecoderConfig) -> dict[str, Any]:
        return super().write_own_keys(config) | {"attention_multiplier": config.softmax_scale or config.head_size**-0.5}
