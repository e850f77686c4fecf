"""Tells whether two decoders compute the same from the same weights, however their options spell it."""

from typing import Any

from megatron_lite.config.decoder import DecoderConfig

_SETTINGS = ("qkv_clip", "attention_softcap", "logit_softcap", "activation_func", "parallel_residual")
_FACTORS = ("embedding_multiplier", "residual_multiplier", "logits_scaling", "norm_epsilon")


def function_of(config: DecoderConfig) -> dict[str, Any]:
    """Returns what decides a decoder's results apart from its weights, without the details of a stretched context."""
    layers = [index for index in range(config.num_layers) if index not in config.linear_attention_layers]
    factors = {name: getattr(config, name) for name in _FACTORS}
    factors["softmax_scale"] = config.softmax_scale or config.query_size**-0.5
    if config.multi_latent_attention:
        factors["latent_norm_epsilon"] = config.latent_norm_epsilon
    return {
        **config.shapes(),
        **{name: getattr(config, name) for name in _SETTINGS},
        **{name: f"{value:.6g}" for name, value in factors.items()},  # some files hold their square or their inverse
        "sliding_window": [config.window(index) for index in layers],
        "rotary positions": [_rotation(config, index) for index in layers],
        "routing": config.routing() if config.num_experts else None,
    }


def _rotation(config: DecoderConfig, index: int) -> tuple[object, ...] | None:
    if config.position_embedding_type != "rope" or index in config.no_rope_layers:
        return None
    channels = config.rotary_size, config.rotary_interleaved
    if config.window(index) and config.window_rope_theta:
        return *channels, config.window_rope_theta, "none"
    return *channels, config.rope_theta, config.rope_scaling
