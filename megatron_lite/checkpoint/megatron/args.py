"""The architecture that the `args` in a checkpoint of Megatron-LM describe."""

import math
from collections.abc import Iterator
from typing import Any, TypeVar

from megatron_lite.checkpoint.megatron.pickles import Placeholder
from megatron_lite.config.decoder import DecoderConfig
from megatron_lite.config.experts import layer_freq
from megatron_lite.utils.errors import require

Value = TypeVar("Value")

# Settings that change what the weights compute in a way that is not read, unless they are unset, false or 0.
_UNSUPPORTED = (
    *("apply_residual_connection_post_layernorm", "quick_geglu", "glu_linear_offset", "activation_func_clamp_value"),
    *("qk_l2_norm", "use_mup", "enable_mhc_connections", "experimental_attention_variant", "linear_attention_type"),
    *("is_hybrid_model", "hybrid_override_pattern", "hybrid_layer_pattern", "heterogeneous_layers_config_path"),
    *("decoder_num_layers", "retro_add_retriever", "spec", "yaml_cfg", "attention_output_gate", "moe_extended_tp"),
    *("moe_latent_size", "moe_apply_probs_on_input", "moe_router_topk_limited_devices", "moe_router_force_biased"),
    *("moe_router_force_load_balancing", "moe_mlp_glu_interleave_size", "moe_shared_expert_glu_interleave_size"),
    # Those of well-known forks.
    *("geglu", "glu_activation", "use_alibi_mask", "use_alibi_position_embeddings", "parallel_attn", "use_post_ln"),
)
_NOT_APPLIED = {
    "moe_expert_capacity_factor": "no token is dropped here",
    "moe_expert_rank_capacity_factor": "no token is dropped here",
    "moe_input_jitter_eps": "routers get no noise here",
    "qk_clip": "the weights of queries and keys are not rescaled here",
}
_BALANCING_TYPES = ("aux_loss", "seq_aux_loss", "global_aux_loss", "none")
_LLAMA3_FACTOR, _LLAMA3_CONTEXT = 8.0, 8192


class Args:
    """Typed access to the stored namespace. A setting that its release did not have yet takes the default."""

    def __init__(self, namespace: Any) -> None:
        values = namespace.state if isinstance(namespace, Placeholder) else namespace
        require(isinstance(values, dict), "The checkpoint's args are no namespace of settings.")
        self.values: dict[str, Any] = {name: value for name, value in values.items() if value is not None}
        # Megatron-DeepSpeed's names, and its way to say that there are no experts.
        if self.values.get("num_experts") == [1]:
            del self.values["num_experts"]
        if "rope_theta" in self.values:
            self.values["rotary_base"] = self.values["rope_theta"]
        if "num_key_value_heads" in self.values:
            self.values |= {"group_query_attention": True, "num_query_groups": self.values["num_key_value_heads"]}

    def get(self, name: str, default: Value) -> Value:
        """Returns a setting, which must have the type of its default."""
        value = self.values.get(name, default)
        kinds = (int, float) if type(default) is float else type(default)
        require(isinstance(value, kinds), f"{name} is {value!r}, which is no {type(default).__name__}.")
        return type(default)(value)  # type: ignore[call-arg]

    def number(self, name: str, default: int | None = None) -> int:
        require(name in self.values or default, f"{name} is missing.")
        value = self.get(name, default or 0)
        require(value > 0, f"{name} is {value}, but must be at least 1.")
        return value

    def per_layer(self, name: str) -> list[bool] | None:
        """Returns a setting that lists a 0 or 1 for each layer, or None if it is a number."""
        value = self.values.get(name)
        if not isinstance(value, list):
            return None
        fits = len(value) == self.number("num_layers") and all(each in (0, 1) for each in value)
        require(fits, f"{name} is {value!r}, but must have a 0 or 1 for each layer.")
        return [bool(each) for each in value]


