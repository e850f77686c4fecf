"""The sizes of the published T5s."""

from typing import Any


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
        f"{variant}-{size}": shape | {"gated_mlp": True, "activation": "gelu_new", "vocab_size": vocabulary}
        for variant, vocabulary in (("t5-v1.1", 32128), ("flan-t5", 32128), ("mt5", 250112))
        for size, shape in _GATED_T5.items()
    },
}
