"""The layout never changes the result: loss, gradient norm, every gradient and the weights equal transformers'."""

import pytest

from tests.ranks import train_on_ranks

LAYOUTS = [
    ("untied", ""),
    ("untied", "--micro-batch-size 12"),
    ("untied", "--dp 2 --zero-stage 0"),
    ("untied", "--dp 3 --micro-batch-size 2"),
    ("untied", "--tp 2 --micro-batch-size 3"),
    ("untied", "--tp 2 --no-sequence-parallel --micro-batch-size 3"),
    ("untied", "--tp 3 --micro-batch-size 4"),  # two KV heads: two ranks copy one, the third has the other
    ("untied", "--tp 2 --pp 2 --dp 2 --micro-batch-size 2"),
    ("untied", "--pp 5 --micro-batch-size 6"),  # fewer micro-batches than stages, and stages without layers
    ("untied", "--pp 2 --pipeline-layers 0 3 --checkpoint-activations"),
    ("nine heads", "--tp 2 --pp 2 --micro-batch-size 3"),
    ("nine heads", "--tp 3 --micro-batch-size 4"),
    ("nine heads", "--tp 4 --micro-batch-size 6"),
    ("one kv head", "--tp 2 --dp 2 --micro-batch-size 3"),
    ("one kv head", "--tp 2 --no-sequence-parallel --micro-batch-size 6"),
    ("tied", "--dp 2 --micro-batch-size 3"),
    ("tied", "--pp 2 --dp 2 --micro-batch-size 2"),
    ("tied", "--tp 2 --pp 2 --dp 2 --micro-batch-size 3 --checkpoint-activations"),
    ("tied", "--pp 3 --dp 2 --zero-stage 0"),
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


def test_compiled_blocks_equal_transformers(references):
    flags = f"--load {references.folder('tied')} --tp 2 --micro-batch-size 6 --compile --checkpoint-activations"
    train_on_ranks(flags).assert_close(references.train("tied"))


@pytest.mark.parametrize(
    "layout",
    [
        pytest.param("--no-compile", marks=pytest.mark.gpu),
        pytest.param("--compile", marks=pytest.mark.gpu),
        pytest.param("--compile --checkpoint-activations", marks=pytest.mark.gpu),
        *(pytest.param(f"--{axis} 2", marks=pytest.mark.gpu(count=2)) for axis in ("tp", "pp", "dp")),
        pytest.param("--tp 2 --pp 2 --dp 2", marks=pytest.mark.gpu(count=8)),
    ],
)
def test_gpu_equals_transformers(references, layout):
    flags = f"--load {references.folder('tied')} --device cuda --micro-batch-size 2 {layout}"
    train_on_ranks(f"{flags} --fp32").assert_close(references.train("tied"), tolerance=1e-3)
    assert train_on_ranks(f"{flags} --bf16").losses == pytest.approx(references.train("tied").losses, rel=2e-2)
