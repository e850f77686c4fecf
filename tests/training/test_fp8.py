"""FP8 training equals a plain reference of its recipe, under any layout.

Rounding is not continuous: once in a while fp32's noise moves a value across one of FP8's boundaries, and that sample's
gradients then differ by percents. A fault would show in every batch. So most of several batches must agree as closely
as without FP8, and all within FP8's own rounding.
"""

import subprocess
import sys

import pytest
import torch

from tests.commands import ROOT, SMALL, column, pretrain, refusal
from tests.fp8_reference import fp8_steps
from tests.fp8_rounding import E4M3, E5M2
from tests.ranks import read_flags, train_on_ranks
from tests.rehearsal.nccl_rules import train_under_nccl_rules

STEPS, BATCH = 4, 3
HYBRID, TENSORWISE = "--fp8-format hybrid", "--fp8-format hybrid --fp8-recipe tensorwise"
AT_REST = f"--lr 0 --global-batch-size {BATCH}"  # so that each step is a comparison of its own
JOB = f"{SMALL} --mock-data --vocab-size 64 --train-iters 2"


def worst_error(ours, expected):
    assert ours.keys() == expected.keys()
    whole = torch.cat([grad.flatten() for grad in expected.values()]).norm()  # a key's bias has only noise
    return max((ours[name] - grad).norm() / max(grad.norm(), 1e-3 * whole) for name, grad in expected.items()).item()


def assert_mostly_equal(outcome, expected):
    steps = zip(outcome.losses, outcome.gradients, expected, strict=True)
    errors = [max(abs(loss / wanted - 1), worst_error(ours, theirs)) for loss, ours, (wanted, theirs) in steps]
    assert sorted(errors)[STEPS // 2 - 1] < 1e-4 and max(errors) < 0.5, errors


@pytest.mark.parametrize(
    ("model", "flags", "recipe"),
    [
        pytest.param("untied", f"{HYBRID} --tp 3 --micro-batch-size 2", {}, marks=pytest.mark.quick),  # KV replicas
        ("biases", "--fp8-format e4m3 --tp 2 --no-sequence-parallel --mlp-chunk-size 9", {"gradient_dtype": E4M3}),
        ("tied", f"{HYBRID} --pp 2 --pipeline-schedule zbv --dp 2 --zero-stage 3 --checkpoint-activations", {}),
        ("one kv head", f"{HYBRID} --tp 2 --cp 2 --no-tp-comm-overlap --recompute-granularity selective", {}),
        ("qwen2 moe", f"{HYBRID} --ep 2 --micro-batch-size 2", {}),  # its routers and experts are not rounded
        ("untied", f"{HYBRID} --tp 2 --lora-rank 3", {"lora": ()}),
        ("tied", f"{HYBRID} --pp 2 --first-last-layers-bf16 --num-layers-at-end-in-bf16 2", {"layers": slice(1, 3)}),
        ("untied", f"{TENSORWISE} --no-fp8-wgrad --micro-batch-size 3", {"is_rowwise": False}),
        (
            "one kv head",
            f"{TENSORWISE} --tp 3 --pipeline-schedule zero-bubble --micro-batch-size 3",
            {"is_rowwise": False, "rounds_wgrad": True},
        ),
    ],
)
def test_a_layout_equals_the_plain_recipe(references, model, flags, recipe):
    folder = references.folder(model)
    outcome = train_under_nccl_rules(f"--load {folder} {AT_REST} {flags}", STEPS)
    assert_mostly_equal(outcome, fp8_steps(folder, STEPS, BATCH, **{"gradient_dtype": E5M2} | recipe))


def test_compiled_layers_equal_the_plain_recipe(references):
    folder = references.folder("one kv head")
    flags = f"--load {folder} {AT_REST} {HYBRID} --tp 2 --micro-batch-size 3 --compile --pipeline-schedule zero-bubble"
    assert_mostly_equal(train_under_nccl_rules(flags, STEPS), fp8_steps(folder, STEPS, BATCH, E5M2))


@pytest.mark.parametrize(("model", "layout"), [("deepseek v3", "--tp 2"), ("qwen3 next", "--tp 3"), ("flan", "--tp 2")])
def test_other_kinds_of_attention_equal_one_process(references, model, layout):
    flags = f"--load {references.folder(model)} {AT_REST} {HYBRID}"
    alone = train_on_ranks(f"{flags} --micro-batch-size 3", STEPS)
    assert_mostly_equal(train_on_ranks(f"{flags} {layout}", STEPS), zip(alone.losses, alone.gradients, strict=True))


def test_fp8_wgrads_add_up_over_micro_batches(references):
    """Its scales differ, but being powers of two they round only the smallest values otherwise."""
    flags = f"--load {references.folder('untied')} {AT_REST} {TENSORWISE}"
    whole, in_parts = (train_on_ranks(f"{flags} --micro-batch-size {size}", 1).gradients[0] for size in (3, 1))
    assert worst_error(in_parts, whole) < 0.2


def test_in_bf16_layouts_differ_by_no_more_than_fp8s_own_rounding():
    flags = f"verify --device cpu --model tiny --seq-length 16 --bf16 {TENSORWISE} --tp 2 --first-last-layers-bf16"
    command = [sys.executable, "-m", "megatron_lite", *flags.split()]
    said = subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.PIPE, text=True).stdout
    assert "FP8 step 3" in said and said.endswith("That of --fp8-recipe tensorwise follows the layout.\n")


