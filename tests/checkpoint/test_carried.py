"""Heads for multi-token prediction reach an export from the model's first folder, or the export says why not."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from megatron_lite.checkpoint.carried import source_name
from megatron_lite.checkpoint.loading import open_model
from tests.checkpoint.test_quantised import FP8, WEIGHTS, to_fp8
from tests.checkpoint.test_settings import edited, update
from tests.commands import pretrain, refusal, run
from tests.tuning import finetune, records, with_tokenizer, write

TRAINING = "--device cpu --mock-data --seq-length 8 --global-batch-size 2 --eval-iters 0 --train-iters 1 --lr 1e-2"
COUNT = "num_nextn_predict_layers"


def add_heads(folder, prefix="model.layers.3.", seed=0):
    """Adds a layer like the last, with a projection more, and returns its tensors."""
    torch.manual_seed(seed)
    tensors, last = load_file(folder / WEIGHTS), "model.layers.2."
    heads = {name.replace(last, prefix): torch.randn_like(each) for name, each in tensors.items() if last in name}
    heads[f"{prefix}eh_proj.weight"] = torch.randn(24, 48)
    save_file(tensors | heads, folder / WEIGHTS)
    return heads


def assert_holds(folder, heads, count, key=COUNT):
    exported = {
        name: each for name, each in load_file(folder / WEIGHTS).items() if "layers.3." in name or "mtp" in name
    }
    torch.testing.assert_close(exported, heads, rtol=0, atol=0)
    assert json.loads((folder / "config.json").read_text())[key] == count


@pytest.fixture
def source(references, tmp_path):
    return edited(references.folder("deepseek v3"), tmp_path / "source", **{COUNT: 1})


@pytest.mark.parametrize(
    ("model", "prefix", "key"),
    [
        ("deepseek v3", "model.layers.3.", COUNT),
        ("glm", "model.layers.3.", COUNT),
        ("qwen3.5", "mtp.layers.0.", "mtp_num_hidden_layers"),
    ],
)
def test_heads_pass_through_training(references, tmp_path, capsys, model, prefix, key):
    heads = add_heads(source := edited(references.folder(model), tmp_path / "source", **{key: 1}), prefix)
    assert "training makes them stale" in " ".join(open_model(str(source)).notices)
    pretrain(f"{TRAINING} --load {source} --save {tmp_path}/run")
    assert not heads.keys() & open_model(f"{tmp_path}/run").weights.tensors.keys()
    capsys.readouterr()
    run("convert", f"--load {tmp_path}/run --save {tmp_path}/hf --to hf --verify")
    assert f"copied from {source}. They are not trained, so they are stale" in capsys.readouterr().out
    assert_holds(tmp_path / "hf", heads, 1, key)
    run("convert", f"--load {tmp_path}/run --save {tmp_path}/bare --to hf --drop-mtp")
    assert_holds(tmp_path / "bare", {}, 0, key)


def test_a_source_that_moved_or_changed(source, tmp_path, capsys):
    heads = add_heads(source)
    run("convert", f"--load {source} --save {tmp_path}/native --to native")
    assert f"keep {source}" in capsys.readouterr().out
    moved, export = shutil.move(source, tmp_path / "moved"), f"--load {tmp_path}/native --save {tmp_path}/hf --to hf"
    assert "which is gone" in open_model(f"{tmp_path}/native").notices[0]
    assert "--mtp-source, or leave them out with --drop-mtp" in refusal("convert", export)
    add_heads(shutil.copytree(moved, source), seed=1)
    assert f"{source} does not hold the heads" in refusal("convert", export)
    again = f"--load {tmp_path}/native --save {tmp_path}/hf --to native --mtp-source {source}"
    assert f"{source} does not hold the heads" in refusal("convert", again)
    assert not (tmp_path / "hf").exists()
    run("convert", f"{export} --mtp-source {moved}")
    assert_holds(tmp_path / "hf", heads, 1)


def test_adapters_find_the_heads_with_their_model(source, tmp_path):
    heads = add_heads(base := with_tokenizer(source, tmp_path / "base"))
    data = write(tmp_path / "data.jsonl", records(4))
    finetune(f"--load {base} --train-data {data} --lora-rank 2 --save {tmp_path}/run", tmp_path / "m")
    moved = shutil.move(base, tmp_path / "moved")
    run("convert", f"--load {tmp_path}/run --base-model {moved} --save {tmp_path}/hf --to hf")
    assert_holds(tmp_path / "hf", heads, 1)


def test_quantised_heads_are_dequantised(source, tmp_path):
    heads = add_heads(source)
    quantised, plain = to_fp8(load_file(source / WEIGHTS))
    save_file(quantised, source / WEIGHTS)
    update(source / "config.json", quantization_config=FP8)
    run("convert", f"--load {source} --save {tmp_path}/hf --to hf")
    assert_holds(tmp_path / "hf", {name: plain[name] for name in heads}, 1)


def test_the_count_says_what_the_files_hold(source, tmp_path):
    run("convert", f"--load {source} --save {tmp_path}/hf --to hf")
    assert_holds(tmp_path / "hf", {}, 0)
    add_heads(tmp_path / "hf")
    assert f"{COUNT} is 0" in refusal("convert", f"--load {tmp_path}/hf --save {tmp_path}/out --to native")


def test_heads_do_not_fit_another_vocabulary(source, tmp_path):
    add_heads(source)
    run("convert", f"--load {source} --save {tmp_path}/native --to native")
    update(source / "config.json", vocab_size=120)
    assert "whose vocab_size changed" in refusal("convert", f"--load {tmp_path}/native --save {tmp_path}/hf --to hf")


def test_a_hub_model_is_recorded_by_name_and_commit():
    assert source_name(f"/cache/hub/models--org--name/snapshots/{'a1' * 20}") == f"org/name@{'a1' * 20}"
