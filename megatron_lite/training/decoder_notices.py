"""Notices on those of a decoder's options that may surprise a user."""

from collections.abc import Collection, Iterator

from megatron_lite.config.architecture import Architecture
from megatron_lite.config.decoder import DecoderConfig
from megatron_lite.models.decoder import Decoder
from megatron_lite.models.family import Family
from megatron_lite.models.registry import huggingface_form, needs_plain_norms
from megatron_lite.utils.errors import UserError

_LARGE_AUX_LOSS_COEFF = 0.1  # ten times the usual one


def training_notices(family: Family, config: DecoderConfig, given: Collection[str]) -> Iterator[str]:
    """Yields notices on training this decoder. `given` are the options that the user named."""
    if config.attention_dropout:
        yield "The masks of attention dropout follow the layout and the micro-batch. --attention-dropout 0 has none."
    is_large = config.num_experts and config.aux_loss_type and config.moe_aux_loss_coeff >= _LARGE_AUX_LOSS_COEFF
    if is_large and "moe_aux_loss_coeff" not in given:
        yield (
            f"The model's files give each layer's balancing loss the large weight {config.moe_aux_loss_coeff:g}. "
            "transformers leaves it out by default, as --moe-aux-loss-coeff 0 does."
        )
    is_restretched = "rope_scaling" in given or "rope_scaling_factor" in given
    if config.multi_latent_attention and config.softmax_scale and is_restretched and "softmax_scale" not in given:
        yield (
            f"--softmax-scale stays {config.softmax_scale:.4g}, which has the correction for the model's own YaRN "
            f"factor in it. Without any, it is {config.query_size**-0.5:.4g}."
        )
    try:
        if family.model is Decoder and not needs_plain_norms(family, config):
            huggingface_form(family, config, None)
    except UserError as error:
        yield str(error)


def length_notices(config: Architecture, length: int) -> Iterator[str]:
    """Yields a notice if samples of up to `length` tokens switch LongRoPE to its long factors."""
    if not (isinstance(config, DecoderConfig) and config.rope_scaling == "longrope"):
        return
    if length > (original := config.rope_original_length or 0):
        yield (
            f"A sample can have {length:,} tokens, more than the original context of {original:,}, so all samples take "
            "LongRoPE's long factors. transformers gives short ones the short factors."
        )