def test_a_run_says_what_has_fp8_and_learns_as_without_it(tmp_path, capsys):
    job = f"{JOB} --bf16 --num-experts 4"
    plain, rows = (pretrain(f"{job} {flags}", tmp_path / str(len(flags))) for flags in ("", TENSORWISE))
    assert column(rows, "loss") == pytest.approx(column(plain, "loss"), rel=2e-2)
    assert column(rows, "loss") != column(plain, "loss")
    said = capsys.readouterr().out
    assert all(text in said for text in ("FP8 hybrid, tensorwise", "follows the layout", "experts multiply in bf16"))


@pytest.mark.quick
@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--fp8-recipe delayed", "history of maxima would follow the layout"),
        ("--fp8-recipe rows", "must be rowwise or tensorwise"),
        ("--fp8-wgrad", "needs --fp8-recipe tensorwise"),
        ("--fp16", "needs --bf16"),
        ("--fp32 --dry-run", "needs --bf16"),
        ("--fp8-dot-product-attention", "Only the layers' linear maps"),
        ("--first-last-layers-bf16 --num-layers-at-start-in-bf16 0 --num-layers-at-end-in-bf16 4", "leaves no layer"),
    ],
)
def test_what_cannot_be_honoured_is_refused(flags, message):
    assert message in refusal("pretrain-llama", f"{JOB} {HYBRID} {flags}")


@pytest.mark.quick
@pytest.mark.parametrize(
    ("flags", "notice"),
    [
        ("--no-fp8-wgrad", "--no-fp8-wgrad has no effect without --fp8-format."),
        (f"{HYBRID} --num-layers-at-end-in-bf16 2", "has no effect without --first-last-layers-bf16."),
        (f"{HYBRID} --megatron-defaults", "in place of Megatron's delayed"),
    ],
)
def test_the_user_is_told(flags, notice):
    (said,) = read_flags(flags).notices
    assert notice in said


@pytest.mark.gpu
@pytest.mark.parametrize("recipe", [HYBRID, TENSORWISE])
@pytest.mark.parametrize("layout", ["--compile", "--no-compile --tp 3", "--compile --tp 2 --pipeline-schedule zbv"])
def test_a_gpu_is_as_near_to_fp32_as_the_plain_recipe(references, recipe, layout):
    folder, is_rowwise = references.folder("untied"), recipe == HYBRID
    outcome = train_on_ranks(f"--load {folder} --device cuda --bf16 --micro-batch-size 12 {recipe} {layout}", 1)
    ((_, plain),) = fp8_steps(folder, 1, 12, E5M2, is_rowwise, rounds_wgrad=not is_rowwise)
    exact = references.train("untied").gradients[0]
    assert worst_error(outcome.gradients[0], exact) < 1.5 * worst_error(plain, exact)
