"""Sorts the keys of a config.json into those that are read, those that are harmless and those that are refused."""

import json
from collections.abc import Collection, Mapping
from typing import Any

from megatron_lite.utils.errors import require

# Exports carry these, as they are.
KEPT_KEYS = ("model_type", "bos_token_id", "eos_token_id", "pad_token_id", "task_specific_params")
# These describe the heads for multi-token prediction, and go where those go.
MTP_COUNTS = ("num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers")
MTP_SETTINGS = ("mtp_use_dedicated_embeddings", "mtp_layer_types", "mtp_mlp_layer_types")
# These concern other heads, other programs, or how transformers runs the model, and not its result.
_HARMLESS = {
    *("architectures", "auto_map", "transformers_version", "dtype", "torch_dtype", "name_or_path", "model_name"),
    *("use_cache", "return_dict", "output_attentions", "output_hidden_states", "output_past", "attn_implementation"),
    *("chunk_size_feed_forward", "gradient_checkpointing", "pretraining_tp", "torchscript", "use_bfloat16"),
    *("id2label", "label2id", "num_labels", "problem_type", "classifier_dropout", "finetuning_task"),
    *("tokenizer_class", "sep_token_id", "unk_token_id", "prefix", "initializer_factor", "n_positions"),
    *("is_decoder", "is_encoder_decoder", "is_llama_config", "transformers.js_config"),
    *("unsloth_version", "unsloth_fixed"),
}
# transformers reads these for every model. Each maps to the value at which it does nothing.
_UNSUPPORTED: dict[str, Any] = {
    "is_causal": True,
    "per_layer_config": {},
    "attention_chunk_size": None,
    "pruned_heads": {},
    "tie_encoder_decoder": False,
    "transformers_weights": None,
    "compression_config": {},
}
_MODEL_CLASSES = ("AutoConfig", "AutoModel", "AutoModelForCausalLM", "AutoModelForSeq2SeqLM")


def check_keys(stored: Mapping[str, Any], unread: Collection[str]) -> list[str]:
    """Refuses unsupported keys, and returns notices on the `unread` ones, which the family does not take."""
    for key, neutral in _UNSUPPORTED.items():
        require(stored.get(key) in (None, neutral), f"{key} is {json.dumps(stored.get(key))}, which is not supported.")
    known = {*KEPT_KEYS, *MTP_COUNTS, *MTP_SETTINGS, "quantization_config", *_HARMLESS, *_UNSUPPORTED}
    unknown = ", ".join(key for key in unread if key not in known and not key.startswith("_"))
    kind = stored["model_type"]
    if any(name in _MODEL_CLASSES for name in stored.get("auto_map") or ()):
        require(
            not unknown,
            f"auto_map says that the model has code of its own, which may read {unknown}. To run it as a plain "
            f"{kind} without those, remove auto_map.",
        )
        return [f"The model's own code (auto_map in config.json) is not run. It is taken for a plain {kind}."]
    if unknown:
        return [f"config.json sets {unknown}, which a {kind} model ignores, here as in transformers."]
    return []


def keys_with_values(stored: Mapping[str, Any], read: Collection[str]) -> list[str]:
    """Returns the keys, other than those that are `read`, whose value is not null, false, 0 or an empty list."""
    return [key for key, value in stored.items() if value not in (None, False, []) and key not in read]


def with_aliases(stored: Mapping[str, Any], aliases: Mapping[str, str]) -> dict[str, Any]:
    """Returns the settings with each alias's value under its usual key. As in transformers, the alias wins."""
    return {**stored, **{key: stored[alias] for alias, key in aliases.items() if stored.get(alias) is not None}}


def whole_number(stored: Mapping[str, Any], key: str) -> int:
    require(type(stored.get(key)) is int, f"{key} is {stored.get(key)!r}, but must be a whole number.")
    return stored[key]


def require_switches(stored: Mapping[str, Any], keys: Collection[str]) -> None:
    """Refuses other values than true, false and null, as the text "false" would count as true."""
    for key in keys:
        require(stored.get(key) in (None, True, False), f"{key} is {stored.get(key)!r}, but must be true or false.")
