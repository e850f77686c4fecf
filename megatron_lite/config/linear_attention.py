"""The options of Gated DeltaNet layers, under Megatron's names."""

from dataclasses import dataclass

from megatron_lite.config.options import OptionGroup, UnusedFlagRule, option
from megatron_lite.utils.errors import require

LINEAR_SHAPE_OPTIONS = (
    *("linear_num_key_heads", "linear_num_value_heads", "linear_key_head_dim", "linear_value_head_dim"),
    "linear_conv_kernel_dim",
)


@dataclass(frozen=True, kw_only=True)
class LinearAttentionOptions(OptionGroup):
    linear_attention_layers: tuple[int, ...] = option(
        (), "The layers, counted from 0, that have linear attention (the gated delta rule).", at_least=0
    )
    linear_num_key_heads: int = option(16, "The number of query and key heads in linear attention.", at_least=1)
    linear_num_value_heads: int = option(32, "The number of value heads in linear attention.", at_least=1)
    linear_key_head_dim: int = option(128, "The width of a query or a key in linear attention.", at_least=1)
    linear_value_head_dim: int = option(128, "The width of a value in linear attention.", at_least=1)
    linear_conv_kernel_dim: int = option(
        4, "The number of tokens that linear attention's convolution sees.", at_least=1
    )

    @property
    def linear_key_width(self) -> int:
        return self.linear_num_key_heads * self.linear_key_head_dim

    @property
    def linear_value_width(self) -> int:
        return self.linear_num_value_heads * self.linear_value_head_dim

    def check_linear_attention(self) -> None:
        keys, values = self.linear_num_key_heads, self.linear_num_value_heads
        require(
            values % keys == 0, f"--linear-num-value-heads {values} is not a multiple of --linear-num-key-heads {keys}."
        )

    def check_linear_attention_split(self, tp: int, cp: int) -> None:
        """Refuses a layout that these layers cannot take. They take any `cp`, which leaves their heads whole."""
        heads = self.linear_num_value_heads
        require(
            tp <= heads or not self.linear_attention_layers,
            f"--tp {tp} is more than the {heads} value heads of the model's linear attention. Each rank needs one.",
        )

    def unused_flag_rules(self) -> list[UnusedFlagRule]:
        when = "without --linear-attention-layers"
        return [UnusedFlagRule(not self.linear_attention_layers, LINEAR_SHAPE_OPTIONS, when)]
