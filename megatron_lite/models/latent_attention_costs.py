"""The sizes of a layer's latent attention."""

from megatron_lite.config.decoder import DecoderConfig
from megatron_lite.models.attention_costs import AttentionSizes


def latent_attention_sizes(config: DecoderConfig, tokens: int, fused: bool) -> AttentionSizes:
    raise NotImplementedError