def read_architecture(args: Args, is_legacy: bool) -> DecoderConfig:
    """Returns what Megatron's GPT computes with these args. The vocabulary is left for the caller to settle."""
    for name in _UNSUPPORTED:
        require(not args.values.get(name), f"{name} is {args.values.get(name)!r}, which is not supported.")
    softmax, has_bias = args.get("softmax_type", "vanilla"), args.get("add_bias_linear", True)
    require(softmax in ("vanilla", "learnable"), f"softmax_type is {softmax!r}, which is not supported.")
    values: dict[str, Any] = {
        **{name: args.number(name) for name in ("num_layers", "hidden_size", "num_attention_heads")},
        "ffn_hidden_size": args.number("ffn_hidden_size", 4 * args.number("hidden_size")),
        "max_position_embeddings": args.number("max_position_embeddings"),
        "vocab_size": 1,
        "tie_embeddings": not args.get("untie_embeddings_and_output_weights", False),
        "qkv_bias": has_bias or args.get("add_qkv_bias", False),
        "attention_output_bias": has_bias,
        "mlp_bias": has_bias,
        "qk_norm": args.get("qk_layernorm", False) and not is_legacy,
        "attention_sinks": softmax == "learnable",
        "gated_linear_unit": args.get("swiglu", False),
        "activation_func": _activation(args, is_legacy),
        "normalization": args.get("normalization", "LayerNorm").lower(),
        "norm_epsilon": _epsilon(args),
        "norm_zero_centered": args.get("apply_layernorm_1p", args.get("layernorm_zero_centered_gamma", False)),
        "hidden_dropout": args.get("hidden_dropout", 0.1),
        "embedding_dropout": None,  # the same
        "attention_dropout": args.get("attention_dropout", 0.1),
        "init_method_std": args.get("init_method_std", 0.02),
    }
    if "kv_channels" in args.values:
        values["head_size"] = args.number("kv_channels")
    if "softmax_scale" in args.values:
        values["softmax_scale"] = args.get("softmax_scale", 1.0)
    if args.get("group_query_attention", False):
        values["num_key_value_heads"] = args.number("num_query_groups", values["num_attention_heads"])
    values |= _latent_attention(args) if args.get("multi_latent_attention", False) else _positions(args)
    if args.values.get("window_size") and not is_legacy:
        values |= _window(args)
    if args.get("num_experts", 0):
        require(not is_legacy, "num_experts is set for a legacy model, whose SwitchMLP is not supported.")
        values |= _experts(args)
    return DecoderConfig.from_values(values)


def recorded_vocab_size(args: Args, rows: int) -> int | None:
    """Returns the size that an embedding of that many rows was padded from. Most runs leave it to their tokenizer."""
    size = args.get("vocab_size", 0)
    if size and size < rows and args.values.get("tokenizer_type") == "NullTokenizer":
        size += 1  # most releases add its end of document
    multiple = args.get("make_vocab_size_divisible_by", 128) * args.number("tensor_model_parallel_size", 1)
    return size if 0 < size <= rows < size + multiple else None


def args_notices(args: Args, is_legacy: bool) -> Iterator[str]:
    for name, reason in _NOT_APPLIED.items():
        if args.values.get(name):
            yield f"Megatron's {name} is not applied: {reason}."
    if args.get("num_experts", 0) and len(_listed(args, "moe_router_load_balancing_type", "aux_loss")) > 1:
        yield "Of Megatron's several balancing losses, only the first is applied."
    # These are recorded whether or not the script that built the model passed them on.
    doubt = "{} is taken from the args, though {} ignores it. If that trained this model, give {}."
    if args.get("use_rope_scaling", False) and args.get("rope_scaling_factor", _LLAMA3_FACTOR) != _LLAMA3_FACTOR:
        yield doubt.format("rope_scaling_factor", "NVIDIA's pretrain_gpt.py", "--rope-scaling-factor 8")
    if args.values.get("rotary_seq_len_interpolation_factor") and not is_legacy:
        script = "pretrain_gpt.py before megatron-core 0.19"
        yield doubt.format("rotary_seq_len_interpolation_factor", script, "--rope-scaling none")
    if is_legacy and args.get("rotary_base", 10000.0) != 10000 and "rope_theta" not in args.values:
        yield doubt.format("rotary_base", "NVIDIA's legacy model", "--rope-theta 10000")


