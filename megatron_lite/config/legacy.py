"""Flags of Megatron-DeepSpeed scripts that have nothing to do here. Each is accepted with a notice that says why."""

from dataclasses import dataclass

from megatron_lite.config.options import Settings, flag_name, option

_NO_PADDING = "Padding is never part of the model here: any vocabulary splits over any TP."


@dataclass(frozen=True, kw_only=True)
class LegacyConfig(Settings):
    """Accepted from old scripts, without effect."""

    optimizer_split_size: int | None = option(None, "The optimizer already works on one flat buffer for each layer.")
    pad_vocab_size_to: int | None = option(None, _NO_PADDING)
    make_vocab_size_divisible_by: int | None = option(None, _NO_PADDING)
    checkpoint_num_layers: int | None = option(None, "Layers are recomputed one at a time.")
    deepspeed_activation_checkpointing: bool = option(False, "Both engines recompute in the same way.")

    def notices(self) -> list[str]:
        return [
            f"{flag_name(name)} has no effect. {each.help}"
            for name, each in self.options().items()
            if getattr(self, name)
        ]
