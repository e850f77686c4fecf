"""Muon equals PyTorch's on the unsplit model, whatever cuts the matrices."""

import math
from collections import Counter

import pytest
import torch

import megatron_lite as ml
from examples.own_model import Counting
from megatron_lite.config.commands import PRETRAIN_GPT
from megatron_lite.config.optimizer import OptimizerConfig
from megatron_lite.optim.muon import Muon
from megatron_lite.optim.optimizer import ParamGroup
from megatron_lite.sharding.parameters import LogicalTensor
from megatron_lite.zero import matrix_owners
from megatron_lite.zero.matrix_owners import Matrix, Run, plan_rounds
from tests.commands import SMALL, pretrain, refusal, stored_state
from tests.optim.references import MuonIn, Recipe
from tests.optim.steps import SharedLayers, count_transformed, use_small_rounds
from tests.ranks import on_layout, train_on_ranks
from tests.rehearsal.nccl_rules import train_under_nccl_rules
from tests.rehearsal.rehearsing import rehearse
from tests.rehearsal.test_dry_run import planned_gib, rows_of

MUON = "--optimizer muon --micro-batch-size 3"
# The iteration multiplies a gradient's smallest singular values, and so its rounding errors, by up to 3.4445^5 = 485.
TOLERANCE = 5e-4


@pytest.mark.parametrize(
    ("model", "layout"),
    [
        pytest.param("untied", "", marks=pytest.mark.quick),
        ("wide", "--tp 2 --dp 2"),
        ("nine heads", "--tp 2 --cp 2 --zero-stage 3"),
        ("one kv head", "--tp 2 --no-sequence-parallel --dp 2 --zero-stage 0"),
        ("tied", "--pp 2 --pipeline-schedule zbv --dp 2 --zero-stage 2 --offload"),
        ("biases", "--dp 4 --zero-shard-size 2 --zero-stage 3 --offload"),
        ("qwen2 moe", "--tp 2 --dp 2 --ep 2"),
        ("one busy expert", "--dp 4 --ep 2 --zero-shard-size 2"),
        ("t5", "--tp 2 --pp 2"),
    ],
)
def test_muon_equals_pytorchs_and_keeps_nccls_rules(references, model, layout):
    flags = f"--load {references.folder(model)} {MUON} {layout}"
    outcome = train_under_nccl_rules(flags, plant_fault=use_small_rounds)
    outcome.assert_close(references.train(model, recipe=Recipe()), TOLERANCE)


@pytest.mark.parametrize("layout", ["--tp 2 --dp 2 --zero-stage 3", "--dp 2 --zero-stage 1", "--dp 2 --zero-stage 0"])
def test_muon_under_deepspeed(references, layout):
    outcome = train_on_ranks(f"--load {references.folder('untied')} {MUON} --deepspeed {layout}")
    outcome.assert_close(references.train("untied", recipe=Recipe()), TOLERANCE)


def test_muon_trains_lora_adapters(references):
    outcome = train_on_ranks(f"--load {references.folder('untied')} {MUON} --lora-rank 3 --lora-alpha 6 --tp 2")
    outcome.assert_close(references.train("untied", lora=(), recipe=Recipe()), TOLERANCE)


def test_matrices_that_pipeline_stages_share():
    job = {"optimizer": "muon", "train_iters": 3, "lr": 1e-2, "adam_eps": 1e-4, "global_batch_size": 8, "device": "cpu"}
    alone, split = (
        ml.train(SharedLayers(), Counting(), return_weights=True, **job, **layout).weights
        for layout in ({}, {"pp": 2, "pipeline_layers": [1, 2], "tp": 3, "replica_check_interval": 1})
    )
    torch.testing.assert_close(split, alone, rtol=0, atol=1e-5)


def test_muons_flags_are_honoured(references):
    flags = "--muon-momentum 0.8 --no-muon-use-nesterov --muon-num-ns-steps 3 --muon-scale-mode shape_scaling"
    flags += " --muon-extra-scale-factor 1 --muon-exclude '*.k_proj.*' --lr-mult '*.up_proj.*=3'"
    options = (("momentum", 0.8), ("nesterov", False), ("ns_steps", 3))
    recipe = Recipe(mults=(("*.up_proj.*", 3, 1),), excluded="*.k_proj.*", muon_options=options)
    outcome = train_on_ranks(f"--load {references.folder('untied')} {MUON} {flags} --dp 3")
    outcome.assert_close(references.train("untied", recipe=recipe), TOLERANCE)


@pytest.mark.parametrize("shape", [(48, 80), (80, 48)])
def test_in_bf16_the_step_is_pytorchs(shape):
    torch.manual_seed(0)
    ours, theirs = torch.zeros(shape), torch.zeros(shape)
    group = ParamGroup(ours.view(-1), "matrix", (), is_whole_matrix=True)
    optimizer = Muon([group], OptimizerConfig(weight_decay=0.1), matrix_dtype=torch.bfloat16)
    reference = MuonIn(torch.bfloat16, [theirs], lr=0.1, adjust_lr_fn="match_rms_adamw")
    for grad in torch.randn(3, *shape):
        theirs.grad = grad.clone()
        reference.step()
        optimizer.precondition(group, grad.view(-1), 1.0)
        optimizer.transform(matrices := grad.bfloat16()[None])
        optimizer.update(group, matrices.float().view(-1), 0.1, 1.0)
    assert (ours - theirs).norm() < 2**-7 * theirs.norm()  # we scale the result in bf16