def _epsilon(args: Args) -> float:
    return args.get("norm_epsilon", args.get("layernorm_epsilon", 1e-5))


def _activation(args: Args, is_legacy: bool) -> str:
    if args.get("swiglu", False):
        return "silu"
    if args.get("squared_relu", False):
        return "relu2"
    # The fused kernels compute the tanh form. Only the legacy model reads openai_gelu.
    is_fused = args.get("bias_gelu_fusion", False) and args.get("add_bias_linear", True)
    is_tanh = args.get("openai_gelu", False) if is_legacy else args.get("use_te_activation_func", False)
    return "gelu_new" if is_fused or is_tanh else "gelu"


def _positions(args: Args) -> dict[str, Any]:
    kind = args.get(
        "position_embedding_type", "learned_absolute" if args.get("add_position_embedding", True) else "none"
    )
    kind = "rope" if args.get("use_rotary_position_embeddings", False) else kind
    if kind in ("learned_absolute", "none"):
        return {"position_embedding_type": kind}
    require(kind in ("rope", "yarn"), f"position_embedding_type is {kind!r}, which is not supported.")
    values = {
        "rope_theta": args.get("rotary_base", 10000.0),
        "rotary_interleaved": args.get("rotary_interleaved", False),
        "no_rope_layers": _marked_layers(args, "no_rope_freq", mark=True),
    }
    if kind == "yarn":
        return values | _yarn(args, "yarn_")
    values["rotary_percent"] = args.get("rotary_percent", 1.0)
    stretch = args.get("rotary_seq_len_interpolation_factor", 1.0)
    if args.get("use_rope_scaling", False):
        require(stretch == 1, "rotary_seq_len_interpolation_factor is not supported together with use_rope_scaling.")
        factor = args.get("rope_scaling_factor", _LLAMA3_FACTOR)
        values |= {"rope_scaling": "llama3", "rope_scaling_factor": factor, "rope_original_length": _LLAMA3_CONTEXT}
    elif stretch != 1:
        values |= {"rope_scaling": "linear", "rope_scaling_factor": stretch}
    return values


def _yarn(args: Args, prefix: str) -> dict[str, Any]:
    factor = args.get("rotary_scaling_factor", 1.0)
    if factor == 1:
        return {}
    return {
        "rope_scaling": "yarn",
        "rope_scaling_factor": factor,
        "rope_original_length": args.number(f"{prefix}original_max_position_embeddings", 4096),
        "rope_fast_turns": args.get(f"{prefix}beta_fast", 32.0),
        "rope_slow_turns": args.get(f"{prefix}beta_slow", 1.0),
        "rope_truncate": args.get("yarn_correction_range_round_to_int", True),
        "rope_attention_factor": _yarn_scale(args, "mscale", 1.0) / _yarn_scale(args, "mscale_all_dim", 0.0),
    }


def _yarn_scale(args: Args, name: str, default: float) -> float:
    return 1 + 0.1 * args.get(name, default) * math.log(max(1, args.get("rotary_scaling_factor", 1.0)))


