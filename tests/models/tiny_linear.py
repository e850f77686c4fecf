"""Tiny models with Gated DeltaNet. Their heads leave a remainder over two ranks or three."""

# A head's first output is its value times query . key, which can be near 0. A norm with a small epsilon magnifies the
# rounding of that, until transformers' own gradients move by 1e-4 when the weights change in their last bit.
_HEADS = {"linear_key_head_dim": 8, "linear_value_head_dim": 6, "partial_rotary_factor": 0.5, "rms_norm_eps": 0.01}
_EXPERTS = {
    **{"num_experts": 5, "num_experts_per_tok": 2, "router_aux_loss_coef": 0.0},
    **{"moe_intermediate_size": 8, "shared_expert_intermediate_size": 11},
}
_MROPE = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [1, 1, 0], "mrope_interleaved": True}

LINEAR = {
    "qwen3 next": (
        "qwen3_next",
        {"linear_num_key_heads": 2, "linear_num_value_heads": 6, "full_attention_interval": 2, "mlp_only_layers": [1]}
        | _HEADS
        | _EXPERTS,
    ),
    "qwen3.5": (
        "qwen3_5_text",
        {"linear_num_key_heads": 1, "linear_num_value_heads": 3, "full_attention_interval": 3}
        | {"rope_parameters": _MROPE, "tie_word_embeddings": True}
        | _HEADS,
    ),
    "qwen3.5 moe": (
        "qwen3_5_moe_text",
        {"linear_num_key_heads": 5, "linear_num_value_heads": 5, "linear_conv_kernel_dim": 3, "intermediate_size": ...}
        | {"layer_types": ["full_attention", "linear_attention", "linear_attention"]}
        | _HEADS
        | _EXPERTS,
    ),
}