@pytest.mark.parametrize(
    ("model", "layout", "others"),
    [
        ("gpt2", "--tp 2 --dp 2 --zero-stage 0", ("embed",)),
        ("qwen3 next", "--tp 2 --dp 2 --ep 2 --zero-shard-size 1", ("embed", "lm_head")),
    ],
)
def test_each_matrix_is_orthogonalised_once_in_the_whole_job(references, model, layout, others):
    ranks = on_layout(f"--load {references.folder(model)} {MUON} {layout}", count_transformed)
    matrices = [each for each in ranks[0][1] if len(each.shape) == 2 and not any(word in each.name for word in others)]
    assert sum((counts for counts, _ in ranks), Counter()) == Counter(each.shape for each in matrices)
    assert all(counts for counts, _ in ranks)


@pytest.mark.parametrize("ranks", [2, 8, 16])
def test_the_work_of_llama_3_8b_is_balanced(ranks):
    shapes = [(4096, 4096)] * 2 + [(1024, 4096)] * 2 + [(14336, 4096)] * 2 + [(4096, 14336)]
    tensors = [(block, LogicalTensor(f"{block}", shape)) for block in range(32) for shape in shapes]
    matrices = [Matrix(each, block, [Run(0, 0, range(1), each.whole().box, range(1))]) for block, each in tensors]
    loads = [0] * ranks
    for members in plan_rounds(matrices, ranks):
        elements = [0] * ranks
        for matrix in members:
            loads[matrix.owner] += matrix.cost
            elements[matrix.owner] += math.prod(matrix.tensor.shape)
        assert max(elements) < 2 * matrix_owners.ROUND_ELEMENTS
    assert max(loads) < 1.05 * sum(loads) / ranks


def test_a_run_resumes_under_other_layouts(tmp_path):
    flags = f"{SMALL} --mock-data --vocab-size 50 --eval-iters 0 --optimizer muon --train-iters 6 --adam-eps 1e-4"
    pretrain(f"{flags} --save {tmp_path}/whole")
    for layout in ("--tp 2 --dp 2 --zero-stage 3", "--pp 2", "--dp 3"):
        pretrain(f"{flags} --save {tmp_path}/parts --exit-interval 2 {layout}")
    whole, parts = stored_state(tmp_path / "whole"), stored_state(tmp_path / "parts")
    torch.testing.assert_close(parts, whole, rtol=1e-3, atol=1e-6)
    states = {name: {state for state, other in whole if other == name} for _, name in whole}
    assert states["model.layers.0.mlp.up_proj.weight"] == {"weight", "momentum"}
    assert states["model.embed_tokens.weight"] == states["model.norm.weight"] == {"weight", "exp_avg", "exp_avg_sq"}
    longer = f"{flags} --save {tmp_path}/parts --train-iters 8 --override-lr-scheduler"
    assert "holds the state of --optimizer muon" in refusal("pretrain-llama", f"{longer} --optimizer adam")
    assert "Keep --muon-exclude as it was" in refusal("pretrain-llama", f"{longer} --muon-exclude '*.up_proj.*'")


@pytest.mark.parametrize("layout", ["--tp 2 --dp 4 --zero-shard-size 2", "--num-experts 8 --dp 4 --ep 2"])
def test_on_a_gpu_muon_adds_no_wait(layout):
    flags = f"--model tiny --no-compile {layout}"
    adamw, muon = (rehearse(f"{flags} --optimizer {name}")[-1].counts for name in ("adam", "muon"))
    assert muon.waits == adamw.waits
    assert muon.flops > adamw.flops and muon.sent["dp"] > adamw.sent["dp"]


@pytest.mark.parametrize("layout", ["--tp 8 --dp 8", "--dp 16 --zero-shard-size 2", "--dp 2 --zero-stage 3 --offload"])
def test_the_planner_counts_the_buffers_that_a_dry_run_finds(layout, capsys):
    job = "--model llama3-8b --num-layers 2 --seq-length 256 --vocab-size 1024 --mock-data --train-iters 1"
    pretrain(f"{job} --dry-run --no-compile --optimizer muon {layout}")
    report = capsys.readouterr().out
    assert rows_of(report)[0][0] <= planned_gib(report) <= 1.25 * rows_of(report)[0][0]


def test_megatrons_other_coefficients_are_noted():
    def resolved(flags):
        return PRETRAIN_GPT.resolve(f"--optimizer muon {flags}".split())

    assert "in place of its default, quintic" in " ".join(resolved("").notices)
    assert resolved("--muon-coefficient-type simple --muon-nesterov").optimizer.muon_use_nesterov


@pytest.mark.gpu
@pytest.mark.parametrize("options", ["--zero-stage 0", "--zero-stage 3 --offload"])
def test_muon_on_all_gpus(references, options):
    flags = f"--load {references.folder('wide')} {MUON} --device cuda --fp32 --dp {min(torch.cuda.device_count(), 4)}"
    train_on_ranks(f"{flags} {options}").assert_close(references.train("wide", recipe=Recipe()), 5e-3)
