"""The keys of a generation_config.json. Its stop tokens are honoured; how to decode is for the flags to say."""

import json
from collections.abc import Collection, Mapping
from typing import Any

from megatron_lite.config.decoding import DecodingConfig
from megatron_lite.config.options import flag_name
from megatron_lite.utils.errors import require

GENERATION_FILE = "generation_config.json"
SPECIAL_ID_KEYS = ("bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id")
# These mean something else with another vocabulary.
TOKEN_KEYS = (
    *("bad_words_ids", "force_words_ids", "forced_bos_token_id", "forced_eos_token_id", "forced_decoder_ids"),
    *("suppress_tokens", "begin_suppress_tokens", "sequence_bias"),
)
# The keys that change the text, each with the value at which it does not.
_SAMPLING: dict[str, Any] = {
    **{"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0, "top_h": None, "typical_p": 1},
    **{"epsilon_cutoff": 0, "eta_cutoff": 0},
}
_BEAMS: dict[str, Any] = {
    **{"length_penalty": 1, "early_stopping": False, "num_beam_groups": 1, "diversity_penalty": 0},
    "renormalize_logits": False,
}
_ANY_DECODING: dict[str, Any] = {
    **{"do_sample": False, "num_beams": 1, "num_return_sequences": 1, "max_length": 20, "max_new_tokens": None},
    **{"min_length": 0, "min_new_tokens": 0, "max_time": None, "stop_strings": []},
    **{"repetition_penalty": 1, "encoder_repetition_penalty": 1, "exponential_decay_length_penalty": None},
    **{"no_repeat_ngram_size": 0, "encoder_no_repeat_ngram_size": 0, "guidance_scale": 1, "penalty_alpha": 0},
    **{"token_healing": False, "watermarking_config": None, "dola_layers": None, "constraints": None},
    **{key: [] for key in TOKEN_KEYS},
}
# These change the speed, or what is returned beside the text.
_HARMLESS = {
    *("transformers_version", "use_cache", "cache_implementation", "cache_config", "max_cache_len", "low_memory"),
    *("output_attentions", "output_hidden_states", "output_scores", "output_logits", "return_dict_in_generate"),
    *("compile_config", "disable_compile", "prefill_chunk_size", "continuous_batching_config", "return_legacy_cache"),
    *("remove_invalid_values", "is_assistant", "num_assistant_tokens", "num_assistant_tokens_schedule", "use_mtp"),
    *("assistant_confidence_threshold", "assistant_early_exit", "assistant_lookbehind", "target_lookbehind"),
    *("prompt_lookup_num_tokens", "max_matching_ngram_size", "speculation_type"),
}
# Older models have these in config.json.
GENERATION_KEYS = (*SPECIAL_ID_KEYS, *_SAMPLING, *_BEAMS, *_ANY_DECODING)
# The option that takes a key's place, where their names differ.
_OPTIONS = {"max_length": "max_target_length", "max_new_tokens": "max_target_length", "do_sample": "temperature"}


def eos_ids(settings: Mapping[str, Any]) -> list[int]:
    """Returns the stop tokens that a generation_config.json or a config.json names."""
    named = settings.get("eos_token_id")
    ids = [token for token in (named if isinstance(named, list) else [named]) if token is not None]
    require(all(type(token) is int for token in ids), f"eos_token_id is {named!r}, but must be an id or a list of ids.")
    return ids


def unapplied_notices(
    settings: Mapping[str, Any], decoding: DecodingConfig, explicit: Collection[str], decoder_start_id: int | None
) -> list[str]:
    """Names the settings with which transformers would generate other text than these flags do."""
    neutral = _ANY_DECODING | _SAMPLING | _BEAMS | {"do_sample": decoding.samples}
    idle = {*_HARMLESS, *SPECIAL_ID_KEYS}
    if decoder_start_id is not None:
        neutral["decoder_start_token_id"] = decoder_start_id
        idle.remove("decoder_start_token_id")
    if not (decoding.samples or (settings.get("do_sample") and "temperature" not in explicit)):
        idle |= set(_SAMPLING)
    if decoding.num_beams == 1 and (settings.get("num_beams") in (None, 1) or "num_beams" in explicit):
        idle |= set(_BEAMS)
    unapplied = {
        key: value
        for key, value in settings.items()
        if not (key in idle or key.startswith("_") or _OPTIONS.get(key, key) in explicit)
        and value not in (None, neutral.get(key))
    }
    if not unapplied:
        return []
    listed = ", ".join(f"{key} {json.dumps(value)[:40]}" for key, value in unapplied.items())
    options = dict.fromkeys(_OPTIONS.get(key, key) for key in unapplied)
    flags = ", ".join(flag_name(name) for name in options if name in DecodingConfig.options())
    advice = f" See {flags}." if flags else ""
    return [
        f"Decoding follows the flags, and is greedy unless asked. Not applied from {GENERATION_FILE}: {listed}.{advice}"
    ]
