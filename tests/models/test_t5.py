"""T5 equals transformers under every layout, on batches of sources and targets that differ in length."""

import json
import shutil
from dataclasses import replace
from functools import partial
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file

from megatron_lite.checkpoint.loading import open_model
from megatron_lite.config.t5 import T5Config
from megatron_lite.generation.transformers_check import logit_error
from megatron_lite.models.t5.attention import distance_buckets
from tests.commands import refusal, run
from tests.ranks import LR, RaggedPairs, build_engine, on_layout, step_batches, train_on_ranks
from tests.reference import load_model, mean_loss, seq2seq_outputs

LAYOUTS = [
    ("t5", ""),
    ("flan", "--micro-batch-size 12 --mlp-chunk-size 16"),
    pytest.param("mt5", "--tp 2 --micro-batch-size 4", marks=pytest.mark.quick),  # three heads
    ("t5", "--tp 3 --no-sequence-parallel --micro-batch-size 6"),
    ("t5", "--tp 2 --pp 2 --dp 2 --micro-batch-size 2"),
    ("flan", "--tp 2 --pp 2 --dp 2 --micro-batch-size 3 --zero-stage 3 --checkpoint-activations"),
    ("t5", "--pp 3 --micro-batch-size 3 --pipeline-layers 1 2 2"),  # both bias tables span stages
    ("flan", "--pp 3 --micro-batch-size 3 --pipeline-layers 2 3 0 --pipeline-schedule zero-bubble"),
    ("t5", "--pp 3 --virtual-stages 3 --micro-batch-size 4"),  # a boundary after every block
    (
        "t5",
        "--pp 2 --dp 2 --pipeline-schedule zbv --zero-stage 2 --micro-batch-size 2 --recompute-granularity attention",
    ),
    ("flan", "--tp 3 --micro-batch-size 4 --recompute-granularity selective"),
    ("t5", "--dp 3 --zero-stage 0 --micro-batch-size 2 --recompute-granularity mlp"),
    pytest.param("flan", "--dp 2 --deepspeed --micro-batch-size 3", marks=pytest.mark.quick),
    ("t5", "--dp 2 --tp 2 --deepspeed --zero-stage 2 --micro-batch-size 3"),
    ("t5", "--dp 2 --pp 2 --deepspeed --zero-stage 3 --micro-batch-size 3"),
    pytest.param("t5", "--dp 2 --zero-stage 3 --offload --micro-batch-size 3", marks=pytest.mark.quick),
    pytest.param("flan", "--device cuda --fp32 --micro-batch-size 4", marks=pytest.mark.gpu),
    pytest.param("t5", "--device cuda --fp32 --no-compile --micro-batch-size 4", marks=pytest.mark.gpu),
]


@pytest.mark.parametrize(("model", "layout"), LAYOUTS)
def test_layout_equals_transformers(references, model, layout):
    train_on_ranks(f"--load {references.folder(model)} {layout}").assert_close(references.train(model))


def test_the_padded_attention_of_a_gpu_equals_transformers(references):
    flags = f"--load {references.folder('flan')} --micro-batch-size 4"
    with mock.patch("megatron_lite.models.t5.attention.goes_by_sample", lambda query: False):
        train_on_ranks(flags).assert_close(references.train("flan"))


def _graph_counts(flags, world):
    from torch._dynamo.utils import counters

    # Tracing is what can fail. Generating C++ for each graph would take minutes.
    traced = partial(torch.compile, backend="aot_eager")
    with mock.patch("torch.compile", lambda function, fullgraph, options=None: traced(function, fullgraph=fullgraph)):
        engine, settings = build_engine(flags, world)
    history = []
    for step in range(5):
        result = engine.compute_gradients(step_batches(engine, settings, step))
        engine.update(result, LR)
        history.append((result.loss, counters["stats"]["unique_graphs"]))
    return history


def test_compiled_layers_equal_transformers_and_stop_recompiling_as_lengths_vary(references):
    flags = f"--load {references.folder('flan')} --compile --micro-batch-size 12 --dp 1"
    losses, graphs = zip(*on_layout(flags, _graph_counts)[0], strict=True)
    assert losses[:3] == pytest.approx(references.train("flan").losses, rel=1e-5)
    assert graphs[-1] == graphs[-3] > 0


def test_dropout_does_not_follow_the_layout(references):
    flags = f"--load {references.folder('flan')} --hidden-dropout 0.1 --attention-dropout 0.1"
    alone = train_on_ranks(f"{flags} --micro-batch-size 12", steps=1)
    assert alone.losses[0] != pytest.approx(references.train("flan").losses[0], rel=1e-3)
    layout = "--tp 2 --pp 2 --micro-batch-size 3 --mlp-chunk-size 8 --recompute-granularity attention"
    train_on_ranks(f"{flags} {layout}", steps=1).assert_close(alone)


@pytest.mark.parametrize("side", ["encoder", "decoder"])
@pytest.mark.parametrize(("buckets", "distance"), [(32, 128), (64, 256), (10, 100)])
def test_buckets_equal_transformers(side, buckets, distance):
    from transformers.models.t5.modeling_t5 import T5Attention

    sizes = {"num_layers": 1, "hidden_size": 8, "num_attention_heads": 1, "vocab_size": 9}
    config = T5Config.from_values(sizes | {"relative_attention_num_buckets": buckets})
    ours = distance_buckets(replace(config, relative_attention_max_distance=distance), side, 600, torch.device("cpu"))
    theirs = T5Attention._relative_position_bucket(-torch.arange(-599, 600), side == "encoder", buckets, distance)
    seen = slice(0 if side == "encoder" else 599, None)
    assert ours[seen].equal(theirs[seen])


