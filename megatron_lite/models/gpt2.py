"""GPT-2, which is also the form that Megatron's classic GPT takes in Hugging Face's files."""

from collections.abc import Mapping
from typing import Any, ClassVar

from megatron_lite.config.decoder import DecoderConfig
from megatron_lite.models.config_json.keys import with_aliases
from megatron_lite.models.llama import Llama, decoder_shape
from megatron_lite.models.tensor_map import Fused, TensorMap
from megatron_lite.utils.errors import require

CLASSIC_LAYERS = {
    **{"normalization": "layernorm", "gated_linear_unit": False, "embedding_dropout": None},
    **{"qkv_bias": True, "attention_output_bias": True, "mlp_bias": True},
}
_GPT_2 = CLASSIC_LAYERS | {
    **{"position_embedding_type": "learned_absolute", "activation_func": "gelu_new", "tie_embeddings": True},
    **{"vocab_size": 50257, "max_position_embeddings": 1024},
}
_DROPOUT = {"hidden_dropout": 0.1, "attention_dropout": 0.1}
_ALIASES = {
    "num_hidden_layers": "n_layer",
    "hidden_size": "n_embd",
    "num_attention_heads": "n_head",
    "max_position_embeddings": "n_positions",
}
_RENAMED = {
    r"^model\.embed_tokens\.": "transformer.wte.",
    r"^model\.embed_positions\.": "transformer.wpe.",
    r"^model\.norm\.": "transformer.ln_f.",
    r"^model\.layers\.": "transformer.h.",
    r"\.input_layernorm\.": ".ln_1.",
    r"\.post_attention_layernorm\.": ".ln_2.",
    r"\.self_attn\.": ".attn.",
    r"\.up_proj\.": ".c_fc.",
    r"\.(o|down)_proj\.": ".c_proj.",
}


class Gpt2(Llama):
    """Learned positions, LayerNorm, biases everywhere, and an MLP without a gate."""

    name = "gpt2"
    title = "GPT-2"
    presets: ClassVar = {
        "gpt2-124m": decoder_shape(12, 768, 3072, 12, 12) | _GPT_2 | _DROPOUT,
        "gpt2-xl": decoder_shape(48, 1600, 6400, 25, 25) | _GPT_2 | _DROPOUT,
        "gpt3-175b": decoder_shape(96, 12288, 49152, 96, 96) | _GPT_2 | {"max_position_embeddings": 2048},
    }
    transformers_class = "GPT2LMHeadModel"
    spare_tensors = (".attn.bias", ".attn.masked_bias")  # the causal mask
    activation_key = "activation_function"
    keys: ClassVar = {
        **{
            "num_layers": "n_layer",
            "hidden_size": "n_embd",
            "num_attention_heads": "n_head",
            "vocab_size": "vocab_size",
        },
        **{"max_position_embeddings": "n_positions", "norm_epsilon": "layer_norm_epsilon"},
        **{"hidden_dropout": "resid_pdrop", "attention_dropout": "attn_pdrop"},
        **{"tie_embeddings": "tie_word_embeddings", "init_method_std": "initializer_range"},
    }
    defaults: ClassVar = {
        **{"n_positions": 1024, "activation_function": "gelu_new", "tie_word_embeddings": True},
        **{"embd_pdrop": 0.1, "resid_pdrop": 0.1, "attn_pdrop": 0.1},
        **{"scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False, "add_cross_attention": False},
    }
    own_keys = (
        *_ALIASES,
        *("n_inner", "embd_pdrop", "scale_attn_weights", "scale_attn_by_inverse_layer_idx", "add_cross_attention"),
        # These concern other heads, or only the rounding.
        *("n_ctx", "reorder_and_upcast_attn", "summary_type", "summary_use_proj", "summary_activation"),
        *("summary_proj_to_labels", "summary_first_dropout"),
    )

    def read_config(self, stored: Mapping[str, Any]) -> DecoderConfig:
        return super().read_config(with_aliases(stored, _ALIASES))

    def read_own_keys(self, stored: Mapping[str, Any]) -> dict[str, Any]:
        for key in ("scale_attn_by_inverse_layer_idx", "add_cross_attention"):
            require(not stored[key], f"{key} is true, which is not supported.")
        return CLASSIC_LAYERS | {
            "ffn_hidden_size": stored.get("n_inner") or 4 * stored["n_embd"],
            "embedding_dropout": None if stored["embd_pdrop"] == stored["resid_pdrop"] else stored["embd_pdrop"],
            "softmax_scale": None if stored["scale_attn_weights"] else 1.0,
        }

    def write_own_keys(self, config: DecoderConfig) -> dict[str, Any]:
        return {
            "n_inner": config.ffn_hidden_size,
            "embd_pdrop": config.embedding_dropout_rate,
            "scale_attn_weights": config.softmax_scale != 1,
        }

    def read_positions(self, stored: Mapping[str, Any]) -> dict[str, Any]:
        return {"position_embedding_type": "learned_absolute"}

    def write_positions(self, config: DecoderConfig) -> dict[str, Any]:
        return {}

    def tensor_map(self, config: DecoderConfig) -> TensorMap:
        return TensorMap(
            fused=(Fused("self_attn.c_attn", ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")),),
            transposed=(r"\.(c_attn|o_proj|up_proj|down_proj)\.weight$",),
            renamed=_RENAMED,
            aliases={r"^(?=(wte|wpe|ln_f|h)\.)": "transformer."},
        )
