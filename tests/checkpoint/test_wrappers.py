"""Folders that hold a family under another model_type or with other names, against transformers."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from megatron_lite.checkpoint.loading import open_model
from tests.checkpoint.test_conversion import assert_same_logits
from tests.checkpoint.test_peft import assert_gives, export_adapters, save_adapters
from tests.checkpoint.test_settings import edited, update
from tests.commands import refusal, run
from tests.reference import load_model
from tests.tuning import with_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

_SIGLIP = {"num_hidden_layers": 1, "num_attention_heads": 1, "image_size": 8, "patch_size": 4}
_QWEN_VISION = {"depth": 1, "num_heads": 1, "out_hidden_size": 24, "patch_size": 2, "num_position_embeddings": 4}
WRAPPERS = {
    "gemma3": ("gemma3", _SIGLIP),
    "qwen3.5": ("qwen3_5", _QWEN_VISION),
    "qwen3.5 moe": ("qwen3_5_moe", _QWEN_VISION),
}


def wrapped(references, name, folder, **saving):
    """Saves a multimodal model around one of the tiny text models."""
    text, (kind, vision) = load_model(references.folder(name)), WRAPPERS[name]
    config = transformers.AutoConfig.for_model(
        kind,
        text_config=text.config.to_dict(),
        vision_config=vision | {"hidden_size": 8, "intermediate_size": 8},
        tie_word_embeddings=text.config.tie_word_embeddings,
        eos_token_id=[2, 9],
    )
    model = transformers.AutoModelForImageTextToText.from_config(config)
    model.model.language_model.load_state_dict(text.model.state_dict())
    model.lm_head.load_state_dict(text.lm_head.state_dict())
    model.save_pretrained(folder, **saving)
    return folder


@pytest.mark.parametrize("is_original", [True, False])
@pytest.mark.parametrize("name", WRAPPERS)
def test_a_multimodal_model_is_exported_as_its_text_model(references, tmp_path, capsys, name, is_original):
    source = wrapped(references, name, tmp_path / "source", save_original_format=is_original)
    run("convert", f"--load {source} --save {tmp_path}/hf --to hf --verify")
    output = capsys.readouterr().out
    assert "without the vision tower" in output and "for the source and the export" in output
    before, after = (load_file(each / "model.safetensors") for each in (references.folder(name), tmp_path / "hf"))
    torch.testing.assert_close(after, before, rtol=0, atol=0)
    exported = load_model(tmp_path / "hf")
    assert (type(exported), exported.config.eos_token_id) == (type(load_model(references.folder(name))), [2, 9])


@pytest.mark.parametrize("name", ["gemma3", "qwen3.5"])
def test_adapters_of_a_multimodal_model(references, tmp_path, name):
    base = with_tokenizer(wrapped(references, name, tmp_path / "source"), tmp_path / "base")
    export_adapters(base, tmp_path)
    assert_gives(tmp_path / "theirs", save_adapters(base, tmp_path / "theirs"))


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"text_config": {"model_type": "llama"}}, "text_config has the model_type 'llama'"),
        ({"text_config": "gemma"}, "text_config is 'gemma'"),
        ({"architectures": ["Gemma3ForSequenceClassification"]}, "only causal models"),
        ({"quantization_config": {"quant_method": "awq"}}, "awq"),
    ],
)
def test_other_wrappers_are_refused_by_name(references, tmp_path, change, expected):
    update(wrapped(references, "gemma3", tmp_path / "source") / "config.json", **change)
    assert expected in refusal("convert", f"--load {tmp_path}/source --save {tmp_path}/out --to native")


def test_kimi_is_a_deepseek(references, tmp_path):
    code = {"AutoConfig": "configuration_deepseek.DeepseekV3Config"}
    keys = {"model_type": "kimi_k2", "auto_map": code, "num_nextn_predict_layers": 0, "ep_size": 1}
    source = edited(references.folder("deepseek v3"), tmp_path / "source", **keys)
    run("convert", f"--load {source} --save {tmp_path}/hf --to hf --verify")
    assert_same_logits(tmp_path / "hf", references.folder("deepseek v3"))
    assert json.loads((tmp_path / "hf/config.json").read_text())["model_type"] == "deepseek_v3"


def test_gpt2_as_published_has_no_prefix_and_spare_masks(references, tmp_path):
    source = edited(references.folder("gpt2"), tmp_path / "source")
    tensors = {key.removeprefix("transformer."): each for key, each in load_file(source / "model.safetensors").items()}
    masks = {"h.0.attn.bias": torch.ones(1, 1, 4, 4, dtype=torch.bool), "h.0.attn.masked_bias": torch.tensor(-1e4)}
    save_file(tensors | masks, source / "model.safetensors")
    run("convert", f"--load {source} --save {tmp_path}/hf --to hf --verify")
    assert_same_logits(source, references.folder("gpt2"))
    assert open_model(str(source)).notices == ()
