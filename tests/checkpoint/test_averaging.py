"""convert --average against the mean of whole tensors."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

from megatron_lite import read_weights
from megatron_lite.checkpoint import averaging, stored_tensors
from megatron_lite.checkpoint.loading import open_model
from megatron_lite.checkpoint.stored_tensors import StoredTensors
from megatron_lite.layers.router import BIAS
from tests.commands import SMALL, column, pretrain, refusal, run
from tests.reference import load_model
from tests.tuning import finetune, records, with_tokenizer, write

EXPERTS = "--num-experts 4 --moe-router-enable-expert-bias --moe-router-bias-update-rate 0.1 --moe-aux-loss-coeff 0"
RUN = f"{SMALL} {EXPERTS} --mock-data --vocab-size 64 --lr-decay-style constant --eval-iters 0"


@pytest.fixture(scope="module")
def steps(tmp_path_factory):
    """Three steps of one run, which two layouts saved."""
    folder = tmp_path_factory.mktemp("run")
    pretrain(f"{RUN} --save {folder} --train-iters 1 --tp 2")
    pretrain(f"{RUN} --save {folder} --train-iters 3 --save-interval 1")
    return sorted(folder.glob("step-*"))


def assert_is_mean(result, sources):
    ours, theirs = read_weights(result), [read_weights(source) for source in sources]
    assert ours.keys() == theirs[0].keys()
    for name, tensor in ours.items():
        mean = torch.stack([each[name].double() for each in theirs]).mean(0)
        torch.testing.assert_close(tensor.double(), mean, rtol=1e-6, atol=1e-7, msg=name)
    return ours, theirs


@pytest.mark.quick
def test_the_mean_of_checkpoints_and_exports_starts_a_new_run(steps, tmp_path):
    run("convert", f"--load {steps[1]} --save {tmp_path}/second --to native")
    sources = [steps[0], tmp_path / "second", steps[2].parent]
    run("convert", f"--average {' '.join(map(str, sources))} --save {tmp_path}/mean --to native")
    ours, theirs = assert_is_mean(tmp_path / "mean", steps)
    assert any(name.endswith(BIAS) and not torch.equal(ours[name], theirs[-1][name]) for name in ours)
    rows = pretrain(f"{RUN} --load {tmp_path}/mean --train-iters 1", tmp_path / "metrics")
    assert column(rows, "step") == [1]


@pytest.mark.parametrize("model", ["yarn", "llama3", "qwen2 moe", "flan"])
def test_a_native_checkpoint_and_a_hugging_face_folder_mix(references, tmp_path, model):
    source = references.folder(model)
    flags = "--mock-data --device cpu --seq-length 16 --train-iters 1 --lr 0.1 --eval-iters 0 --global-batch-size 2"
    run("pretrain-t5" if model == "flan" else "pretrain-llama", f"--load {source} {flags} --save {tmp_path}/run")
    run("convert", f"--load {tmp_path}/run --save {tmp_path}/export --to hf")
    sources = [tmp_path / "export", tmp_path / "run", source]
    run("convert", f"--average {' '.join(map(str, sources))} --save {tmp_path}/mean --to hf --verify")
    assert_is_mean(tmp_path / "mean", sources)


def test_half_precision_is_summed_in_fp32(tmp_path):
    pretrain(f"{SMALL} --mock-data --vocab-size 64 --train-iters 3 --save-interval 1 --save {tmp_path}/run")
    steps = sorted(tmp_path.glob("run/step-*"))
    halves = [tmp_path / f"half-{number}" for number in range(3)]
    for step, half in zip(steps, halves, strict=True):
        run("convert", f"--load {step} --save {half} --to hf --dtype bf16")
    run("convert", f"--average {' '.join(map(str, halves))} --save {tmp_path}/mean --to hf")
    files = [load_file(folder / "model.safetensors") for folder in halves]
    for name, tensor in load_file(tmp_path / "mean/model.safetensors").items():
        assert torch.equal(tensor, (sum(each[name].float() for each in files) / 3).to(files[0][name].dtype)), name
    run("convert", f"--load {steps[0]} --save {tmp_path}/full --to hf")
    run("convert", f"--average {tmp_path}/full {halves[1]} --save {tmp_path}/mixed --to hf")
    assert_is_mean(tmp_path / "mixed", [tmp_path / "full", halves[1]])


def test_lora_runs_give_the_mean_of_their_merged_weights_and_frozen_ones_stay(references, tmp_path):
    folder = with_tokenizer(references.folder("untied"), tmp_path / "model")
    flags = f"--load {folder} --train-data {write(tmp_path / 't.jsonl', records(8))} --lora-rank 2 --lr 0.1"
    finetune(f"{flags} --lora-targets v_proj --train-iters 3 --save-interval 1 --save {tmp_path}/run", tmp_path / "m")
    sources = sorted((tmp_path / "run").glob("step-*"))
    average = f"--average {' '.join(map(str, sources))} --save {tmp_path}/mean"
    assert "no adapter" in refusal("convert", f"{average} --to peft")
    run("convert", f"{average} --to hf --verify")
    ours, _ = assert_is_mean(tmp_path / "mean", sources)
    for name, tensor in load_model(folder).state_dict().items():
        assert torch.equal(ours[name], tensor) == ("v_proj" not in name), name
    assert (tmp_path / "mean/tokenizer.json").exists()


def test_it_reads_a_few_rows_at_a_time(steps, tmp_path, monkeypatch):
    sizes, read_into = [], StoredTensors.read_into

    def recording(self, out, part):
        sizes.append(part.box.numel)
        read_into(self, out, part)

    monkeypatch.setattr(stored_tensors, "ELEMENTS_AT_A_TIME", 100)
    monkeypatch.setattr(StoredTensors, "read_into", recording)
    run("convert", f"--average {steps[0]} {steps[1]} --save {tmp_path}/mean --to native")
    assert max(sizes) <= 100 < sum(sizes)
    assert_is_mean(tmp_path / "mean", steps[:2])


def test_what_has_no_mean_is_refused_by_name(references, steps, tmp_path):
    def refused(*sources):
        return refusal("convert", f"--average {' '.join(map(str, sources))} --save {tmp_path}/mean --to native")

    untied = references.folder("untied")
    assert "--num-layers is 3 and 5" in refused(untied, references.folder("tied"))
    assert "rotary positions" in refused(untied, references.folder("yarn"))
    assert "the kind of model is Decoder and T5" in refused(untied, references.folder("t5"))
    assert "two models or more" in refused(steps[0].parent)
    assert "--average" in refused(untied, tmp_path / "missing/step-1/x")
    assert "only one of them" in refused(untied, untied, "--load", untied)
    first, second = (with_tokenizer(untied, tmp_path / name) for name in "ab")
    file = second / "tokenizer.json"
    file.write_text(file.read_text().replace('"w1"', '"other"'))
    assert "mean different tokens" in refused(first, second)
    config = json.loads((yarn := references.folder("yarn")).joinpath("config.json").read_text())
    config["rope_parameters"]["factor"] = 2.0
    shutil.copytree(yarn, tmp_path / "other").joinpath("config.json").write_text(json.dumps(config))
    assert "--rope-scaling-factor is 4.0 and 2.0" in refused(yarn, tmp_path / "other")
    shard = shutil.copytree(steps[1], tmp_path / "damaged") / "shard-00000.bin"
    shard.write_bytes(bytes(shard.stat().st_size))
    assert "checksum" in refused(steps[0], tmp_path / "damaged", steps[2])
    assert not (tmp_path / "mean").exists()
    assert "Nothing is overwritten" in refusal("convert", f"--average {untied} {first} --save {first} --to hf")


def test_options_that_leave_the_logits_alone_may_differ(references, tmp_path):
    source = references.folder("untied")
    changes = "--hidden-dropout 0.1 --max-position-embeddings 99"
    run("convert", f"--load {source} --save {tmp_path}/other --to native {changes}")
    mean = averaging.averaged([open_model(str(source)), open_model(f"{tmp_path}/other")])
    assert mean.record.config["max_position_embeddings"] == 99
