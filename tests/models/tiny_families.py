"""A tiny model of each family: its model_type, and its changes to the usual config.json. ... drops a key."""

_SLIDING, _FULL = "sliding_attention", "full_attention"
_NO_PADDING = {"pad_token_id": None}  # transformers gives that token's embedding no gradient
_WINDOWS = {"sliding_window": 4, "layer_types": [_SLIDING, _FULL, _SLIDING], **_NO_PADDING}
_YARN = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 4.0, "original_max_position_embeddings": 16}
_LONG_ROPE = {
    **{"rope_type": "longrope", "rope_theta": 100.0, "partial_rotary_factor": 0.5},
    **{"short_factor": [1.5, 2.0], "long_factor": [3.0, 9.0]},
}
_LLAMA_KEYS = dict.fromkeys(("num_key_value_heads", "head_dim"), ...)
_LATENT = {
    **{"head_dim": ..., "num_key_value_heads": 6, "q_lora_rank": 10, "kv_lora_rank": 8},
    **{"qk_nope_head_dim": 4, "qk_rope_head_dim": 6, "v_head_dim": 5, "rms_norm_eps": 0.01},
}
_DEEPSEEK_EXPERTS = {
    "n_routed_experts": 12,
    "moe_intermediate_size": 7,
    "first_k_dense_replace": 1,
    "routed_scaling_factor": 1.5,
}
# A head's first output is its value times query . key, which can be near 0. A norm with a small epsilon magnifies the
# rounding of that, until transformers' own gradients move by 1e-4 when the weights change in their last bit.
_LINEAR_HEADS = {
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 6,
    "partial_rotary_factor": 0.5,
    "rms_norm_eps": 0.01,
}
_QWEN_EXPERTS = {
    **{"num_experts": 5, "num_experts_per_tok": 2, "router_aux_loss_coef": 0.0},
    **{"moe_intermediate_size": 8, "shared_expert_intermediate_size": 11},
}
_MROPE = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [1, 1, 0], "mrope_interleaved": True}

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
    "deepseek v2": (
        "deepseek_v2",
        {**_LATENT, **_DEEPSEEK_EXPERTS, "q_lora_rank": None, "v_head_dim": 13}
        | {"num_experts_per_tok": 4, "topk_method": "group_limited_greedy", "n_group": 4, "topk_group": 2}
        | {"rope_parameters": _YARN | {"mscale": 0.707, "mscale_all_dim": 0.707}},
    ),
    "deepseek v3": (
        "deepseek_v3",
        {
            **_LATENT,
            **_DEEPSEEK_EXPERTS,
            "attention_bias": True,
            "num_experts_per_tok": 3,
            "n_group": 4,
            "topk_group": 2,
        }
        | {"rope_parameters": _YARN | {"mscale": 0.8, "mscale_all_dim": 1.3}},
    ),
    "deepseek v3 ungrouped": (
        "deepseek_v3",
        {**_LATENT, **_DEEPSEEK_EXPERTS, "num_attention_heads": 5, "num_key_value_heads": 5, "rope_interleave": False}
        | {"num_experts_per_tok": 2, "n_group": 1, "topk_group": 1, "norm_topk_prob": False},
    ),
    "glm": ("glm4_moe", {**_DEEPSEEK_EXPERTS, "num_experts_per_tok": 3, "attention_bias": True, "use_qk_norm": True}),
    "gpt-oss": (
        "gpt_oss",
        {"num_local_experts": 7, "num_experts_per_tok": 2, "intermediate_size": 11, "swiglu_limit": 1.25}
        | {"sliding_window": 5, "rope_parameters": _YARN | {"truncate": False}},
    ),
    "qwen3 next": (
        "qwen3_next",
        {"linear_num_key_heads": 2, "linear_num_value_heads": 6, "full_attention_interval": 2, "mlp_only_layers": [1]}
        | _LINEAR_HEADS
        | _QWEN_EXPERTS,
    ),
    "qwen3.5": (
        "qwen3_5_text",
        {"linear_num_key_heads": 1, "linear_num_value_heads": 3, "full_attention_interval": 3}
        | {"rope_parameters": _MROPE, "tie_word_embeddings": True}
        | _LINEAR_HEADS,
    ),
    "qwen3.5 moe": (
        "qwen3_5_moe_text",
        {"linear_num_key_heads": 5, "linear_num_value_heads": 5, "linear_conv_kernel_dim": 3, "intermediate_size": ...}
        | {"layer_types": ["full_attention", "linear_attention", "linear_attention"]}
        | _LINEAR_HEADS
        | _QWEN_EXPERTS,
    ),
}