def _latent_attention(args: Args) -> dict[str, Any]:
    require(args.get("qk_layernorm", False), "multi_latent_attention without qk_layernorm is not supported.")
    found = {"rotary_percent": args.get("rotary_percent", 1.0), "no_rope_freq": args.values.get("no_rope_freq")}
    for name, needed in (("rotary_percent", 1), ("no_rope_freq", None)):
        require(found[name] == needed, f"{name} is {found[name]}, but multi_latent_attention needs {needed} here.")
    sizes = {name: args.number(name) for name in ("kv_lora_rank", "qk_head_dim", "qk_pos_emb_head_dim", "v_head_dim")}
    values = sizes | {
        "multi_latent_attention": True,
        "q_lora_rank": args.get("q_lora_rank", 0) or None,
        "latent_norm_epsilon": _epsilon(args),
        "qk_norm": False,  # its norms are part of the layer
        "qkv_bias": False,
        "rope_theta": args.get("rotary_base", 10000.0),
        "rotary_interleaved": True,
    }
    # megatron-core 0.14, which added cache_mla_latents, also changed which settings these two come from.
    is_older = "cache_mla_latents" not in args.values
    scale = _yarn_scale(args, "mscale", 1.0) if is_older else _yarn_scale(args, "mscale_all_dim", 0.0)
    if scale != 1:
        values["softmax_scale"] = scale**2 / math.sqrt(sizes["qk_head_dim"] + sizes["qk_pos_emb_head_dim"])
    yarn = _yarn(args, "") if args.get("rope_type", "yarn") == "yarn" else {}
    if yarn and is_older:
        yarn["rope_original_length"] = args.number("max_position_embeddings")
    return values | yarn


def _window(args: Args) -> dict[str, Any]:
    window = args.values["window_size"]
    is_causal = isinstance(window, tuple | list) and len(window) == 2 and type(window[0]) is int and window[1] == 0
    require(is_causal, f"window_size is {window!r}, but only a causal one, (N, 0), is supported.")
    if window[0] == -1:
        return {}
    full = _marked_layers(args, "window_attn_skip_freq", mark=False)
    return {"sliding_window": window[0] + 1, "full_attention_layers": full}  # ours counts the token itself


def _marked_layers(args: Args, name: str, mark: bool) -> tuple[int, ...]:
    """Returns the layers for which a list has that mark, or the last of every N."""
    if listed := args.per_layer(name):
        return tuple(layer for layer, each in enumerate(listed) if each == mark)
    period = args.get(name, 0)
    return tuple(range(period - 1, args.number("num_layers"), period)) if period else ()


def _experts(args: Args) -> dict[str, Any]:
    kinds = _listed(args, "moe_router_load_balancing_type", "aux_loss")
    for kind in kinds:
        require(kind in _BALANCING_TYPES, f"moe_router_load_balancing_type is {kind!r}, which is not supported.")
    layers, shared = args.per_layer("moe_layer_freq"), args.get("moe_shared_expert_intermediate_size", 0)
    defaults = {
        **{"num_experts": 0, "moe_router_topk": 2, "moe_router_score_function": "softmax"},
        **{"moe_router_pre_softmax": False, "moe_router_enable_expert_bias": False},
        **{"moe_router_bias_update_rate": 1e-3, "moe_z_loss_coeff": 0.0},
    }
    values = {name: args.get(name, default) for name, default in defaults.items()} | {
        "moe_ffn_hidden_size": args.get("moe_ffn_hidden_size", 0) or None,
        "moe_layer_freq": layer_freq(layers) if layers else str(args.number("moe_layer_freq", 1)),
        "moe_shared_expert_intermediate_size": shared,
        "moe_shared_expert_gate": bool(shared) and args.get("moe_shared_expert_gate", False),
        "moe_router_topk_scaling_factor": args.get("moe_router_topk_scaling_factor", 1.0) or 1.0,
        "moe_router_load_balancing_type": kinds[0],
        "moe_aux_loss_coeff": _listed(args, "moe_aux_loss_coeff", 0.0)[0],
    }
    if args.get("moe_router_group_topk", 0):
        values |= {name: args.number(name) for name in ("moe_router_num_groups", "moe_router_group_topk")}
    return values


def _listed(args: Args, name: str, default: object) -> list[Any]:
    value = args.values.get(name, default)
    return value if isinstance(value, list) and value else [value]
