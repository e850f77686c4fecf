"""Low-rank adapters (Hu et al., 2021), as PEFT defines them."""

from collections.abc import Mapping
from dataclasses import MISSING, dataclass, field
from typing import Any, Self

from megatron_lite.config.options import OptionGroup, option


@dataclass(frozen=True, kw_only=True)
class LoraConfig(OptionGroup):
    """LoRA."""

    lora_rank: int = option(MISSING, "Freeze the model, and train adapters of this rank.", at_least=1)
    lora_alpha: float = option(
        MISSING, "Scale the adapters by this divided by the rank. Default: twice the rank.", above=0
    )
    lora_dropout: float = option(0.0, "The rate of dropout on an adapter's input.", at_least=0, below=1)
    lora_targets: tuple[str, ...] = option(
        (),
        "The projections to adapt, by the end of their Hugging Face names, such as q_proj, or q. Default: all but the "
        "head.",
    )
    # Where a run adds tokens: the embedding and the head by name, each with the row from which on it is trained.
    trained_rows: Mapping[str, int] = field(default_factory=dict)

    @classmethod
    def from_values(cls, values: Mapping[str, Any]) -> Self:
        return super().from_values({"lora_alpha": 2.0 * values.get("lora_rank", 0)} | dict(values))

    @property
    def scale(self) -> float:
        return self.lora_alpha / self.lora_rank

    def adapts(self, projection: str) -> bool:
        return not self.lora_targets or projection.endswith(tuple(f".{target}" for target in self.lora_targets))
