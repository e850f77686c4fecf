"""PEFT's folders in and out, with PEFT's own logits as the reference."""

import json
import shutil
from dataclasses import replace

import peft
import pytest
import torch
import transformers

from megatron_lite.checkpoint.conversion import export_peft
from megatron_lite.checkpoint.loading import open_model
from megatron_lite.generation.transformers_check import logits
from tests.checkpoint.test_conversion import TOKENS
from tests.checkpoint.test_settings import edited, update
from tests.commands import refusal, run
from tests.reference import load_model
from tests.tuning import TEMPLATE, finetune, records, with_tokenizer, write

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


def save_adapters(base, folder, vocab_size=None, **settings):
    torch.manual_seed(0)
    model = load_model(base)
    model.resize_token_embeddings(vocab_size, mean_resizing=False)
    model = peft.get_peft_model(model, peft.LoraConfig(**{"r": 2, "target_modules": "all-linear"} | settings))
    for parameter in model.parameters():
        if parameter.requires_grad:
            torch.nn.init.normal_(parameter, std=0.1)
    model.save_pretrained(folder)
    return model.eval()


def assert_gives(folder, model):
    expected = model(input_ids=TOKENS, labels=TOKENS).logits.flatten(0, 1)
    torch.testing.assert_close(logits(open_model(str(folder)), TOKENS), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("model", "settings"),
    [
        pytest.param("untied", {"use_rslora": True}, marks=pytest.mark.quick),
        ("untied", {"rank_pattern": {"q_proj": 5}, "alpha_pattern": {r"1\.mlp.up_proj": 3}, "use_rslora": True}),
        ("untied", {"target_modules": ["v_proj"], "layers_to_transform": [1]}),
        ("untied", {"target_modules": r".*\.[qk]_proj", "exclude_modules": ["0.self_attn.q_proj"]}),
        ("untied", {"target_modules": ["lm_head"]}),
        ("untied", {"vocab_size": 110, "modules_to_save": ["embed_tokens", "lm_head", "norm"]}),
        ("biases", {"bias": "all"}),
        ("tied", {"modules_to_save": ["lm_head"]}),
        ("tied", {"modules_to_save": ["embed_tokens"]}),
        ("tied", {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
        ("tied", {"target_modules": ["lm_head"]}),
        ("tied", {"vocab_size": 110}),
        ("flan", {"task_type": "SEQ_2_SEQ_LM"}),
        ("phi3", {"rank_pattern": {"qkv_proj": 5}, "alpha_pattern": {"gate_up_proj": 3}}),
        ("gpt2", {"bias": "all", "fan_in_fan_out": True}),
        ("gpt2", {"target_modules": ["attn.c_proj", "lm_head"], "modules_to_save": ["c_attn", "wpe"]}),
        ("gpt-neox", {"target_modules": r".*(query_key_value|dense|embed_out|lm_head)"}),
        ("qwen3 next", {"target_modules": ["in_proj_qkvz", "in_proj_ba", "q_proj", "out_proj"]}),
        ("deepseek v3", {"target_modules": ["q_a_proj", "kv_a_proj_with_mqa", "kv_b_proj"]}),
    ],
)
def test_adapters_give_pefts_model(references, tmp_path, model, settings):
    reference = save_adapters(references.folder(model), tmp_path / "adapters", **settings)
    shutil.copy(references.folder(model) / "config.json", tmp_path / "adapters")
    run("convert", f"--load {tmp_path}/adapters --save {tmp_path}/hf --to hf --verify")
    assert_gives(tmp_path / "hf", reference)


def export_adapters(base, tmp_path, flags=""):
    """Trains adapters until they matter, and returns the settings of their export."""
    data = write(tmp_path / "data.jsonl", records(4))
    flags = f"--load {base} --train-data {data} --lora-rank 2 --lora-alpha 3 --lr 1e-1 {flags}"
    finetune(f"{flags} --save {tmp_path}/run", tmp_path / "m")
    run("convert", f"--load {tmp_path}/run --save {tmp_path}/peft --to peft --verify")
    model = load_model(base)
    before = model(input_ids=TOKENS).logits
    reference = peft.PeftModel.from_pretrained(model, tmp_path / "peft")
    assert (reference(input_ids=TOKENS).logits - before).abs().max() > 0.01
    assert_gives(tmp_path / "run", reference)
    assert_gives(tmp_path / "peft", reference)
    return json.loads((tmp_path / "peft/adapter_config.json").read_text())


@pytest.mark.filterwarnings("error:.*(missing adapter keys|fan_in_fan_out)")
@pytest.mark.parametrize(
    ("model", "targets", "ranks"),
    [
        ("phi3", "", {"qkv_proj": 6, "gate_up_proj": 4}),
        ("phi3", "q_proj v_proj up_proj", {"qkv_proj": 4}),
        ("gpt2", "", {"c_attn": 6}),
        ("gpt2", "k_proj o_proj", {}),  # PEFT's c_proj would also be the MLP's
        ("gpt-neox", "", {"query_key_value": 6}),
        ("qwen3 next", "", None),
        ("qwen3.5", "", None),
        ("deepseek v3", "", None),
        ("gpt-oss", "", {}),
        ("mixtral", "", {}),
    ],
)
def test_our_adapters_are_joined_for_pefts_modules(references, tmp_path, model, targets, ranks):
    base = with_tokenizer(references.folder(model), tmp_path / "base")
    settings = export_adapters(base, tmp_path, targets and f"--lora-targets {targets}")
    assert ranks in (None, settings["rank_pattern"])


def test_adapters_that_need_another_familys_files_are_refused(references, tmp_path):
    base = edited(references.folder("untied"), tmp_path / "settings", **{"pad_token_id": None})
    config = transformers.Phi3Config(**json.loads((base / "config.json").read_text()) | {"model_type": "phi3"})
    transformers.Phi3ForCausalLM(config).save_pretrained(base)
    base, data = with_tokenizer(base, tmp_path / "base"), write(tmp_path / "data.jsonl", records(4))
    flags = "--lora-rank 2 --rope-scaling linear --rope-scaling-factor 4"
    finetune(f"--load {base} --train-data {data} {flags} --save {tmp_path}/run", tmp_path / "m")
    assert "makes the model a llama" in refusal("convert", f"--load {tmp_path}/run --save {tmp_path}/peft --to peft")


def test_adapters_on_a_convolution_are_refused(references, tmp_path):
    save_adapters(references.folder("qwen3.5"), tmp_path / "adapters", target_modules=["conv1d"], r=34)
    assert "is no linear layer" in refusal("convert", f"--load {tmp_path}/adapters --save {tmp_path}/hf --to hf")


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"from_a_later_version": 1}, "from_a_later_version"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights"),
        ({"peft_type": "IA3"}, "peft_type"),
        ({"task_type": "SEQ_CLS"}, "task_type"),
        ({"r": 3}, "do not fit r 3"),
        ({"target_modules": ["q_proj"]}, "target_modules"),
        ({"base_model_name_or_path": None}, "--base-model"),
        ({"base_model_name_or_path": "/moved"}, "--base-model /moved"),
    ],
)
def test_other_adapters_are_refused_by_name(references, tmp_path, change, expected):
    save_adapters(references.folder("untied"), tmp_path / "adapters")
    update(tmp_path / "adapters/adapter_config.json", **change)
    assert expected in refusal("convert", f"--load {tmp_path}/adapters --save {tmp_path}/hf --to hf")


