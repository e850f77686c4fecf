"""The architecture of a T5."""

from collections.abc import Mapping
from dataclasses import MISSING, dataclass
from typing import Any, Self

from megatron_lite.config.architecture import Architecture
from megatron_lite.config.options import flag_name, option
from megatron_lite.utils.errors import require


@dataclass(frozen=True, kw_only=True)
class T5Config(Architecture):
    """T5's architecture (a preset or a checkpoint supplies what is not given)."""

    shape_options = (*Architecture.shape_options, "decoder_num_layers", "gated_mlp", "relative_attention_num_buckets")

    decoder_num_layers: int = option(
        MISSING, "The number of layers in the decoder. Default: as many as in the encoder.", at_least=1
    )
    gated_mlp: bool = option(False, "Multiply the MLP's activation by a second projection, as v1.1 does.")
    activation: str = option(
        "relu", "The MLP's activation. gelu_new is GELU's tanh form.", choices=("relu", "gelu", "gelu_new", "silu")
    )
    scale_outputs: bool = option(False, "Divide the head's input by the root of the hidden size, as the first T5 does.")
    relative_attention_num_buckets: int = option(
        32, "The number of buckets of relative positions, each of which has a bias.", at_least=4
    )
    relative_attention_max_distance: int = option(
        128, "The distance from which on all relative positions share one bucket.", at_least=2
    )
    decoder_start_id: int = option(0, "The decoder's first input, which is the padding token.", at_least=0)
    eos_id: int = option(1, "The token that ends a source and a target.", at_least=0)
    norm_epsilon: float = option(
        1e-6, "The epsilon that RMSNorm adds to the mean square.", aliases=("layernorm_epsilon",), above=0
    )
    hidden_dropout: float = option(0.1, "The rate of dropout everywhere but in attention.", at_least=0, below=1)
    attention_dropout: float = option(0.1, "The rate of dropout on attention's probabilities.", at_least=0, below=1)

    def check(self) -> None:
        require(
            self.relative_attention_max_distance > self.relative_attention_num_buckets // 2,
            "--relative-attention-max-distance must be above half of --relative-attention-num-buckets.",
        )
        for name in ("decoder_start_id", "eos_id"):
            token = getattr(self, name)
            require(
                token < self.vocab_size, f"{flag_name(name)} {token} is beyond the vocabulary of {self.vocab_size}."
            )

    @classmethod
    def from_values(cls, values: Mapping[str, Any]) -> Self:
        return super().from_values({"decoder_num_layers": values.get("num_layers", 0)} | dict(values))
