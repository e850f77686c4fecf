"""The sizes that every family of models has."""

from collections.abc import Mapping
from dataclasses import MISSING, dataclass, replace
from typing import Any, ClassVar, Self

from megatron_lite.config.options import Settings, flag_name, option
from megatron_lite.errors import require


@dataclass(frozen=True, kw_only=True)
class Architecture(Settings):
    family: ClassVar[str]
    # Changing one of these changes which tensors there are, or their shapes.
    shape_options: ClassVar[tuple[str, ...]] = (
        "num_layers",
        "hidden_size",
        "num_attention_heads",
        "head_size",
        "ffn_hidden_size",
        "vocab_size",
        "tie_embeddings",
    )

    num_layers: int = option(MISSING, "Transformer layers; of a T5, the encoder's.", at_least=1)
    hidden_size: int = option(MISSING, "Width of the residual stream.", at_least=1)
    num_attention_heads: int = option(MISSING, "Query heads.", at_least=1)
    head_size: int = option(MISSING, "Default: hidden size / heads.", aliases=("kv_channels",), at_least=2)
    ffn_hidden_size: int = option(MISSING, "Width of the MLP. Default: 4 x hidden size.", at_least=1)
    vocab_size: int = option(MISSING, "Rows of the embedding. --tokenizer can supply it.", at_least=1)
    tie_embeddings: bool = option(False, "Use the embedding as the output layer too.")

    @classmethod
    def from_flags(cls, given: Mapping[str, Any]) -> Self:
        hidden, heads = given.get("hidden_size", 0), given.get("num_attention_heads", 0)
        require(
            heads < 1 or "head_size" in given or hidden % heads == 0,
            f"--hidden-size {hidden} is not a multiple of --num-attention-heads {heads}. Give --head-size.",
        )
        return super().from_flags({"ffn_hidden_size": 4 * hidden, "head_size": hidden // max(heads, 1)} | dict(given))

    @property
    def attention_width(self) -> int:
        return self.num_attention_heads * self.head_size

    def overridden(self, given: Mapping[str, Any], source: str) -> Self:
        """This stored architecture with the user's flags applied, as far as its weights allow."""
        for name in self.shape_options:
            stored = getattr(self, name)
            require(
                given.get(name, stored) == stored,
                f"{flag_name(name)} is {given.get(name)}, but the weights in {source} have {stored}. "
                "The checkpoint supplies the architecture, so leave that flag out.",
            )
        return replace(self, **{name: given[name] for name in self.options() if name in given})

    def require_divisible(self, ranks: int) -> None:
        for count, what in (
            (self.num_attention_heads, "attention heads"),
            (self.ffn_hidden_size, "MLP channels"),
            (self.vocab_size, "vocabulary entries"),
        ):
            require(ranks <= count, f"--tp {ranks} is more than the model's {count} {what}. Each rank needs one.")
