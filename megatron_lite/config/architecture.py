"""The sizes that every family of models has."""

from collections.abc import Collection, Mapping
from dataclasses import MISSING, dataclass, replace
from typing import Any, ClassVar, Self

from megatron_lite.config.options import OptionGroup, flag_name, option
from megatron_lite.utils.errors import UserError, require


@dataclass(frozen=True, kw_only=True)
class Architecture(OptionGroup):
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

    num_layers: int = option(MISSING, "The number of transformer layers. For a T5, that of the encoder.", at_least=1)
    hidden_size: int = option(MISSING, "The width of the residual stream.", at_least=1)
    num_attention_heads: int = option(MISSING, "The number of query heads.", at_least=1)
    head_size: int = option(
        MISSING,
        "The width of an attention head. Default: the hidden size divided by the heads.",
        aliases=("kv_channels",),
        at_least=2,
    )
    ffn_hidden_size: int = option(MISSING, "The width of the MLP. Default: 4 x the hidden size.", at_least=1)
    vocab_size: int = option(
        MISSING,
        "The number of rows in the embedding. --tokenizer can supply it. A size above that of --load adds rows.",
        at_least=1,
    )
    tie_embeddings: bool = option(False, "Use the embedding as the output layer too.")

    @classmethod
    def from_values(cls, values: Mapping[str, Any]) -> Self:
        hidden, heads = values.get("hidden_size", 0), values.get("num_attention_heads", 0)
        require(
            heads < 1 or "head_size" in values or hidden % heads == 0,
            f"--hidden-size {hidden} is not a multiple of --num-attention-heads {heads}. Give --head-size.",
        )
        return super().from_values({"ffn_hidden_size": 4 * hidden, "head_size": hidden // max(heads, 1)} | dict(values))

    @classmethod
    def fitted_preset(cls, preset: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
        """Returns a preset's options, fitted to the number of layers among the `given` ones."""
        return dict(preset)

    @property
    def attention_width(self) -> int:
        return self.num_attention_heads * self.head_size

    @property
    def context_length(self) -> int | None:
        """Returns the longest sample that the model is meant for, if it has a limit."""
        return None

    @property
    def default_seq_length(self) -> int:
        return 512

    def with_context(self, length: int) -> Self:
        """Returns this architecture with a context of at least that length."""
        return self

    def without_dropout(self, kept: Collection[str] = ()) -> Self:
        """Returns this architecture with every rate of dropout at 0, but for the `kept` options."""
        names = [name for name in self.options() if name.endswith("_dropout") and name not in kept]
        rates: dict[str, Any] = {name: 0.0 for name in names if getattr(self, name)}
        return replace(self, **rates)

    def overridden(self, values: Mapping[str, Any], source: str) -> Self:
        """Returns this stored architecture with the user's flags applied, as far as its weights allow."""
        fixed = {name: value for name, value in values.items() if name in self.shape_options}
        try:
            is_same = replace(self, **fixed).shapes() == self.shapes()
        except UserError:
            is_same = False
        for name, value in fixed.items():
            require(
                is_same or value == getattr(self, name),
                f"{flag_name(name)} is {value}, but the weights in {source} have {getattr(self, name)}. "
                "The checkpoint supplies the architecture, so leave that flag out.",
            )
        return replace(self, **{name: values[name] for name in self.options() if name in values})

    def shapes(self) -> dict[str, Any]:
        """Returns what two architectures must have in common to share their weights."""
        return {name: getattr(self, name) for name in self.shape_options}

    def require_divisible(self, ranks: int) -> None:
        for count, what in (
            (self.num_attention_heads, "attention heads"),
            (self.ffn_hidden_size, "MLP channels"),
            (self.vocab_size, "vocabulary entries"),
        ):
            require(ranks <= count, f"--tp {ranks} is more than the model's {count} {what}. Each rank needs one.")


@dataclass(frozen=True, kw_only=True)
class ModelChoice(OptionGroup):
    """Model."""

    model: str | None = option(
        None, "A preset, such as llama3-8b or t5-base; a wrong name lists them all. Other flags override its values."
    )
    keep_tokens: str | None = option(
        None,
        "Trim the vocabulary of --load to that of --tokenizer. This file is a JSON array with the old id of each new "
        "token.",
        aliases=("keep_tokens_path",),
    )
    moe_use_upcycling: bool = option(
        False, "Copy the MLPs of a dense --load into --num-experts experts. convert does so without this flag."
    )
    moe_upcycling_granularity: int = option(
        1, "When upcycling, cut each copy of an MLP into this many experts.", at_least=1
    )
    base_model: str | None = option(
        None, "The model that a checkpoint's LoRA adapters were trained on, if it has moved since."
    )
