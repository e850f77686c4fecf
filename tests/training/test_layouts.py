"""The layout never changes the result: loss, gradient norm, every gradient and the weights equal transformers'."""

import pytest

from tests.ranks import build_engine, on_ranks, step_batches, train_on_ranks
from tests.rehearsal.nccl_rules import train_under_nccl_rules

LAYOUTS = [
    pytest.param("untied", "", marks=pytest.mark.quick),
    ("untied", "--micro-batch-size 12"),
    ("untied", "--dp 2 --zero-stage 0"),
    ("untied", "--dp 3 --micro-batch-size 2"),
    pytest.param("untied", "--dp 5 --zero-stage 3", marks=pytest.mark.quick),  # 12 samples on 5 ranks
    ("tied", "--dp 3 --pp 2 --micro-batch-size 7"),  # one replica has no sample
    ("untied", "--tp 2 --micro-batch-size 3"),
    pytest.param("untied", "--tp 2 --no-sequence-parallel --micro-batch-size 3", marks=pytest.mark.quick),
    pytest.param(
        "untied", "--tp 3 --micro-batch-size 4", marks=pytest.mark.quick
    ),  # two KV heads: two ranks copy one, the third has the other
    ("untied", "--tp 2 --pp 2 --dp 2 --micro-batch-size 2"),
    ("untied", "--pp 5 --micro-batch-size 6"),  # fewer micro-batches than stages, and stages without layers
    ("untied", "--pp 2 --pipeline-layers 0 3 --checkpoint-activations"),
    ("nine heads", "--tp 2 --pp 2 --micro-batch-size 3"),
    ("wide", "--tp 3 --micro-batch-size 12"),
    ("nine heads", "--tp 3 --micro-batch-size 4"),
    ("nine heads", "--tp 4 --micro-batch-size 6"),
    ("one kv head", "--tp 2 --dp 2 --micro-batch-size 3"),
    ("one kv head", "--tp 2 --no-sequence-parallel --micro-batch-size 6"),
    ("tied", "--dp 2 --micro-batch-size 3"),
    pytest.param("tied", "--pp 2 --dp 2 --micro-batch-size 2", marks=pytest.mark.quick),
    ("tied", "--tp 2 --pp 2 --dp 2 --micro-batch-size 3 --checkpoint-activations"),
    ("tied", "--pp 3 --dp 2 --zero-stage 0"),
    pytest.param(
        "tied", "--pp 2 --pipeline-schedule interleaved --micro-batch-size 4", marks=pytest.mark.quick
    ),  # both neighbours are one rank
    ("tied", "--pp 2 --virtual-stages 3 --dp 2 --micro-batch-size 2"),
    ("tied", "--pp 3 --pipeline-schedule zero-bubble --dp 2 --recompute-granularity mlp"),
    pytest.param(
        "tied",
        "--pp 2 --pipeline-schedule zero-bubble --tp 2 --micro-batch-size 3 --recompute-num-layers 1",
        marks=pytest.mark.quick,
    ),
    ("tied", "--pp 3 --pipeline-schedule zbv --micro-batch-size 6 --recompute-granularity attention"),
    ("tied", "--pp 2 --pipeline-schedule zbv --tp 2 --dp 2 --micro-batch-size 2 --recompute-granularity selective"),
    ("untied", "--pipeline-schedule zbv --micro-batch-size 4"),
    ("biases", "--tp 3 --micro-batch-size 6"),
    ("biases", "--tp 2 --no-sequence-parallel --micro-batch-size 6"),
    ("qwen3", "--tp 3 --no-sequence-parallel --micro-batch-size 6"),
    *(
        (family, "--tp 2 --pp 2 --micro-batch-size 6")
        for family in ("linear rope", "llama3", "yarn", "mistral", "qwen2")
    ),
]


@pytest.mark.parametrize(("model", "layout"), LAYOUTS)
def test_layout_equals_transformers(references, model, layout):
    train_on_ranks(f"--load {references.folder(model)} {layout}").assert_close(references.train(model))


def test_gradient_scale_without_clipping(references):
    ours = train_on_ranks(f"--load {references.folder('untied')} --dp 4 --clip-grad 0")
    ours.assert_close(references.train("untied", clip=0))


@pytest.mark.parametrize(
    "layout", ["--tp 2 --checkpoint-activations", "--pp 2 --pipeline-schedule zbv --recompute-granularity selective"]
)
def test_compiled_blocks_equal_transformers(references, layout):
    """Compiled code reuses buffers, which NCCL's rules would catch if one were in flight."""
    flags = f"--load {references.folder('tied')} --micro-batch-size 6 --compile {layout}"
    train_under_nccl_rules(flags).assert_close(references.train("tied"))


def _graphs_after_each_step(flags, world):
    from torch._dynamo.utils import counters

    engine, settings = build_engine(flags, world)
    graphs = []
    for step in range(3):
        engine.update(engine.compute_gradients(step_batches(engine, settings, step)), 1e-3)
        graphs.append(counters["stats"]["unique_graphs"])
    engine.zero.wait()
    return graphs, dict(counters["graph_break"])


def test_all_layers_share_one_graph_that_is_never_rebuilt(references):
    flags = f"--load {references.folder('tied')} --micro-batch-size 6 --compile --dp 2 --hidden-dropout 0.1"
    assert on_ranks(2, _graphs_after_each_step, flags) == [([1, 1, 1], {})] * 2


@pytest.mark.parametrize(
    "layout",
    [
        pytest.param("--no-compile", marks=pytest.mark.gpu),
        pytest.param("--compile", marks=pytest.mark.gpu),
        pytest.param("--compile --checkpoint-activations", marks=pytest.mark.gpu),
        *(pytest.param(f"--{axis} 2", marks=pytest.mark.gpu) for axis in ("tp", "pp", "dp")),
        pytest.param("--pp 2 --pipeline-schedule zbv", marks=pytest.mark.gpu),
        pytest.param("--tp 2 --pp 2 --dp 2", marks=pytest.mark.gpu),
    ],
)
def test_gpu_equals_transformers(references, layout):
    flags = f"--load {references.folder('tied')} --device cuda --micro-batch-size 2 {layout}"
    train_on_ranks(f"{flags} --fp32").assert_close(references.train("tied"), tolerance=1e-3)
    assert train_on_ranks(f"{flags} --bf16").losses == pytest.approx(references.train("tied").losses, rel=2e-2)
