"""The config.json of Qwen3-Next and Qwen3.5."""

import json

import pytest
import transformers
from safetensors.torch import load_file

from megatron_lite.checkpoint.conversion import export_huggingface
from megatron_lite.checkpoint.loading import open_model
from megatron_lite.models.decoder_function import function_of
from megatron_lite.models.registry import FAMILIES, presets
from megatron_lite.utils.errors import UserError


def written(preset):
    family, options = presets()[preset]
    return family, family.write_config(family.model.config_class.from_values(options))


@pytest.mark.parametrize("name", ["qwen3_next", "qwen3_5_text", "qwen3_5_moe_text"])
def test_missing_keys_mean_what_they_do_in_transformers(name):
    family, whole = FAMILIES[name], transformers.AutoConfig.for_model(name).to_dict()
    sizes = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "vocab_size")
    least = {key: whole[key] for key in sizes if key in whole}
    assert function_of(family.read_config(least)) == function_of(family.read_config(whole))


def test_the_published_keys_are_all_known():
    family, stored = written("qwen3.5-35b-a3b")
    rope = {"rope_type": "default", "mrope_interleaved": True, "mrope_section": [11, 11, 10]}
    extra = {
        "attn_output_gate": True,
        "full_attention_interval": 4,
        "mamba_ssm_dtype": "float32",
        "mlp_only_layers": [],
    }
    assert family.unread_keys(stored | extra | {"rope_parameters": rope}) == ["model_type", "architectures"]


@pytest.mark.parametrize(
    ("preset", "changes", "cause"),
    [
        ("qwen3.5-9b", {"layer_types": ["linear_attention"]}, "each of the 32 layers"),
        ("qwen3.5-9b", {"layer_types": ["sliding_attention"] * 32}, "layer_types"),
        ("qwen3.5-9b", {"layer_types": None, "full_attention_interval": 0}, "full_attention_interval"),
        ("qwen3.5-9b", {"attn_output_gate": False}, "attn_output_gate"),
        ("qwen3.5-9b", {"linear_num_key_heads": 5}, "not a multiple"),
        ("qwen3.5-35b-a3b", {"mlp_only_layers": [0]}, "mlp_only_layers"),
        ("qwen3.5-35b-a3b", {"num_experts": 0}, "num_experts"),
        ("qwen3-next-80b-a3b", {"shared_expert_intermediate_size": 0}, "needs a shared expert"),
    ],
)
def test_what_cannot_be_honoured_is_refused(preset, changes, cause):
    family, stored = written(preset)
    with pytest.raises(UserError, match=cause):
        family.read_config(stored | changes)


def test_a_bf16_export_does_not_round_the_decays(references, tmp_path):
    source = references.folder("qwen3.5")
    export_huggingface(open_model(str(source)), tmp_path / "hf", "bf16", 1 << 30)
    assert json.loads((tmp_path / "hf/config.json").read_text())["dtype"] == "bfloat16"
    before, after = (load_file(each / "model.safetensors") for each in (source, tmp_path / "hf"))
    for name in ("model.layers.0.linear_attn.A_log", "model.layers.0.linear_attn.dt_bias"):
        assert after[name].equal(before[name])
