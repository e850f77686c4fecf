"""Megatron's flags that are our options under another name, or that several of ours follow from."""

from typing import Any

# Switches, and the options that each sets.
SWITCHES: dict[str, dict[str, Any]] = {
    "--swiglu": {"activation_func": "silu", "gated_linear_unit": True},
    "--squared-relu": {"activation_func": "relu2", "gated_linear_unit": False},
    "--openai-gelu": {"activation_func": "gelu_new", "gated_linear_unit": False},
    "--disable-bias-linear": {"attention_output_bias": False, "mlp_bias": False},
    "--untie-embeddings-and-output-weights": {"tie_embeddings": False},
    "--use-rotary-position-embeddings": {"position_embedding_type": "rope"},
    "--use-rope-scaling": {"rope_scaling": "llama3"},
    "--yarn-correction-range-round-to-int": {"rope_truncate": True},
    "--no-yarn-correction-range-round-to-int": {"rope_truncate": False},
    "--recompute-activations": {"recompute_granularity": "selective"},
    "--use-torch-fsdp2": {"zero_stage": 3},
    "--use-megatron-fsdp": {"zero_stage": 3},
    "--optimizer-cpu-offload": {"offload": True},
    "--cpu-optimizer": {"offload": True},
}
# Flags with one value: our option, and the value's type.
RENAMED: dict[str, tuple[str, type]] = {
    "--rotary-position-embeddings-theta": ("rope_theta", float),
    "--yarn-original-max-position-embeddings": ("rope_original_length", int),
    "--yarn-beta-fast": ("rope_fast_turns", float),
    "--yarn-beta-slow": ("rope_slow_turns", float),
    "--null-tokenizer-eod-id": ("eod_id", int),
    "--moe-expert-parallel-size": ("ep", int),
    "--persistent-save-interval": ("save_interval", int),
    "--kill-switch-file": ("kill_switch_path", str),
}
# Values of our own options, as Megatron spells them. None leaves the choice to us.
VALUES: dict[str, dict[str, str | None]] = {
    "normalization": {"LayerNorm": "layernorm", "RMSNorm": "rmsnorm"},
    "attention_backend": {"fused": "cudnn", "auto": None, "unfused": None, "local": None},
}
# Flags that translation.py has a rule for: the value's type, or bool for a switch, and what they come to.
DERIVED: dict[str, tuple[type, str]] = {
    "--group-query-attention": (bool, "One key and value head, unless --num-query-groups is given"),
    "--no-bias-gelu-fusion": (bool, "The exact GELU as Megatron's default, where its fused kernel has the tanh form"),
    "--use-te-activation-func": (bool, "The tanh form of GELU as Megatron's default, even with --no-bias-gelu-fusion"),
    "--no-position-embedding": (bool, "--position-embedding-type none, unless the positions are rotary"),
    "--quick-geglu": (bool, "--activation-func clamped_swiglu, with an offset of 1 and a clamp of 7"),
    "--glu-linear-offset": (float, "The offset of --quick-geglu, which must be 1"),
    "--activation-func-clamp-value": (float, "The clamp of --quick-geglu, which must be 7"),
    "--softmax-type": (str, "learnable is --attention-sinks"),
    "--window-size": (str, "LEFT,0 is a --sliding-window of LEFT + 1"),
    "--window-attn-skip-freq": (str, "--full-attention-layers"),
    "--no-rope-freq": (str, "--no-rope-layers"),
    "--experimental-attention-variant": (str, "gated_delta_net or gdn, together with --linear-attention-freq"),
    "--linear-attention-freq": (str, "--linear-attention-layers"),
    "--rotary-seq-len-interpolation-factor": (float, "--rope-scaling linear, with that factor"),
    "--rope-type": (str, "Whether latent attention has YaRN, as it does by default, or plain rope"),
    "--rotary-scaling-factor": (float, "--rope-scaling yarn, with that factor"),
    "--mscale": (float, "YaRN's --rope-attention-factor"),
    "--mscale-all-dim": (float, "YaRN's --rope-attention-factor, and latent attention's --softmax-scale"),
    "--padded-vocab-size": (int, "--vocab-size, which it replaces"),
    "--num-layers-per-virtual-pipeline-stage": (int, "--virtual-stages"),
    "--lr-warmup-tokens": (int, "--lr-warmup-samples"),
    "--lr-decay-tokens": (int, "--lr-decay-samples"),
}
TRANSLATED = (*SWITCHES, *RENAMED, *DERIVED)
