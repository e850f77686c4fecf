"""Hugging Face weights in and out. Logits are compared each way, as a round trip hides errors that cancel."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file

from megatron_lite.checkpoint.loading import open_model
from megatron_lite.config.data import DataConfig
from megatron_lite.data.pretrain.splits import open_datasets
from megatron_lite.data.tokenizers.tokenizer import load_tokenizer
from megatron_lite.generation.transformers_check import logits
from tests.commands import SMALL, pretrain, read_metrics, refusal, run
from tests.reference import MODELS, load_model, mean_loss

TOKENS = torch.randint(101, (2, 40), generator=torch.Generator().manual_seed(0))
TUNING = "--device cpu --mock-data --seq-length 24 --global-batch-size 2 --eval-iters 1 --tp 2 --pp 2"


def assert_same_logits(ours, theirs):
    expected = load_model(theirs)(TOKENS).logits.flatten(0, 1)
    torch.testing.assert_close(logits(open_model(str(ours)), TOKENS), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    "family", [name for name in MODELS if name not in ("nine heads", "one kv head", "untied", "wide")]
)
def test_import_train_and_export(references, family, tmp_path):
    source = references.folder(family)
    assert_same_logits(source, source)
    pretrain(f"{TUNING} --load {source} --train-iters 2 --lr 1e-2 --save {tmp_path}/run", tmp_path / "metrics")
    run("convert", f"--load {tmp_path}/run --save {tmp_path}/hf --to hf --max-shard-size 40KB")
    assert_same_logits(tmp_path / "run", tmp_path / "hf")
    exported, valid = load_model(tmp_path / "hf"), open_datasets(DataConfig(mock_data=True), 24, 101, 1234).valid
    (reported,) = read_metrics(tmp_path / "metrics", "valid_loss")
    assert mean_loss(exported, valid.batch(range(2))).item() == pytest.approx(reported["valid_loss"], rel=1e-5)
    assert (exported.config.model_type, exported.config.eos_token_id) == (MODELS[family][0], 2)
    assert len(list((tmp_path / "hf").glob("*.safetensors"))) > 1


@pytest.mark.quick
def test_fused_and_grouped_weights_come_back_bit_equal(references, tmp_path):
    source = references.folder("biases")
    pretrain(f"{TUNING} --load {source} --train-iters 0 --tp 3 --save {tmp_path}/run")
    run("convert", f"--load {tmp_path}/run --save {tmp_path}/hf --to hf")
    before, after = (load_file(folder / "model.safetensors") for folder in (source, tmp_path / "hf"))
    torch.testing.assert_close(after, before, rtol=0, atol=0)


def test_old_sharded_bin_files_keep_their_dtype(references, tmp_path, capsys):
    """As transformers 4 wrote them: pickles, a tied head stored twice, and the old rotary keys."""
    weights = load_model(references.folder("qwen3")).bfloat16().state_dict()
    config = json.loads((references.folder("qwen3") / "config.json").read_text())
    del config["rope_parameters"]
    (old := tmp_path / "old").mkdir()
    (old / "config.json").write_text(
        json.dumps(config | {"rope_theta": 50, "rope_scaling": {"type": "linear", "factor": 2.0}})
    )
    places = {name: f"pytorch_model-{number % 2}.bin" for number, name in enumerate(weights)}
    for file in set(places.values()):
        torch.save({name: weights[name] for name in weights if places[name] == file}, old / file)
    (old / "pytorch_model.bin.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))
    run("convert", f"--load {old} --save {tmp_path}/native --to native --verify")
    run("convert", f"--load {tmp_path}/native --save {tmp_path}/hf --to hf --verify")
    assert capsys.readouterr().out.count("Verified") == 2
    del weights["lm_head.weight"]
    torch.testing.assert_close(load_file(tmp_path / "hf/model.safetensors"), dict(weights), rtol=0, atol=0)
    run("convert", f"--load {tmp_path}/native --save {tmp_path}/half --to hf --dtype float16")
    assert {tensor.dtype for tensor in load_file(tmp_path / "half/model.safetensors").values()} == {torch.float16}


def test_the_tokenizer_travels_into_the_export(corpus, tmp_path):
    pretrain(f"{SMALL} {corpus} --train-iters 1 --save {tmp_path}/run")
    run("convert", f"--load {tmp_path}/run --save {tmp_path}/hf --to hf")
    text, ours = "The return statement leaves a function.", load_tokenizer(corpus.split()[-1])
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "hf")(text).input_ids == ours.encode_batch([text])[0]
    assert load_model(tmp_path / "hf").config.eos_token_id == ours.eos_id


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"model_type": "gemma"}, "'gemma' is not supported"),
        ({"hidden_act": "mish"}, "hidden_act 'mish'"),
        ({"rope_parameters": {"rope_type": "dynamic"}}, "'dynamic' is not supported"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"attention_dropout": "n/a"}, "must be a number"),
        ({"num_hidden_layers": 2}, "no place for"),
        ({"vocab_size": 128}, "has the shape [101, 24]"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(references, tmp_path, change, expected):
    source = shutil.copytree(references.folder("untied"), tmp_path / "source")
    (source / "config.json").write_text(json.dumps(json.loads((source / "config.json").read_text()) | change))
    assert expected in refusal("convert", f"--load {source} --save {tmp_path}/out --to native")
    assert not (tmp_path / "out").exists()


class _Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (self.path, "w")


def test_pickled_code_does_not_run(references, tmp_path):
    shutil.copy(references.folder("untied") / "config.json", tmp_path)
    torch.save({"weight": _Trap(f"{tmp_path}/ran")}, tmp_path / "pytorch_model.bin")
    assert "running its code" in refusal("convert", f"--load {tmp_path} --save {tmp_path}/out --to native")
    assert not (tmp_path / "ran").exists()


def test_nothing_is_overwritten(references, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    assert "already exists" in refusal("convert", f"--load {references.folder('untied')} --save {tmp_path} --to hf")
