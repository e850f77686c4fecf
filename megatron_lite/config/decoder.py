"""The architecture of a decoder-only transformer, such as Llama."""

import math
from collections.abc import Mapping
from dataclasses import MISSING, dataclass, replace
from typing import Any, Self

from megatron_lite.config.architecture import Architecture
from megatron_lite.config.experts import EXPERT_SHAPE_OPTIONS, ExpertOptions, expert_layers, layer_freq
from megatron_lite.config.latent_attention import LATENT_SHAPE_OPTIONS, LatentAttentionOptions
from megatron_lite.config.linear_attention import LINEAR_SHAPE_OPTIONS, LinearAttentionOptions
from megatron_lite.config.options import UnusedFlagRule, flag_name, option
from megatron_lite.config.positions import PositionOptions
from megatron_lite.utils.errors import require

_LAYER_LISTS = ("full_attention_layers", "no_rope_layers", "linear_attention_layers")
# Latent attention has norms and heads of its own, and none of these.
_NOT_WITH_LATENT = ("qk_norm", "qk_norm_across_heads", "qkv_clip", "attention_output_gate")


@dataclass(frozen=True, kw_only=True)
class DecoderConfig(ExpertOptions, LinearAttentionOptions, LatentAttentionOptions, PositionOptions, Architecture):
    """Architecture (a preset or a checkpoint supplies what is not given)."""

    shape_options = (
        *Architecture.shape_options,
        *("num_key_value_heads", "qkv_bias", "attention_output_bias", "mlp_bias", "qk_norm", "qk_norm_across_heads"),
        *("normalization", "norm_zero_centered", "norm_placement", "gated_linear_unit", "position_embedding_type"),
        *("attention_sinks", "attention_output_gate", "multi_latent_attention", *LATENT_SHAPE_OPTIONS),
        *("linear_attention_layers", *LINEAR_SHAPE_OPTIONS),
        *EXPERT_SHAPE_OPTIONS,
    )

    num_key_value_heads: int = option(
        MISSING,
        "The number of key and value heads. Default: one for each query head.",
        aliases=("num_query_groups",),
        at_least=1,
    )
    qkv_bias: bool = option(False, "Add biases to queries, keys and values.", aliases=("add_qkv_bias",))
    attention_output_bias: bool = option(False, "Add a bias to attention's output projection.")
    mlp_bias: bool = option(False, "Add biases to the projections of the MLP and the experts.")
    qk_norm: bool = option(False, "Normalise each head's queries and keys.", aliases=("qk_layernorm",))
    qk_norm_across_heads: bool = option(False, "Normalise queries and keys over all heads at once, as OLMo does.")
    qkv_clip: float | None = option(None, "Clamp queries, keys and values to plus or minus this value.", above=0)
    sliding_window: int | None = option(None, "Attend to this many tokens, the current one included.", at_least=1)
    full_attention_layers: tuple[int, ...] = option(
        (), "The layers, counted from 0, that have no sliding window.", at_least=0
    )
    softmax_scale: float | None = option(
        None, "Multiply attention's scores by this. Default: head size ^ -0.5.", above=0
    )
    attention_softcap: float | None = option(None, "Soft-cap attention's scores at this value, with tanh.", above=0)
    attention_sinks: bool = option(
        False, "Give each head a learned sink: one more logit in its softmax, which has no value."
    )
    attention_output_gate: bool = option(False, "Multiply attention's heads by a learned sigmoid gate.")
    activation_func: str = option(
        "silu",
        "The MLP's activation. gelu_new is GELU's tanh form, relu2 is the square of ReLU, and clamped_swiglu is "
        "gpt-oss's.",
        choices=("silu", "gelu", "gelu_new", "relu", "relu2", "clamped_swiglu"),
    )
    gated_linear_unit: bool = option(True, "Multiply the MLP's activation by a second projection.")
    normalization: str = option(
        "rmsnorm",
        "The kind of norm. layernorm also subtracts the mean, and adds a bias.",
        choices=("rmsnorm", "layernorm"),
    )
    norm_epsilon: float = option(
        1e-5, "The epsilon that a norm adds to the mean square.", aliases=("layernorm_epsilon",), above=0
    )
    norm_zero_centered: bool = option(False, "Let norms multiply by 1 + their weight.", aliases=("apply_layernorm_1p",))
    norm_placement: str = option(
        "pre",
        "Normalise the inputs of attention and the MLP (pre), their outputs (post), or both (sandwich).",
        choices=("pre", "post", "sandwich"),
    )
    parallel_residual: bool = option(False, "Run the MLP on the layer's input, beside attention and not after it.")
    embedding_multiplier: float = option(1.0, "Multiply the embeddings by this.", above=0)
    residual_multiplier: float = option(1.0, "Multiply what a layer adds to the residual stream by this.", above=0)
    logits_scaling: float = option(1.0, "Divide the logits by this.", above=0)
    logit_softcap: float | None = option(None, "Soft-cap the logits at this value, with tanh.", above=0)
    embedding_dropout: float | None = option(
        0.0, "The rate of dropout on the embeddings. A GPT's follows --hidden-dropout.", at_least=0, below=1
    )
    hidden_dropout: float = option(0.0, "The rate of dropout before each residual sum.", at_least=0, below=1)
    attention_dropout: float = option(0.0, "The rate of dropout on attention's probabilities.", at_least=0, below=1)
    init_method_std: float = option(0.02, "The standard deviation of the initial matrices.", above=0)

    def check(self) -> None:
        heads, kv_heads = self.num_attention_heads, self.num_key_value_heads
        require(
            heads % kv_heads == 0,
            f"--num-attention-heads {heads} is not a multiple of --num-key-value-heads {kv_heads}.",
        )
        require(
            self.sliding_window or not self.full_attention_layers, "--full-attention-layers needs --sliding-window."
        )
        for name in _LAYER_LISTS:
            last = max(getattr(self, name), default=0)
            require(last < self.num_layers, f"{flag_name(name)} has {last}, but {self.num_layers} count from 0.")
        if self.position_embedding_type == "rope":
            self.check_rope(self.rotary_size)
        require(not (self.qk_norm and self.qk_norm_across_heads), "Give --qk-norm or --qk-norm-across-heads, not both.")
        require(
            not self.qk_norm_across_heads
            or (self.normalization == "rmsnorm" and not self.norm_zero_centered and not self.attention_output_gate),
            "--qk-norm-across-heads needs a plain RMSNorm, and does not work with --attention-output-gate.",
        )
        require(
            self.activation_func != "clamped_swiglu"
            or (len(self.expert_layers) == self.num_layers and not self.moe_shared_expert_intermediate_size),
            "--activation-func clamped_swiglu is for routed experts. It needs them in every layer, and no shared one.",
        )
        if self.multi_latent_attention:
            for name in _NOT_WITH_LATENT:
                require(not getattr(self, name), f"{flag_name(name)} does not work with --multi-latent-attention.")
        if self.linear_attention_layers:
            self.check_linear_attention()
        if self.num_experts:
            self.check_routing()
            require(self.expert_layers, f"--moe-layer-freq {self.moe_layer_freq} leaves no layer with experts.")
            require(
                self.gated_linear_unit and self.activation_func in ("silu", "clamped_swiglu"),
                "Experts need --gated-linear-unit, and --activation-func silu or clamped_swiglu.",
            )

    def unused_flag_rules(self) -> list[UnusedFlagRule]:
        parts = (ExpertOptions, LinearAttentionOptions, LatentAttentionOptions, PositionOptions)
        return [
            *(rule for part in parts for rule in part.unused_flag_rules(self)),
            UnusedFlagRule(
                self.moe_ffn_hidden_size and len(self.expert_layers) == self.num_layers,
                ["ffn_hidden_size"],
                "as every layer has experts, of --moe-ffn-hidden-size",
            ),
            UnusedFlagRule(self.activation_func != "clamped_swiglu", ["swiglu_limit"], "without clamped_swiglu"),
            UnusedFlagRule(not self.sliding_window, ["window_rope_theta"], "without --sliding-window"),
            UnusedFlagRule(
                self.multi_latent_attention,
                ["head_size", "num_key_value_heads", "rotary_percent"],
                "with --multi-latent-attention",
            ),
        ]

    @property
    def context_length(self) -> int:
        return self.max_position_embeddings

    @property
    def default_seq_length(self) -> int:
        return min(self.max_position_embeddings, 2048)

    def with_context(self, length: int) -> Self:
        return replace(self, max_position_embeddings=max(self.max_position_embeddings, length))

    @property
    def output_init_std(self) -> float:
        """Returns the smaller deviation of projections into the residual stream, whose variance grows with depth."""
        return self.init_method_std / math.sqrt(2 * self.num_layers)

    @property
    def embedding_dropout_rate(self) -> float:
        return self.hidden_dropout if self.embedding_dropout is None else self.embedding_dropout

    def window(self, layer: int) -> int | None:
        has_none = layer in self.full_attention_layers or layer in self.linear_attention_layers
        return None if has_none else self.sliding_window

    @property
    def query_size(self) -> int:
        """Channels of a head's query and key."""
        return self.qk_head_dim + self.qk_pos_emb_head_dim if self.multi_latent_attention else self.head_size

    @property
    def rotary_size(self) -> int:
        """Channels of a head that are rotated."""
        return self.qk_pos_emb_head_dim if self.multi_latent_attention else int(self.head_size * self.rotary_percent)

    @property
    def kv_width(self) -> int:
        return self.num_key_value_heads * self.head_size

    @property
    def expert_layers(self) -> tuple[int, ...]:
        return expert_layers(self.moe_layer_freq, self.num_layers) if self.num_experts else ()

    @property
    def expert_width(self) -> int:
        return self.moe_ffn_hidden_size or self.ffn_hidden_size

    def shapes(self) -> dict[str, Any]:
        """Returns the shape options, with one form for those that can be written in several or do not apply."""
        shapes = super().shapes() | {"linear_attention_layers": sorted(set(self.linear_attention_layers))}
        if self.has_learned_positions:
            shapes["max_position_embeddings"] = self.max_position_embeddings
        shapes |= dict.fromkeys(
            ("head_size", "num_key_value_heads") if self.multi_latent_attention else LATENT_SHAPE_OPTIONS
        )
        if not self.linear_attention_layers:
            shapes |= dict.fromkeys(LINEAR_SHAPE_OPTIONS)
        if not self.num_experts:
            return shapes | dict.fromkeys(EXPERT_SHAPE_OPTIONS[1:])
        layers = self.expert_layers
        return shapes | {
            "ffn_hidden_size": self.ffn_hidden_size if len(layers) < self.num_layers else None,
            "moe_ffn_hidden_size": self.expert_width,
            "moe_layer_freq": layer_freq([index in layers for index in range(self.num_layers)]),
        }

    @classmethod
    def from_values(cls, values: Mapping[str, Any]) -> Self:
        return super().from_values({"num_key_value_heads": values.get("num_attention_heads", 0)} | dict(values))

    @classmethod
    def fitted_preset(cls, preset: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
        """Returns a preset's options. A model with fewer layers than the preset has its first ones."""
        own = preset.get("num_layers", 0)
        count, values = given.get("num_layers", own), dict(preset)
        for name in (name for name in _LAYER_LISTS if preset.get(name) and name not in given):
            require(count <= own, f"The preset's {flag_name(name)} are for {own} layers. Give them for {count}.")
            values[name] = tuple(index for index in preset[name] if index < count)
        if "moe_layer_freq" in preset and count < own:
            with_experts = expert_layers(preset["moe_layer_freq"], own)
            values["moe_layer_freq"] = layer_freq([index in with_experts for index in range(count)])
        return values

    def overridden(self, values: Mapping[str, Any], source: str) -> Self:
        rows = values.get("max_position_embeddings", self.max_position_embeddings)
        require(
            rows == self.max_position_embeddings or not self.has_learned_positions,
            f"--max-position-embeddings is {rows}, but {source} has learned {self.max_position_embeddings} positions.",
        )
        if values.get("rope_scaling", self.rope_scaling) != self.rope_scaling:
            # The old kind's details mean something else to the new one.
            original = self.rope_original_length or self.max_position_embeddings
            fresh = {
                "rope_slow_turns": 1.0,
                "rope_fast_turns": None,
                "rope_attention_factor": None,
                "rope_truncate": True,
            }
            values = {**fresh, "rope_scaling_factor": 1.0, "rope_original_length": original, **values}
        return super().overridden(values, source)
