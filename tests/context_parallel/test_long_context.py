"""Ring attention, packed documents and chunked MLPs equal transformers."""

import itertools
import json

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from megatron_lite.checkpoint.run_folder import saved_steps, step_folder
from megatron_lite.config.data import DataConfig
from megatron_lite.context_parallel.ring import RingAttention
from megatron_lite.context_parallel.tiles import local_chunks, local_tiles, padded_length
from megatron_lite.data.pretrain.splits import open_datasets
from megatron_lite.distributed.mesh import Group
from megatron_lite.kernels.attention_tiles import Shape, tile_backward, tile_forward
from tests.commands import SMALL, assert_same_state, column, pretrain, read_metrics, refusal, run, stored_state
from tests.ranks import train_on_ranks
from tests.reference import load_model, mean_loss


@pytest.mark.parametrize(
    ("model", "layout"),
    [
        pytest.param("untied", "--cp 2", marks=pytest.mark.quick),
        ("untied", "--cp 3 --zero-stage 0"),
        ("mistral", "--cp 4 --zero-stage 2"),
        ("qwen2", "--cp 3 --tp 2 --no-sequence-parallel --checkpoint-activations"),
        ("one kv head", "--cp 2 --tp 2 --dp 2 --zero-stage 3 --recompute-granularity attention"),
        ("tied", "--cp 2 --tp 2 --pp 2 --pipeline-schedule zbv --recompute-granularity selective"),
        ("tied", "--cp 2 --dp 2 --deepspeed --zero-stage 2"),
        ("biases", "--cp 2 --tp 2 --mlp-chunk-size 10"),
        ("biases", "--pp 2 --pipeline-schedule zero-bubble --mlp-chunk-size 7 --checkpoint-activations"),
    ],
)
def test_layout_equals_transformers(references, model, layout):
    train_on_ranks(f"--load {references.folder(model)} --micro-batch-size 6 {layout}").assert_close(
        references.train(model)
    )


@pytest.mark.parametrize("layout", ["--dp 2 --cp 2", "--cp 4"])
def test_gradient_scale_with_ranks_that_hold_no_label(references, layout):
    flags = f"--load {references.folder('untied')} --micro-batch-size 6 --clip-grad 0 {layout}"
    train_on_ranks(flags, labelled=(1,)).assert_close(references.train("untied", clip=0, labelled=(1,)))


@pytest.mark.parametrize(
    ("model", "layout"),
    [
        ("untied", ""),
        ("mistral", "--tp 2 --pp 2"),
        pytest.param("mistral", "--cp 3", marks=pytest.mark.quick),
        ("untied", "--cp 2 --compile"),
        pytest.param("mistral", "--device cuda --fp32", marks=pytest.mark.gpu),
        pytest.param("mistral", "--device cuda --fp32 --cp 2", marks=pytest.mark.gpu),
    ],
)
def test_packed_documents_equal_separate_ones(references, model, layout):
    ours = train_on_ranks(f"--load {references.folder(model)} --micro-batch-size 6 {layout}", packed=True)
    ours.assert_close(references.train(model, packed=True))


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.integers(1, 4), st.integers(1, 40), st.none() | st.integers(1, 12), st.sets(st.integers(1, 39), max_size=5))
def test_tiles_cover_what_is_visible_exactly_once(ranks, length, window, starts):
    length = padded_length(length, ranks)
    edges = [0, *sorted(start for start in starts if start < length), length]
    documents = [range(start, stop) for start, stop in itertools.pairwise(edges)]
    chunks = [local_chunks(length, ranks, rank) for rank in range(ranks)]
    places = [[place for chunk in own for place in chunk] for own in chunks]
    seen, work = [], [0] * ranks
    for rank in range(ranks):
        for owner in range(ranks):
            for queries, keys, shape in local_tiles(chunks[rank], chunks[owner], documents, window):
                assert shape is Shape.FULL or len(queries) == len(keys)
                pairs = [
                    (places[rank][query], places[owner][key])
                    for row, query in enumerate(queries)
                    for column, key in enumerate(keys)
                    if {Shape.FULL: True, Shape.CAUSAL: column <= row, Shape.REVERSED: column >= row}[shape]
                ]
                seen, work[rank] = seen + pairs, work[rank] + len(pairs)
    assert sorted(seen) == [(q, k) for each in documents for q in each for k in each if 0 <= q - k < (window or length)]
    assert window or len(documents) > 1 or len(set(work)) == 1  # plain causal work is balanced