def test_adapters_can_be_tuned_further_with_their_models_tokenizer(references, tmp_path):
    base = with_tokenizer(references.folder("untied"), tmp_path / "base")
    reference = save_adapters(base, tmp_path / "adapters")
    moved, data = shutil.move(base, tmp_path / "moved"), write(tmp_path / "data.jsonl", records(4))
    flags = f"--load {tmp_path}/adapters --base-model {moved} --train-data {data} --lr 0 --tp 2"
    finetune(f"{flags} --save {tmp_path}/run", tmp_path / "m")
    assert_gives(tmp_path / "run", reference)


def test_an_export_carries_the_rotary_settings_and_the_revision(references, tmp_path, capsys):
    base, data = with_tokenizer(references.folder("untied"), tmp_path / "base"), write(tmp_path / "d.jsonl", records(4))
    flags = "--lora-rank 2 --lr 1e-2 --rope-scaling linear --rope-scaling-factor 4"
    finetune(f"--load {base} --train-data {data} {flags} --save {tmp_path}/run", tmp_path / "m")
    run("convert", f"--load {tmp_path}/run --save {tmp_path}/peft --to peft --verify")
    assert "trained with --rope-scaling linear --rope-scaling-factor 4.0" in capsys.readouterr().out
    config = transformers.AutoConfig.from_pretrained(tmp_path / "peft/base_model_config.json")
    reference = peft.PeftModel.from_pretrained(
        transformers.AutoModelForCausalLM.from_pretrained(base, config=config), tmp_path / "peft"
    )
    assert_gives(tmp_path / "run", reference)
    assert_gives(tmp_path / "peft", reference)

    stored = open_model(f"{tmp_path}/run")
    pinned = replace(stored.record, adapter={**stored.record.adapter, "base": "some/model@v2"})
    export_peft(replace(stored, record=pinned), tmp_path / "pinned", "fp32", 0)
    settings = json.loads((tmp_path / "pinned/adapter_config.json").read_text())
    assert (settings["base_model_name_or_path"], settings["revision"]) == ("some/model", "v2")


@pytest.mark.parametrize("as_file", [False, True])
def test_settings_beside_adapters_win_over_their_models(references, tmp_path, capsys, as_file):
    base, adapters = with_tokenizer(references.folder("untied"), tmp_path / "base"), tmp_path / "adapters"
    (base / "chat_template.jinja").write_text(TEMPLATE)
    update(base / "special_tokens_map.json", eos_token="</s>")
    save_adapters(base, adapters)
    template = "w9 " + TEMPLATE
    update(adapters / "tokenizer_config.json", eos_token="<pad>", **({} if as_file else {"chat_template": template}))
    update(adapters / "generation_config.json", eos_token_id=[0, 7])
    if as_file:
        (adapters / "chat_template.jinja").write_text(template)
    messages = [{"role": "user", "content": "w1"}, {"role": "assistant", "content": "w2"}]
    data = write(tmp_path / "chats.jsonl", [{"messages": messages}])
    run("inspect-examples", f"--load {adapters} --train-data {data} --example 0")
    assert "'w9 <s> <user> w1 <pad> <assistant>'" in capsys.readouterr().out
    run("convert", f"--load {adapters} --save {tmp_path}/hf --to hf --verify")
    exported = transformers.AutoTokenizer.from_pretrained(tmp_path / "hf")
    assert (exported.chat_template, exported.bos_token, exported.eos_token) == (template, "<s>", "<pad>")
    assert transformers.GenerationConfig.from_pretrained(tmp_path / "hf").eos_token_id[:2] == [0, 7]
