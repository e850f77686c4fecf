_STRETCH = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 4.0, "original_max_position_embeddings": 16}
_LATENT = {
    **{"head_dim": ..., "num_key_value_heads": 6, "q_lora_rank": 10, "kv_lora_rank": 8},
    **{"qk_nope_head_dim": 4, "qk_rope_head_dim": 6, "v_head_dim": 5, "rms_norm_eps": 0.01},
}
_EXPERTS = {
    "n_routed_experts": 12,
    "moe_intermediate_size": 7,
    "first_k_dense_replace": 1,
    "routed_scaling_factor": 1.5,
}

FRONTIER = {
    "deepseek v2": (
        "deepseek_v2",
        {**_LATENT, **_EXPERTS, "q_lora_rank": None, "v_head_dim": 13}
        | {"num_experts_per_tok": 4, "topk_method": "group_limited_greedy", "n_group": 4, "topk_group": 2}
        | {"rope_parameters": _STRETCH | {"mscale": 0.707, "mscale_all_dim": 0.707}},
    ),
    "deepseek v3": (
        "deepseek_v3",
        {**_LATENT, **_EXPERTS, "attention_bias": True, "num_experts_per_tok": 3, "n_group": 4, "topk_group": 2}
        | {"rope_parameters": _STRETCH | {"mscale": 0.8, "mscale_all_dim": 1.3}},
    ),
    "deepseek v3 ungrouped": (
        "deepseek_v3",
        {**_LATENT, **_EXPERTS, "num_attention_heads": 5, "num_key_value_heads": 5, "rope_interleave": False}
        | {"num_experts_per_tok": 2, "n_group": 1, "topk_group": 1, "norm_topk_prob": False},
    ),
    "glm": ("glm4_moe", {**_EXPERTS, "num_experts_per_tok": 3, "attention_bias": True, "use_qk_norm": True}),
    "gpt-oss": (
        "gpt_oss",
        {"num_local_experts": 7, "num_experts_per_tok": 2, "intermediate_size": 11, "swiglu_limit": 1.25}
        | {"sliding_window": 5, "rope_parameters": _STRETCH | {"truncate": False}},
    ),
}