@pytest.mark.parametrize("kernel", ["flash", "efficient"])
def test_calls_to_gpu_kernels_match_their_signatures(kernel):
    """Only shapes are checked here. The GPU tests check values."""
    query, key, value = (torch.empty(2, 5, heads, 8, device="meta", dtype=torch.bfloat16) for heads in (4, 2, 2))
    out, lse = tile_forward(kernel, Shape.REVERSED, query, key, value)
    grads = tile_backward(kernel, Shape.REVERSED, out, query, key, value, out, lse)
    assert [each.shape for each in (out, lse, *grads)] == [query.shape, (2, 5, 4), query.shape, key.shape, value.shape]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_half_precision_tiles_equal_fp32(device):
    torch.manual_seed(0)
    inputs, documents = [torch.randn(2, 200, heads, 16) for heads in (4, 2, 2)], torch.arange(400).view(2, 200) // 130
    attention, results = RingAttention(Group(), window=50), []
    for where, dtype in ((device, torch.bfloat16), ("cpu", torch.float32)):
        leaves = [each.to(where, dtype).requires_grad_() for each in inputs]
        out = attention(*leaves, documents)
        results.append([each.float().cpu() for each in (out, *torch.autograd.grad(out.square().sum(), leaves))])
    for ours, expected in zip(*results, strict=True):
        assert (ours - expected).norm() < 2e-2 * expected.norm()


def test_a_stretched_context_reaches_the_export(references, tmp_path):
    flags = f"--load {references.folder('llama3')} --device cpu --mock-data --global-batch-size 2 --eval-iters 1 --cp 2"
    stretch = "--seq-length 100 --rope-theta 500 --rope-scaling yarn --rope-scaling-factor 8"
    pretrain(f"{flags} {stretch} --train-iters 1 --save {tmp_path}/run", tmp_path / "metrics")
    run("convert", f"--load {tmp_path}/run --save {tmp_path}/hf --to hf")
    config = json.loads((tmp_path / "hf/config.json").read_text())
    assert (config["max_position_embeddings"], config["rope_theta"], config["rope_scaling"]["beta_fast"]) == (
        100,
        500,
        32,
    )
    valid = open_datasets(DataConfig(mock_data=True), 100, 101, 1234).valid.batch(range(2))
    (reported,) = read_metrics(tmp_path / "metrics", "valid_loss")
    assert mean_loss(load_model(tmp_path / "hf"), valid).item() == pytest.approx(reported["valid_loss"], rel=1e-5)
    assert "--attention-dropout 0" in refusal("pretrain-llama", f"{flags} --attention-dropout 0.1")
    windowed = f"--load {references.folder('qwen2')} --mock-data --train-iters 1 --attention-dropout 0.1"
    assert "sliding window" in refusal("pretrain-llama", windowed)


def test_accuracy_and_parameter_norm_equal_transformers(references, tmp_path):
    flags = f"--load {references.folder('tied')} --device cpu --mock-data --seq-length 63 --global-batch-size 8"
    (row,) = pretrain(f"{flags} --train-iters 1 --eval-iters 0 --tp 2 --cp 2 --pp 2", tmp_path / "metrics")
    model, batch = (
        load_model(references.folder("tied")),
        open_datasets(DataConfig(mock_data=True), 63, 101, 1234).train.batch(range(8)),
    )
    predicted = model(torch.from_numpy(batch["tokens"])).logits.argmax(-1).numpy() == batch["labels"]
    assert row["accuracy"] == pytest.approx(predicted.mean()) and predicted.any()
    assert row["param_norm"] == pytest.approx(torch.nn.utils.get_total_norm(list(model.parameters())).item())


def test_milestones_stay_and_resume_exactly(corpus, tmp_path):
    flags = f"{SMALL} {corpus} --train-iters 8 --cp 2"
    rolling = "--save-interval 1 --save-total-limit 1 --save-milestone-interval 3"
    unbroken = pretrain(f"{flags} --save {tmp_path}/a {rolling}", tmp_path / "a.jsonl")
    assert saved_steps(tmp_path / "a") == [3, 6, 8]
    resumed = pretrain(f"{flags} --load {step_folder(tmp_path / 'a', 3)} --save {tmp_path}/b", tmp_path / "b.jsonl")
    assert column(resumed, "loss") == column(unbroken, "loss")[3:]
    assert_same_state(tmp_path / "b", tmp_path / "a")


def test_weights_only_saves_resume_with_a_new_optimizer(corpus, tmp_path, capfd):
    for _ in range(2):
        rows = pretrain(
            f"{SMALL} {corpus} --train-iters 2 --exit-interval 1 --no-save-optim --save {tmp_path}/run", tmp_path / "m"
        )
    assert column(rows, "step") == [1, 2] and {kind for kind, _ in stored_state(tmp_path / "run")} == {"weight"}
    assert "a new optimizer (none was saved)" in capfd.readouterr().out


def test_weights_and_biases_works_offline(corpus, tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    pretrain(f"{SMALL} {corpus} --train-iters 2 --wandb-project test --wandb-offline --wandb-save-dir {tmp_path}")
    (log,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
    assert all(name in log.read_bytes() for name in (b"param_norm", b"valid_loss"))
