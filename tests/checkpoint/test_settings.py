"""Every key of a config.json and a generation_config.json is honoured, harmless, noted or refused."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import transformers

from megatron_lite.checkpoint import generation_config as huggingface_generation
from megatron_lite.checkpoint.loading import open_model
from megatron_lite.cli import convert
from megatron_lite.config.decoding import DecodingConfig
from megatron_lite.generation import transformers_check
from megatron_lite.generation.transformers_check import logit_error
from megatron_lite.models.registry import FAMILIES
from tests.checkpoint.test_conversion import assert_same_logits
from tests.commands import refusal, run
from tests.models.tiny_families import TINY_FAMILIES
from tests.tuning import TEMPLATE, finetune, records, with_tokenizer, write

MIXED = ["full_attention", "sliding_attention", "full_attention"]


def update(path, **changes):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))


def edited(source, folder, **changes):
    update(shutil.copytree(source, folder) / "config.json", **changes)
    return folder


@pytest.mark.parametrize("kind", ["mistral", "ministral"])
def test_windows_in_some_layers_survive_an_export(references, tmp_path, kind):
    source = edited(references.folder("mistral"), tmp_path / "source", model_type=kind, layer_types=MIXED)
    run("convert", f"--load {source} --save {tmp_path}/hf --to hf --verify")
    assert open_model(str(source)).record.config["full_attention_layers"] == (0, 2)
    assert_same_logits(source, source)
    assert_same_logits(source, tmp_path / "hf")


@pytest.mark.quick
@pytest.mark.parametrize(
    ("model", "change", "expected"),
    [
        ("untied", {"is_causal": False}, "is_causal is false"),
        ("untied", {"per_layer_config": {"1": {"rms_norm_eps": 1}}}, "per_layer_config"),
        ("untied", {"tie_word_embeddings": "false"}, "must be true or false"),
        ("untied", {"eos_token_id": "</s>"}, "eos_token_id"),
        ("untied", {"auto_map": {"AutoModelForCausalLM": "own.Model"}, "scale_emb": 12}, "may read scale_emb"),
        ("qwen2", {"rope_parameters": {"full_attention": {"rope_theta": 5.0}}}, "each kind of layer"),
        ("untied", {"rope_parameters": None, "rope_theta": "n/a"}, "rope_theta is 'n/a'"),
        ("untied", {"rope_scaling": {"rope_type": "linear", "factor": [2]}}, "factor is [2]"),
        ("untied", {"rope_scaling": "linear"}, "rope_scaling is 'linear'"),
        ("untied", {"sliding_window": 3}, "sliding_window is 3"),
        ("qwen2", {"use_sliding_window": False}, "no sliding_window"),
        ("mistral", {"layer_types": MIXED[:2]}, "each of the 3 layers"),
        ("mistral", {"layer_types": ["chunked_attention"] * 3}, "chunked_attention"),
        ("gemma3", {"rope_scaling": {"rope_type": "yarn", "factor": 2.0, "truncate": False}}, "truncate is false"),
        ("t5", {"tie_encoder_decoder": True}, "tie_encoder_decoder"),
    ],
)
def test_keys_that_change_the_result_are_refused_by_name(references, tmp_path, model, change, expected):
    source = edited(references.folder(model), tmp_path / "source", **change)
    assert expected in refusal("convert", f"--load {source} --save {tmp_path}/out --to native")


@pytest.mark.parametrize(
    ("model", "change", "noted"),
    [
        ("untied", {"is_llama_config": True, "pretraining_tp": 2, "_name_or_path": "x", "unsloth_fixed": True}, None),
        ("untied", {"sliding_window": 64, "scale_emb": 12}, "sliding_window, scale_emb"),
        ("untied", {"auto_map": {"AutoModelForCausalLM": "own.Model"}}, "auto_map"),
        ("mistral", {"attention_bias": True}, "attention_bias"),
        ("gpt2", {"n_head": 2, "num_attention_heads": 6, "hidden_size": 24}, None),
        ("qwen3.5", {"mlp_only_layers": []}, None),
        ("olmo3", {"original_max_position_embeddings": 64}, None),
        ("flan", {"n_positions": 512, "output_past": True, "d_ff": 41, "num_heads": 1, "num_attention_heads": 4}, None),
    ],
)
def test_other_keys_give_the_logits_of_transformers(references, tmp_path, capsys, model, change, noted):
    source = edited(references.folder(model), tmp_path / "source", **change)
    run("convert", f"--load {source} --save {tmp_path}/out --to native --verify")
    output = capsys.readouterr().out
    assert noted in output if noted else "note:" not in output


@pytest.mark.parametrize(
    "kind", [name for name, each in FAMILIES.items() if each.__module__.startswith("megatron_lite.")]
)
def test_every_key_that_transformers_writes_is_known(tmp_path, kind):
    unusable_defaults = {"deepseek_v2": {"num_experts_per_tok": 6}, "glm4_moe": {"head_dim": 128}}
    config = transformers.AutoConfig.for_model(kind, **unusable_defaults.get(kind, {}))
    config.to_json_file(tmp_path / "config.json", use_diff=False)
    assert open_model(str(tmp_path), needs_weights=False).notices == ()


_DEEPSEEK_CODE = {
    **{"ep_size": 1, "moe_layer_freq": 1, "scoring_func": "sigmoid", "topk_method": "noaux_tc", "seq_aux": True},
    **{"aux_loss_alpha": 0.001, "num_nextn_predict_layers": 1, "pretraining_tp": 1},
    "quantization_config": {"quant_method": "fp8", "activation_scheme": "dynamic", "scale_fmt": "ue8m0"},
}


@pytest.mark.parametrize(
    ("model", "keys"),
    [
        ("deepseek v3", _DEEPSEEK_CODE),
        ("deepseek v3", _DEEPSEEK_CODE | {"model_type": "kimi_k2"}),
        ("deepseek v2", {"ep_size": 1, "moe_layer_freq": 1, "scoring_func": "softmax", "seq_aux": True}),
        ("phi3", {"embd_pdrop": 0.0, "attention_bias": False, "lm_head_bias": False, "full_attn_mod": 1}),
    ],
)
def test_the_keys_of_a_familys_published_code_are_known(references, tmp_path, model, keys):
    code = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    update(Path(shutil.copy(references.folder(model) / "config.json", tmp_path)), auto_map=code, **keys)
    assert "(auto_map in config.json) is not run" in open_model(str(tmp_path), needs_weights=False).notices[-1]


@pytest.mark.parametrize("name", TINY_FAMILIES)
def test_verify_agrees_with_every_family_in_several_passes(references, monkeypatch, name):
    monkeypatch.setattr(transformers_check, "_TOKENS_AT_A_TIME", 6)
    monkeypatch.setattr(transformers_check, "_ROWS", 9)
    source = references.folder(name)
    assert logit_error(open_model(str(source)), source, torch.float32) < convert._TOLERANCE


def test_verify_sees_a_wide_window_that_was_misread(references, tmp_path):
    source = edited(references.folder("mistral"), tmp_path / "source", sliding_window=700, layer_types=MIXED)
    stored = open_model(str(source))
    misread = replace(stored.record, config={**stored.record.config, "full_attention_layers": ()})
    assert logit_error(stored, source, torch.float32) < 1e-5
    assert logit_error(replace(stored, record=misread), source, torch.float32) > convert._TOLERANCE


def test_verify_compares_with_the_source_unless_flags_change_it(references, tmp_path, capsys):
    source = references.folder("llama3")
    run("convert", f"--load {source} --save {tmp_path}/same --to hf --verify")
    assert "for the source and the export" in capsys.readouterr().out
    run("convert", f"--load {source} --save {tmp_path}/other --to hf --verify --rope-theta 7")
    assert "for the export by" in capsys.readouterr().out
    assert "no flag changes" in refusal("convert", f"--load {source} --save x --to native --verify --rope-theta 7")


@pytest.mark.parametrize(
    ("settings", "given", "expected"),
    [
        ({"eos_token_id": [1, 2], "use_cache": False, "repetition_penalty": 1.0, "temperature": 0.6}, {}, None),
        ({"do_sample": True, "temperature": 0.6}, {}, "do_sample true, temperature 0.6"),
        ({"do_sample": True, "top_p": 0.9}, {"temperature": 0.0}, None),
        ({"do_sample": True, "top_p": 0.9}, {"temperature": 0.5}, ": top_p 0.9"),
        ({"num_beams": 4, "length_penalty": 2.0}, {"num_beams": 2}, ": length_penalty 2.0"),
        ({"repetition_penalty": 1.1, "from_a_later_version": 3}, {}, "repetition_penalty 1.1, from_a_later_version 3"),
    ],
)
def test_generation_settings_that_are_not_applied_are_named(settings, given, expected):
    notices = huggingface_generation.unapplied_notices(settings, DecodingConfig.from_values(given), given, None)
    assert expected in notices[0] if expected else not notices


def test_decoding_settings_in_config_json_are_noted_and_exported(references, tmp_path, capsys):
    source = with_tokenizer(references.folder("untied"), tmp_path / "source")
    (source / "generation_config.json").unlink()
    update(source / "config.json", no_repeat_ngram_size=3)
    run("generate", f"--load {source} --device cpu --prompt w1 --max-new-tokens 1")
    assert "no_repeat_ngram_size 3" in capsys.readouterr().err
    run("convert", f"--load {source} --save {tmp_path}/hf --to hf")
    exported = transformers.GenerationConfig.from_pretrained(tmp_path / "hf")
    assert (exported.no_repeat_ngram_size, exported.eos_token_id) == (3, [2, 1])  # the model's and the tokenizer's


def test_stop_tokens_and_templates_outlive_an_edited_tokenizer(references, tmp_path):
    source = with_tokenizer(references.folder("untied"), tmp_path / "source", "old")
    update(source / "generation_config.json", eos_token_id=[1, 5], do_sample=True, suppress_tokens=[7])
    (source / "chat_template.jinja").write_text("old")
    tokenizer = with_tokenizer(references.folder("untied"), tmp_path / "tokenizer")
    (tokenizer / "chat_template.jinja").write_text(TEMPLATE)
    (tokenizer / "additional_chat_templates").mkdir()
    (tokenizer / "additional_chat_templates/tool_use.jinja").write_text("tools")
    data = write(tmp_path / "data.jsonl", records(4))
    finetune(f"--load {source} --tokenizer {tokenizer} --train-data {data} --save {tmp_path}/run", tmp_path / "m")
    run("convert", f"--load {tmp_path}/run --save {tmp_path}/hf --to hf")
    exported = transformers.GenerationConfig.from_pretrained(tmp_path / "hf")
    assert {1, 5} <= set(exported.eos_token_id) and exported.do_sample and exported.suppress_tokens == [7]
    templates = transformers.AutoTokenizer.from_pretrained(tmp_path / "hf").chat_template
    assert templates == {"default": TEMPLATE, "tool_use": "tools"}


def test_an_unrelated_tokenizer_cannot_resume_and_replaces_the_stop_tokens(references, tmp_path, capsys):
    source = with_tokenizer(references.folder("untied"), tmp_path / "source")
    update(source / "generation_config.json", eos_token_id=[1, 9], do_sample=True, suppress_tokens=[7])
    other = shutil.copytree(source, tmp_path / "other")
    (other / "tokenizer.json").write_text((other / "tokenizer.json").read_text().replace('"w', '"v'))
    flags = f"--load {source} --train-data {write(tmp_path / 'data.jsonl', records(4))} --save {tmp_path}/run"
    finetune(f"{flags} --train-iters 2 --exit-interval 1", tmp_path / "m")
    assert "another tokenizer" in refusal("finetune", f"{flags} --train-iters 2 --tokenizer {other}")
    run("convert", f"--load {tmp_path}/run --tokenizer {other} --save {tmp_path}/hf --to hf")
    assert "stop tokens are replaced" in capsys.readouterr().out
    exported = transformers.GenerationConfig.from_pretrained(tmp_path / "hf")
    assert 9 not in exported.eos_token_id and exported.do_sample and exported.suppress_tokens is None
