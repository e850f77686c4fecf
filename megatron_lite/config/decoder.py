"""The architecture of a decoder-only transformer, such as Llama."""

import math
from collections.abc import Mapping
from dataclasses import MISSING, dataclass, replace
from typing import Any, Self

from megatron_lite.config.architecture import Architecture
from megatron_lite.config.experts import EXPERT_SHAPE_OPTIONS, ExpertOptions, expert_layers, layer_freq
from megatron_lite.config.options import UnusedFlagRule, option
from megatron_lite.utils.errors import require


@dataclass(frozen=True, kw_only=True)
class DecoderConfig(ExpertOptions, Architecture):
    """Architecture (a preset or a checkpoint supplies what is not given)."""

    shape_options = (
        *Architecture.shape_options,
        *("num_key_value_heads", "qkv_bias", "attention_output_bias", "mlp_bias", "qk_norm", "qk_norm_across_heads"),
        *EXPERT_SHAPE_OPTIONS,
    )

    num_key_value_heads: int = option(
        MISSING, "Key and value heads. Default: one for each query head.", aliases=("num_query_groups",), at_least=1
    )
    max_position_embeddings: int = option(2048, "The longest context that the model is meant for.", at_least=1)
    qkv_bias: bool = option(False, "Add biases to queries, keys and values.", aliases=("add_qkv_bias",))
    attention_output_bias: bool = option(False, "Add a bias to attention's output projection.")
    mlp_bias: bool = option(False, "Add biases to the MLP's projections.")
    qk_norm: bool = option(False, "Normalise each head's queries and keys.", aliases=("qk_layernorm",))
    qk_norm_across_heads: bool = option(False, "Normalise queries and keys over all heads at once, as OLMo does.")
    qkv_clip: float | None = option(None, "Clamp queries, keys and values to this size.", above=0)
    sliding_window: int | None = option(None, "Attend to this many tokens, the current one included.", at_least=1)
    full_attention_layers: tuple[int, ...] = option((), "Layers, from 0, that have no sliding window.", at_least=0)
    norm_epsilon: float = option(1e-5, "Added to the mean square in RMSNorm.", aliases=("layernorm_epsilon",), above=0)
    rope_theta: float = option(10000.0, "Base of the rotary frequencies.", aliases=("rotary_base",), above=1)
    rope_scaling: str = option("none", "How the context is stretched.", choices=("none", "linear", "llama3", "yarn"))
    rope_scaling_factor: float = option(1.0, "By how much it is stretched.", at_least=1)
    rope_original_length: int | None = option(None, "The context before stretching (llama3, yarn).", at_least=1)
    rope_slow_turns: float = option(1.0, "Channels with fewer turns in that context are fully stretched.", above=0)
    rope_fast_turns: float | None = option(
        None, "Channels with more turns are left alone. Default: 4 for llama3, 32 for yarn.", above=0
    )
    rope_attention_factor: float | None = option(None, "Scales cos and sin (yarn). Default: from the factor.", above=0)
    hidden_dropout: float = option(0.0, "Dropout before each residual sum.", at_least=0, below=1)
    attention_dropout: float = option(0.0, "Dropout on attention's probabilities.", at_least=0, below=1)
    init_method_std: float = option(0.02, "Standard deviation of the initial matrices.", above=0)

    def check(self) -> None:
        heads, kv_heads = self.num_attention_heads, self.num_key_value_heads
        require(
            heads % kv_heads == 0,
            f"--num-attention-heads {heads} is not a multiple of --num-key-value-heads {kv_heads}.",
        )
        require(self.head_size % 2 == 0, f"The head size is {self.head_size}, but rotary positions need an even one.")
        require(
            self.sliding_window or not self.full_attention_layers, "--full-attention-layers needs --sliding-window."
        )
        last = max(self.full_attention_layers, default=0)
        require(last < self.num_layers, f"--full-attention-layers has {last}, but {self.num_layers} count from 0.")
        require(
            self.rope_scaling != "none" or self.rope_scaling_factor == 1,
            f"--rope-scaling-factor {self.rope_scaling_factor} needs a kind of --rope-scaling.",
        )
        require(
            self.rope_scaling in ("none", "linear") or self.rope_original_length,
            f"--rope-scaling {self.rope_scaling} needs --rope-original-length, the context before stretching.",
        )
        require(not (self.qk_norm and self.qk_norm_across_heads), "Give --qk-norm or --qk-norm-across-heads, not both.")
        if self.num_experts:
            self.check_routing()
            require(self.expert_layers, f"--moe-layer-freq {self.moe_layer_freq} leaves no layer with experts.")
            require(not self.mlp_bias, "Experts have no biases, so --mlp-bias does not work with them.")

    def unused_flag_rules(self) -> list[UnusedFlagRule]:
        scaling = self.rope_scaling
        details = ["rope_original_length", "rope_slow_turns", "rope_fast_turns"]
        is_unstretched = scaling != "none" and self.rope_scaling_factor == 1
        return [
            *super().unused_flag_rules(),
            UnusedFlagRule(
                self.moe_ffn_hidden_size and len(self.expert_layers) == self.num_layers,
                ["ffn_hidden_size"],
                "as every layer has experts, of --moe-ffn-hidden-size",
            ),
            UnusedFlagRule(scaling in ("none", "linear"), details, f"with --rope-scaling {scaling}"),
            UnusedFlagRule(is_unstretched, ["rope_scaling", "rope_scaling_factor"], "while the scaling factor is 1"),
            UnusedFlagRule(scaling != "yarn", ["rope_attention_factor"], f"with --rope-scaling {scaling}"),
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
        """It is smaller for projections into the residual stream, whose variance would otherwise grow with depth."""
        return self.init_method_std / math.sqrt(2 * self.num_layers)

    @property
    def fast_turns(self) -> float:
        return self.rope_fast_turns or (32.0 if self.rope_scaling == "yarn" else 4.0)

    def window(self, layer: int) -> int | None:
        return None if layer in self.full_attention_layers else self.sliding_window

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
        shapes = super().shapes()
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

    def overridden(self, values: Mapping[str, Any], source: str) -> Self:
        if values.get("rope_scaling", self.rope_scaling) != self.rope_scaling:
            # The old kind's details mean something else to the new one.
            original = self.rope_original_length or self.max_position_embeddings
            fresh = {"rope_slow_turns": 1.0, "rope_fast_turns": None, "rope_attention_factor": None}
            values = {**fresh, "rope_scaling_factor": 1.0, "rope_original_length": original, **values}
        return super().overridden(values, source)
