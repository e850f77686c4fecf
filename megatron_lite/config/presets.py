"""Named architectures, each a set of flags."""

from dataclasses import dataclass
from typing import Any

from megatron_lite.config.options import Settings, option


def _shape(layers: int, hidden: int, ffn: int, heads: int, kv_heads: int) -> dict[str, Any]:
    return {
        "num_layers": layers,
        "hidden_size": hidden,
        "ffn_hidden_size": ffn,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
    }


_LLAMA_2 = {"vocab_size": 32000, "max_position_embeddings": 4096}
_LLAMA_3 = {"vocab_size": 128256, "max_position_embeddings": 8192, "rope_theta": 500000.0}
_LLAMA_3_1 = _LLAMA_3 | {
    "max_position_embeddings": 131072,
    "rope_scaling": "llama3",
    "rope_scaling_factor": 8.0,
    "rope_original_length": 8192,
}
_LLAMA_3_2 = _LLAMA_3_1 | {"rope_scaling_factor": 32.0, "tie_embeddings": True}
_SMOLLM_2 = {"vocab_size": 49152, "max_position_embeddings": 8192, "rope_theta": 100000.0, "tie_embeddings": True}
_QWEN_2_5 = {
    "vocab_size": 151936,
    "max_position_embeddings": 32768,
    "rope_theta": 1000000.0,
    "norm_epsilon": 1e-6,
    "qkv_bias": True,
    "tie_embeddings": True,
}

LLAMA_PRESETS: dict[str, dict[str, Any]] = {
    "tiny": _shape(4, 64, 176, 4, 2) | {"vocab_size": 1024, "max_position_embeddings": 128},
    "llama-56m": _shape(8, 512, 1408, 8, 4) | {"vocab_size": 32000, "max_position_embeddings": 512},
    "smollm2-135m": _shape(30, 576, 1536, 9, 3) | _SMOLLM_2,
    "qwen2.5-1.5b": _shape(28, 1536, 8960, 12, 2) | _QWEN_2_5,
    "llama-7b": _shape(32, 4096, 11008, 32, 32) | {"vocab_size": 32000, "norm_epsilon": 1e-6},
    "llama2-7b": _shape(32, 4096, 11008, 32, 32) | _LLAMA_2,
    "llama2-13b": _shape(40, 5120, 13824, 40, 40) | _LLAMA_2,
    "llama2-70b": _shape(80, 8192, 28672, 64, 8) | _LLAMA_2,
    "llama3-8b": _shape(32, 4096, 14336, 32, 8) | _LLAMA_3,
    "llama3-70b": _shape(80, 8192, 28672, 64, 8) | _LLAMA_3,
    "llama3.1-8b": _shape(32, 4096, 14336, 32, 8) | _LLAMA_3_1,
    "llama3.1-70b": _shape(80, 8192, 28672, 64, 8) | _LLAMA_3_1,
    "llama3.2-1b": _shape(16, 2048, 8192, 32, 8) | _LLAMA_3_2,
    "llama3.2-3b": _shape(28, 3072, 8192, 24, 8) | _LLAMA_3_2,
}


def _t5_shape(layers: int, hidden: int, ffn: int, heads: int, head_size: int = 64) -> dict[str, Any]:
    sizes = {"num_layers": layers, "hidden_size": hidden, "ffn_hidden_size": ffn, "num_attention_heads": heads}
    return sizes | {"head_size": head_size, "vocab_size": 32128}


_FIRST_T5 = {
    "tiny": _t5_shape(2, 64, 176, 4, 16) | {"vocab_size": 1124},
    "small": _t5_shape(6, 512, 2048, 8),
    "base": _t5_shape(12, 768, 3072, 12),
    "large": _t5_shape(24, 1024, 4096, 16),
    "3b": _t5_shape(24, 1024, 16384, 32, 128),
    "11b": _t5_shape(24, 1024, 65536, 128, 128),
}
_GATED_T5 = {
    "small": _t5_shape(8, 512, 1024, 6),
    "base": _t5_shape(12, 768, 2048, 12),
    "large": _t5_shape(24, 1024, 2816, 16),
    "xl": _t5_shape(24, 2048, 5120, 32),
    "xxl": _t5_shape(24, 4096, 10240, 64),
}
T5_PRESETS: dict[str, dict[str, Any]] = {
    **{f"t5-{size}": shape | {"tie_embeddings": True, "scale_outputs": True} for size, shape in _FIRST_T5.items()},
    **{
        f"{kind}-{size}": shape | {"gated_mlp": True, "activation": "gelu_new", "vocab_size": vocabulary}
        for kind, vocabulary in (("t5-v1.1", 32128), ("flan-t5", 32128), ("mt5", 250112))
        for size, shape in _GATED_T5.items()
    },
}
PRESETS = LLAMA_PRESETS | T5_PRESETS


@dataclass(frozen=True, kw_only=True)
class ModelChoice(Settings):
    """Model."""

    model: str | None = option(None, "A preset. Architecture flags override its values.", choices=tuple(PRESETS))
    keep_tokens: str | None = option(
        None,
        "Trim the vocabulary of --load to that of --tokenizer: a JSON array with the old id of each new token.",
        aliases=("keep_tokens_path",),
    )
    base_model: str | None = option(None, "Where the model now is that a checkpoint's LoRA adapters were trained on.")
