"""Phi-3 and Phi-4, which transformers takes for one family."""

from collections.abc import Mapping
from typing import Any, ClassVar

from megatron_lite.config.decoder import DecoderConfig
from megatron_lite.models.config_json.rope import rotary_settings
from megatron_lite.models.llama import Llama, decoder_shape
from megatron_lite.models.tensor_map import Fused, TensorMap
from megatron_lite.utils.errors import require

_PHI_3 = {"vocab_size": 32064, "max_position_embeddings": 4096, "sliding_window": 2047}
_PHI_4 = {"vocab_size": 100352, "max_position_embeddings": 16384, "rope_theta": 250000.0}
_LONG_ROPE_KEYS = ("short_factor", "long_factor", "attention_factor")


class Phi3(Llama):
    """Fused projections in its files, and perhaps a window, LongRoPE, or RoPE on part of each head."""

    name = "phi3"
    title = "Phi-3, Phi-4"
    presets: ClassVar = {
        "phi3-mini": decoder_shape(32, 3072, 8192, 32, 32) | _PHI_3,
        "phi4": decoder_shape(40, 5120, 17920, 40, 10) | _PHI_4,
    }
    transformers_class = "Phi3ForCausalLM"
    has_partial_rope = True
    keys: ClassVar = {**Llama.keys, "hidden_dropout": "resid_pdrop", "sliding_window": "sliding_window"}
    defaults: ClassVar = {
        "max_position_embeddings": 4096,
        "original_max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
    }
    own_keys = ("full_attn_mod", "interpolate_factor")  # Phi-4-mini's files have them, and its code reads neither

    def read_own_keys(self, stored: Mapping[str, Any]) -> dict[str, Any]:
        return {}

    def write_own_keys(self, config: DecoderConfig) -> dict[str, Any]:
        original = config.rope_original_length if config.rope_scaling == "longrope" else config.max_position_embeddings
        return {"original_max_position_embeddings": original}

    def read_positions(self, stored: Mapping[str, Any]) -> dict[str, Any]:
        rope = dict(rotary_settings(stored))
        kind = rope.get("rope_type") or rope.get("type") or "default"
        require(kind in ("default", "longrope", "su", "yarn"), f"A Phi-3 has no rotary scaling of type {kind!r}.")
        hidden, heads = stored["hidden_size"], stored["num_attention_heads"]
        require(
            kind == "default" or stored.get("head_dim") in (None, hidden // heads),
            "With LongRoPE, transformers needs a Phi-3's heads to divide hidden_size.",
        )
        if kind != "default":  # the other two are LongRoPE's old names
            stored = {**stored, "rope_scaling": rope | {"rope_type": "longrope"}}
        return super().read_positions(stored)

    def write_positions(self, config: DecoderConfig) -> dict[str, Any]:
        stored = super().write_positions(config)
        if config.rope_scaling == "longrope":  # in the published form, as transformers 4 refuses any other
            factors = {key: value for key, value in stored["rope_scaling"].items() if key in _LONG_ROPE_KEYS}
            stored["rope_scaling"] = {"type": "longrope", **factors}
        return stored

    def lacking_in_transformers_4(self, config: DecoderConfig) -> str | None:
        has_own_scale = "attention_factor" in (self.write_positions(config)["rope_scaling"] or ())
        return "give a Phi-3's LongRoPE another scale than its context implies" if has_own_scale else None

    def tensor_map(self, config: DecoderConfig) -> TensorMap:
        return TensorMap(
            fused=(
                Fused("self_attn.qkv_proj", ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")),
                Fused("mlp.gate_up_proj", ("mlp.gate_proj", "mlp.up_proj")),
            )
        )
