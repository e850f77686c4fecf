"""What a run starts from."""

from dataclasses import dataclass

from megatron_lite.config.options import Settings, option


@dataclass(frozen=True, kw_only=True)
class CheckpointConfig(Settings):
    """Loading."""

    load: str | None = option(None, "Start from the weights in this Hugging Face folder or hub model.")
