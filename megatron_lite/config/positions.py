"""How a decoder tells its tokens' positions."""

from dataclasses import dataclass

from megatron_lite.config.options import OptionGroup, UnusedFlagRule, option
from megatron_lite.utils.errors import require


@dataclass(frozen=True, kw_only=True)
class PositionOptions(OptionGroup):
    max_position_embeddings: int = option(2048, "The longest context that the model is meant for.", at_least=1)
    position_embedding_type: str = option(
        "rope",
        "rope rotates queries and keys, and learned_absolute adds a learned row for each position.",
        choices=("rope", "learned_absolute", "none"),
    )
    rope_theta: float = option(10000.0, "The base of RoPE's frequencies.", aliases=("rotary_base",), above=1)
    rotary_percent: float = option(1.0, "The fraction of each head that RoPE rotates, up to 1.", above=0)
    rotary_interleaved: bool = option(False, "Rotate neighbouring channels together, and not those half a head apart.")
    no_rope_layers: tuple[int, ...] = option((), "The layers, counted from 0, that have no RoPE.", at_least=0)
    window_rope_theta: float | None = option(
        None, "RoPE's base in the layers with a sliding window, to which --rope-scaling then does not apply.", above=1
    )
    rope_scaling: str = option(
        "none", "How RoPE is scaled to a longer context.", choices=("none", "linear", "llama3", "yarn", "longrope")
    )
    rope_scaling_factor: float = option(1.0, "The factor by which --rope-scaling stretches the context.", at_least=1)
    rope_original_length: int | None = option(
        None, "The context length before scaling, which llama3, yarn and longrope need.", at_least=1
    )
    rope_slow_turns: float = option(
        1.0,
        "Frequencies that turn fewer times than this in the original context are fully scaled. It is llama3's "
        "low_freq_factor and yarn's beta_slow.",
        above=0,
    )
    rope_fast_turns: float | None = option(
        None,
        "Frequencies that turn more times than this in the original context are not scaled. It is llama3's "
        "high_freq_factor and yarn's beta_fast. Default: 4 and 32.",
        above=0,
    )
    rope_truncate: bool = option(
        True, "Under yarn, round the ends of the range of partly scaled frequencies to whole channels."
    )
    rope_attention_factor: float | None = option(
        None,
        "Under yarn and longrope, multiply cos and sin by this. Default: derived from --rope-scaling-factor.",
        above=0,
    )
    rope_short_factors: tuple[float, ...] = option(
        (), "Under longrope, each frequency's scaling in a run whose samples fit the original context.", above=0
    )
    rope_long_factors: tuple[float, ...] = option(
        (), "Under longrope, each frequency's scaling in a run with longer samples.", above=0
    )

    @property
    def fast_turns(self) -> float:
        return self.rope_fast_turns or (32.0 if self.rope_scaling == "yarn" else 4.0)

    @property
    def has_learned_positions(self) -> bool:
        return self.position_embedding_type == "learned_absolute"

    def check_rope(self, channels: int) -> None:
        """Checks RoPE's options, for a head of which that many `channels` are rotated."""
        require(self.rotary_percent <= 1, f"--rotary-percent is {self.rotary_percent}, but must be at most 1.")
        require(
            channels > 0 and channels % 2 == 0,
            f"The head size is {channels}, but rotary positions need an even one."
            if self.rotary_percent == 1
            else f"--rotary-percent {self.rotary_percent} rotates {channels} channels, but they must make pairs.",
        )
        require(
            self.rope_scaling != "none" or self.rope_scaling_factor == 1,
            f"--rope-scaling-factor {self.rope_scaling_factor} needs a kind of --rope-scaling.",
        )
        require(
            self.rope_scaling in ("none", "linear") or self.rope_original_length,
            f"--rope-scaling {self.rope_scaling} needs --rope-original-length, the context before stretching.",
        )
        require(
            self.rope_scaling != "longrope"
            or len(self.rope_short_factors) == len(self.rope_long_factors) == channels // 2,
            f"--rope-scaling longrope needs {channels // 2} --rope-short-factors and as many --rope-long-factors.",
        )

    def unused_flag_rules(self) -> list[UnusedFlagRule]:
        if (kind := self.position_embedding_type) != "rope":
            rotary = set(PositionOptions.options()) - {"max_position_embeddings", "position_embedding_type"}
            return [UnusedFlagRule(True, rotary, f"with --position-embedding-type {kind}")]
        scaling, when = self.rope_scaling, f"with --rope-scaling {self.rope_scaling}"
        is_unstretched = scaling not in ("none", "longrope") and self.rope_scaling_factor == 1
        return [
            UnusedFlagRule(
                scaling in ("none", "linear"), ["rope_original_length", "rope_slow_turns", "rope_fast_turns"], when
            ),
            UnusedFlagRule(is_unstretched, ["rope_scaling", "rope_scaling_factor"], "while the scaling factor is 1"),
            UnusedFlagRule(scaling not in ("yarn", "longrope"), ["rope_attention_factor"], when),
            UnusedFlagRule(scaling != "yarn", ["rope_truncate"], when),
            UnusedFlagRule(scaling == "longrope", ["rope_slow_turns", "rope_fast_turns"], when),
            UnusedFlagRule(scaling != "longrope", ["rope_short_factors", "rope_long_factors"], when),
        ]
