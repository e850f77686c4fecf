"""Our names for Megatron's tensors: those of megatron-core, of its legacy models and of Megatron-DeepSpeed."""

import re

from megatron_lite.config.decoder import DecoderConfig
from megatron_lite.layers.router import BIAS
from megatron_lite.models.decoder import Decoder

# Modules that fuse several of ours.
QKV, GATE_UP = "qkv_proj", "gate_up_proj"
FINAL_NORM = "model.norm.weight"
PREDICTION_LAYERS = "mtp."  # begins the names of the layers for multi-token prediction

_WRAPPERS = re.compile(r"(?:module\.|model\.)*(?:language_model\.)?")
_LAYER = re.compile(r"(?:decoder|encoder|transformer)\.layers\.(\d+)\.(.+)")
_NO_WEIGHT = re.compile(r"_extra_state|inv_freq$|local_tokens_per_expert$")
_OUTSIDE_LAYERS = {
    r"embedding\.word_embeddings\.weight": Decoder.embedding_name,
    r"embedding\.position_embeddings\.weight": Decoder.positions_name,
    r"(?:output_layer|word_embeddings_for_head)\.weight": Decoder.head_name,
    r"(?:decoder|encoder|transformer)\.final_(?:layer)?norm\.(weight|bias)": r"model.norm.\1",
}
# Applied in order to the part of a name after the layer's number. Transformer Engine has norms in the next projection.
_IN_LAYER = {
    r"^(?:self_)?attention\.": "self_attn.",
    r"^(?:input_norm\.|self_attn\.linear_qkv\.layer_norm_)": "input_layernorm.",
    r"^(?:pre_mlp_layernorm\.|post_attention_norm\.|mlp\.linear_fc1\.layer_norm_)": "post_attention_layernorm.",
    r"\.(?:linear_qkv|query_key_value)\.": f".{QKV}.",
    r"\.(?:linear_proj|dense)\.": ".o_proj.",
    r"\.linear_(q|kv)_up_proj\.layer_norm_": r".\1_layernorm.",
    r"\.linear_(q|kv)_up_proj\.": r".\1_b_proj.",
    r"\.linear_q_proj\.": ".q_proj.",
    r"\.linear_q_down_proj\.": ".q_a_proj.",
    r"\.linear_kv_down_proj\.": ".kv_a_proj_with_mqa.",
    r"\.core_attention\.softmax_offset$": ".sinks",
    r"\.router\.expert_bias$": f".gate.{BIAS}",
    r"\.router\.": ".gate.",
    r"\.shared_experts\.gate_weight$": ".shared_expert_gate.weight",
    r"\.shared_experts\.": ".shared_expert.",
    r"\.experts\.(?:local_)?experts\.": ".experts.",
    r"\.experts\.(linear_fc\d\.(?:weight|bias))(\d+)": r".experts.\2.\1",
    r"\.linear_fc1\.(weight|bias)_w$": r".gate_proj.\1",
    r"\.linear_fc1\.(weight|bias)_v$": r".up_proj.\1",
    r"\.(?:linear_fc2|dense_4h_to_h)\.": ".down_proj.",
}
_COLUMN_PARALLEL = (QKV, GATE_UP, "gate_proj", "up_proj", "q_proj", "q_b_proj", "kv_b_proj", "embed_tokens", "lm_head")


def is_weight(key: str) -> bool:
    return not _NO_WEIGHT.search(key)


def our_name(key: str, config: DecoderConfig) -> str:
    """Returns our name for a tensor, or for the fusion of several. One that is unknown stays recognisable."""
    key = _WRAPPERS.sub("", key, count=1)
    for pattern, name in _OUTSIDE_LAYERS.items():
        if match := re.fullmatch(pattern, key):
            return match.expand(name)
    if not (layer := _LAYER.fullmatch(key)):
        return key
    name = layer[2]
    for pattern, replacement in _IN_LAYER.items():
        name = re.sub(pattern, replacement, name)
    first_projection = GATE_UP if config.gated_linear_unit else "up_proj"
    name = re.sub(r"\.(?:linear_fc1|dense_h_to_4h)\.", f".{first_projection}.", name)
    name = re.sub(
        r"\.(q|k|kv)_layernorm\.", r".\1_a_layernorm." if config.multi_latent_attention else r".\1_norm.", name
    )
    return f"model.layers.{layer[1]}.{name}"


def module_of(name: str) -> str:
    """Returns the last module in one of our names, such as o_proj."""
    return name.rpartition(".")[0].rpartition(".")[2]


def split_dimension(name: str) -> int | None:
    """Returns the dimension along which tensor-parallel ranks split a tensor, or None if each has all of it."""
    if module_of(name) in _COLUMN_PARALLEL or name.endswith(".sinks"):
        return 0
    return 1 if name.endswith((".o_proj.weight", ".down_proj.weight")) else None
