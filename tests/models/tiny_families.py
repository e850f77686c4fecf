"""A tiny model of each family: its model_type, and its changes to the usual config.json. ... drops a key."""

from tests.models.tiny_frontier import FRONTIER
from tests.models.tiny_linear import LINEAR

_SLIDING, _FULL = "sliding_attention", "full_attention"
_NO_PADDING = {"pad_token_id": None}  # transformers gives that token's embedding no gradient
_WINDOWS = {"sliding_window": 4, "layer_types": [_SLIDING, _FULL, _SLIDING], **_NO_PADDING}
_YARN = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 4.0, "original_max_position_embeddings": 16}
_LONG_ROPE = {
    **{"rope_type": "longrope", "rope_theta": 100.0, "partial_rotary_factor": 0.5},
    **{"short_factor": [1.5, 2.0], "long_factor": [3.0, 9.0]},
}
_LLAMA_KEYS = dict.fromkeys(("num_key_value_heads", "head_dim"), ...)

TINY_FAMILIES = {
    "ministral": ("ministral", _WINDOWS),
    "gemma2": (
        "gemma2",
        {"sliding_window": 4, "query_pre_attn_scalar": 5, "attn_logit_softcapping": 3.0, "final_logit_softcapping": 4.0}
        | {"tie_word_embeddings": True, **_NO_PADDING},
    ),
    "gemma3": (
        "gemma3_text",
        {"query_pre_attn_scalar": 50, "rope_theta": 100.0, "rope_local_base_freq": 10.0, "tie_word_embeddings": True}
        | {"rope_scaling": {"rope_type": "linear", "factor": 2.0}, **_WINDOWS},
    ),
    "olmo2": ("olmo2", _NO_PADDING),
    "olmo3": ("olmo3", {"rope_parameters": {_FULL: _YARN, _SLIDING: {"rope_theta": 20.0}}, **_WINDOWS}),
    "phi3": (
        "phi3",
        {"hidden_size": 48, "head_dim": ..., "sliding_window": 5, "rope_parameters": _LONG_ROPE, **_NO_PADDING}
        | {"max_position_embeddings": 256, "original_max_position_embeddings": 64},
    ),
    "smollm3": (
        "smollm3",
        {"no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 4, **_NO_PADDING},
    ),
    "granite": (
        "granite",
        {"embedding_multiplier": 3.0, "residual_multiplier": 0.4, "attention_multiplier": 0.2, "logits_scaling": 2.0},
    ),
    "gpt2": (
        "gpt2",
        {"n_inner": 41, "intermediate_size": ..., "embd_pdrop": 0.0, "resid_pdrop": 0.0, "attn_pdrop": 0.0}
        | {"tie_word_embeddings": True, **_LLAMA_KEYS},
    ),
    "gpt-neox": ("gpt_neox", {"hidden_size": 48, "rotary_pct": 0.5, "rotary_emb_base": 100, **_LLAMA_KEYS}),
    **FRONTIER,
    **LINEAR,
}