def _logits(flags, world):
    engine, _ = build_engine(flags, world)
    batch = engine.model.micro_batch(RaggedPairs(32000, 40).batch(range(3, 6)), world.device)
    results = engine.forward([replace(batch, tensors={k: v for k, v in batch.tensors.items() if k != "labels"})])
    return results[0][0] if results else torch.empty(0)


@pytest.mark.parametrize("name", ["google-t5/t5-small", "google/flan-t5-small"])
def test_published_models_equal_transformers(name, tmp_path):
    arrays = RaggedPairs(32000, 40).batch(range(3, 6))
    run("convert", f"--load {name} --save {tmp_path}/native --to native")
    run("convert", f"--load {tmp_path}/native --save {tmp_path}/hf --to hf")
    expected = seq2seq_outputs(load_model(name), arrays).logits
    assert seq2seq_outputs(load_model(tmp_path / "hf"), arrays).logits.equal(expected)
    for layout in ("--tp 4", "--pp 2"):
        ours = torch.cat(on_layout(f"--load {name} {layout}", _logits), dim=1)
        torch.testing.assert_close(ours, expected[arrays["labels"] >= 0], rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("tied", ["--tie-embeddings", "--no-tie-embeddings"])
@pytest.mark.parametrize("scaled", ["--scale-outputs", "--no-scale-outputs --gated-mlp --activation gelu"])
def test_tying_and_scaling_are_independent_and_survive_an_export(tmp_path, tied, scaled):
    run(
        "pretrain-t5",
        f"--model t5-tiny {tied} {scaled} --mock-data --train-iters 0 --eval-iters 0 --save {tmp_path}/run",
    )
    run("convert", f"--load {tmp_path}/run --save {tmp_path}/hf --to hf --verify")
    assert open_model(f"{tmp_path}/hf").record.config == open_model(f"{tmp_path}/run").record.config


def test_reads_a_model_as_transformers_4_wrote_it(references, tmp_path):
    shutil.copytree(references.folder("t5"), tmp_path, dirs_exist_ok=True)
    config = json.loads((tmp_path / "config.json").read_text())
    for key in ("scale_decoder_outputs", "tie_word_embeddings", "dense_act_fn", "is_gated_act", "feed_forward_proj"):
        config.pop(key, None)
    (tmp_path / "config.json").write_text(json.dumps(config))
    torch.save(load_model(references.folder("t5")).state_dict(), tmp_path / "pytorch_model.bin")  # with every copy
    (tmp_path / "model.safetensors").unlink()
    stored = open_model(str(tmp_path))
    assert stored.record.config["tie_embeddings"] and logit_error(stored, references.folder("t5"), torch.float32) < 1e-5


def test_an_embedding_under_another_of_its_names_is_not_lost(references, tmp_path):
    shutil.copytree(references.folder("flan"), tmp_path, dirs_exist_ok=True)
    weights = load_file(tmp_path / "model.safetensors")
    weights["decoder.embed_tokens.weight"] = weights.pop("shared.weight")
    save_file(weights, tmp_path / "model.safetensors")
    assert logit_error(open_model(str(tmp_path)), references.folder("flan"), torch.float32) < 1e-5


@pytest.mark.parametrize("layout", ["", "--tp 2 --pp 2 --pipeline-schedule zero-bubble"])
def test_fp16_trains_a_model_that_overflows_it(references, tmp_path, layout):
    """Inside each MLP, and in the residual stream."""
    shutil.copytree(references.folder("flan"), tmp_path, dirs_exist_ok=True)
    weights = load_file(tmp_path / "model.safetensors")
    large = {name: tensor * (200 if "DenseReluDense" in name else 1) for name, tensor in weights.items()}
    save_file(large, tmp_path / "model.safetensors", {"format": "pt"})
    arrays = RaggedPairs(101, 13).batch(range(12))
    assert not mean_loss(load_model(tmp_path).half(), arrays).isfinite()
    reference = load_model(tmp_path)
    (expected := mean_loss(reference, arrays)).backward()
    ours = train_on_ranks(f"--load {tmp_path} --fp16 --micro-batch-size 6 {layout}", loss_scale=2.0**10)
    assert ours.losses[0] == pytest.approx(expected.item(), rel=5e-3)
    assert torch.tensor([*ours.losses, *ours.norms, ours.valid_loss]).isfinite().all()
    name = "decoder.block.1.layer.2.DenseReluDense.wo.weight"
    gradient = reference.get_parameter(name).grad
    assert (ours.gradients[0][name] - gradient).norm() < 5e-2 * gradient.norm()


def test_mistakes_are_named(references):
    t5, llama = f"--load {references.folder('t5')} --mock-data", f"--load {references.folder('tied')} --mock-data"
    assert "T5 does not support context parallelism" in refusal("pretrain-t5", f"{t5} --seq-length 32 --cp 2")
    assert "See pretrain_t5.py" in refusal("pretrain-llama", t5)
    assert "See pretrain_llama.py" in refusal("pretrain-t5", llama)
    assert "the weights in" in refusal("pretrain-t5", f"{t5} --gated-mlp")
    assert "sentinels" in refusal("pretrain-t5", f"{t5} --seq-length 2048")
    assert "--rope-theta is no option of a t5" in refusal("verify", f"{t5} --rope-theta 5")


def test_the_planner_and_verify_know_t5(capsys):
    run("plan", "--model flan-t5-xxl --gpus 16 --global-batch-size 128 --top 2")
    assert "pretrain_t5.py --model flan-t5-xxl" in capsys.readouterr().out
    run("verify", "--model t5-large --tp 3 --device cpu --fp16 --global-batch-size 2")
