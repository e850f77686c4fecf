"""GPT-NeoX, which includes Pythia."""

from collections.abc import Mapping
from typing import Any, ClassVar

from megatron_lite.config.decoder import DecoderConfig
from megatron_lite.models.config_json.rope import write_rope
from megatron_lite.models.gpt2 import CLASSIC_LAYERS
from megatron_lite.models.llama import Llama, attention_biases, decoder_shape
from megatron_lite.models.tensor_map import Fused, TensorMap

_NEOX = CLASSIC_LAYERS | {"vocab_size": 50432, "parallel_residual": True, "rotary_percent": 0.25}
_RENAMED = {
    r"^model\.embed_tokens\.": "model.embed_in.",
    r"^model\.norm\.": "model.final_layer_norm.",
    r"^model\.": "gpt_neox.",
    r"^lm_head\.": "embed_out.",
    r"\.self_attn\.": ".attention.",
    r"\.o_proj\.": ".dense.",
    r"\.up_proj\.": ".dense_h_to_4h.",
    r"\.down_proj\.": ".dense_4h_to_h.",
}


class GptNeoX(Llama):
    """GPT-2's layers with RoPE on part of each head, and attention beside the MLP in place of before it."""

    name = "gpt_neox"
    title = "GPT-NeoX, Pythia"
    presets: ClassVar = {
        "pythia-6.9b": decoder_shape(32, 4096, 16384, 32, 32) | _NEOX | {"activation_func": "gelu"},
        "gpt-neox-20b": decoder_shape(44, 6144, 24576, 64, 64) | _NEOX | {"activation_func": "gelu_new"},
    }
    transformers_class = "GPTNeoXForCausalLM"
    spare_tensors = (*Llama.spare_tensors, ".attention.bias", ".attention.masked_bias")
    has_partial_rope = True
    keys: ClassVar = {
        **{name: key for name, key in Llama.keys.items() if name not in ("num_key_value_heads", "head_size")},
        **{"norm_epsilon": "layer_norm_eps", "parallel_residual": "use_parallel_residual"},
        "hidden_dropout": "hidden_dropout",
    }
    defaults: ClassVar = {
        **{"max_position_embeddings": 2048, "hidden_act": "gelu", "use_parallel_residual": True},
        **{"attention_bias": True, "rotary_pct": 0.25, "rotary_emb_base": 10000},
    }
    own_keys = ("attention_bias", "rotary_pct", "rotary_emb_base")

    def read_own_keys(self, stored: Mapping[str, Any]) -> dict[str, Any]:
        return CLASSIC_LAYERS | attention_biases(stored)

    def write_own_keys(self, config: DecoderConfig) -> dict[str, Any]:
        return {"attention_bias": config.qkv_bias}

    def read_positions(self, stored: Mapping[str, Any]) -> dict[str, Any]:
        usual_keys = {"rope_theta": stored["rotary_emb_base"], "partial_rotary_factor": stored["rotary_pct"]}
        return super().read_positions({**stored, **usual_keys})

    def write_positions(self, config: DecoderConfig) -> dict[str, Any]:
        stored = write_rope(config)
        stored["rotary_emb_base"] = stored.pop("rope_theta")
        return stored | {"rotary_pct": config.rotary_percent}

    def tensor_map(self, config: DecoderConfig) -> TensorMap:
        parts = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
        return TensorMap(
            fused=(Fused("self_attn.query_key_value", parts, groups=config.num_attention_heads),),
            renamed=_RENAMED,
            aliases={r"^lm_head\.": "embed_out."},
        )
