"""Folders that hold one of our families under another model_type, such as the text model of a multimodal one."""

import re
from collections.abc import Mapping
from typing import Any

from megatron_lite.models.family import Family
from megatron_lite.models.registry import FAMILIES
from megatron_lite.utils.errors import UserError, require

# The prefixes that transformers 4 and 5 give a text model's tensors, and those that it has by itself.
TEXT_PREFIXES = {
    r"^(model\.)?language_model\.lm_head\.": "lm_head.",
    r"^(model\.)?language_model\.(model\.)?": "model.",
}
_VISION = re.compile(r"(model\.)?(vision_tower|multi_modal_projector|visual)\.")
# These hold for the text model too, and win over its own.
_OUTER_KEYS = ("bos_token_id", "eos_token_id", "pad_token_id", "quantization_config", "auto_map")


def unwrapped(stored: Mapping[str, Any]) -> tuple[Family, dict[str, Any], list[str]]:
    """Returns the family that a config.json names, the config.json of that model by itself, and notices."""
    kind = stored.get("model_type")
    family = FAMILIES.get(str(kind)) or next((each for each in FAMILIES.values() if kind in each.other_types), None)
    if family is None:
        known = (name for each in FAMILIES.values() for name in (each.name, *each.other_types))
        raise UserError(f"model_type {kind!r} is not supported. These are: {', '.join(known)}.")
    if not is_multimodal(stored):
        notices = [] if kind == family.name else [f"A {kind} is a {family.name}, and is exported as one."]
        return family, {**stored, "model_type": family.name}, notices
    text = stored["text_config"]
    require(isinstance(text, dict), f"text_config is {text!r}, but must hold the text model's settings.")
    inner = text.get("model_type") or family.name
    require(inner == family.name, f"text_config has the model_type {inner!r}, but that of a {kind} is {family.name}.")
    for name in stored.get("architectures") or ():
        is_causal = name.endswith(("ForConditionalGeneration", "ForCausalLM"))
        require(is_causal, f"The architecture {name} is not supported, only causal models.")
    own = text | {key: stored[key] for key in _OUTER_KEYS if stored.get(key) is not None} | {"model_type": family.name}
    if "tie_word_embeddings" in stored:  # transformers' classes differ in which of the two they go by
        own["tie_word_embeddings"] = stored["tie_word_embeddings"] or text.get("tie_word_embeddings", False)
    notice = f"Only the text model of this {kind} is opened. An export is a {family.name}, without the vision tower."
    return family, own, [notice]


def is_multimodal(stored: Mapping[str, Any]) -> bool:
    return stored.get("model_type") not in FAMILIES and stored.get("text_config") is not None


def is_vision(tensor_name: str) -> bool:
    return _VISION.match(tensor_name) is not None


def text_model_prefix(stored: Mapping[str, Any]) -> str:
    """Returns where the text model is among the modules that AutoModelForCausalLM builds from a config.json."""
    return "model.language_model." if stored.get("model_type") == "gemma3" else "model."
