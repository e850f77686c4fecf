"""--layout auto: what it plans with, what it leaves alone, and that the result is that of one process."""

import json
import shlex
from dataclasses import replace

import pytest
import torch.distributed as dist

import megatron_lite
from examples.own_model import Counting, OwnModel
from megatron_lite.cli import pretrain_llama, pretrain_t5, verify
from megatron_lite.config.commands import VERIFY
from megatron_lite.config.resolve import Environment
from megatron_lite.distributed.launch import _first_machine
from megatron_lite.distributed.rank_info import RankInfo
from megatron_lite.planning.auto_layout import with_planned_layout
from megatron_lite.utils.errors import UserError
from megatron_lite.utils.machine import Machine
from tests.commands import SMALL, column, finish, pretrain, read_metrics, refusal, run, start, torchrun
from tests.tuning import finetune, records, with_tokenizer, write

AUTO = "--layout auto --mock-data --train-iters 3"
EIGHT_B = "--model llama3-8b --seq-length 8192 --global-batch-size 32"
H100S = Machine(8, 2000, 8, "NVIDIA H100 80GB HBM3", 79.2)


def planned(flags, world=None, machine=H100S, command=pretrain_llama):
    environment = Environment(world, machine.gpus > 0, lambda: machine)
    return with_planned_layout(command.plan(shlex.split(f"{AUTO} {flags}"), None, environment))


def test_a_launchers_ranks_agree_and_train_as_one_process_does(tmp_path):
    flags = f"{SMALL} --vocab-size 64 --mock-data --train-iters 3"
    process = start(f"{flags} --layout auto --metrics-file {tmp_path}/auto", torchrun(3))
    report = finish(process)
    assert process.returncode == 0 and "for 3 x cpu. It predicts" in report and "no effect" not in report, report
    alone = column(pretrain(flags, tmp_path / "alone"), "loss")
    assert column(read_metrics(tmp_path / "auto"), "loss") == pytest.approx(alone, rel=1e-5)


@pytest.mark.quick
def test_every_rank_plans_with_the_first_machine():
    store = dist.HashStore()
    first = _first_machine(RankInfo(0, 5, 0, 3), store)
    assert first.ranks == 3 and _first_machine(RankInfo(4, 5, 1, 2), store) == first


@pytest.mark.quick
def test_a_launcher_that_does_not_count_a_machines_ranks_leaves_that_to_its_gpus(monkeypatch):
    monkeypatch.setattr("megatron_lite.distributed.launch.describe_machine", lambda ranks: replace(H100S, ranks=ranks))
    assert _first_machine(RankInfo(0, 64), dist.HashStore()).ranks == 8


@pytest.mark.quick
def test_the_cluster_is_the_machines_unless_flags_say_otherwise():
    def cluster(flags, world=None, machine=H100S):
        found = planned(f"--model tiny --global-batch-size 8 {flags}", world, machine).settings.cluster
        return found.gpus, found.gpus_per_node, found.gpu, found.gpu_memory_gib

    assert cluster("", 12, Machine(4, 500, 4, "NVIDIA A100-SXM4-40GB", 39.4)) == (12, 4, "a100-40gb", 39.4)
    assert cluster("--gpu h200 --gpus-per-node 2 --gpu-memory-gib 30", 16) == (16, 2, "h200", 30)
    assert cluster("--gpu a100-40gb", 8)[3] == 39 and cluster("--gpus 16 --share-gpus")[3] == 79.2 / 2
    assert cluster("") == (8, 8, "h100", 79.2) and cluster("--gpus 2")[:2] == (2, 2)
    assert cluster("--device cpu") == (1, 1, "cpu", 2000) and cluster("--device cpu --tp 2") == (2, 2, "cpu", 1000)
    with pytest.raises(UserError, match=r"does not know the card 'RTX A1000'.*--gpu"):
        cluster("", 2, Machine(2, 64, 2, "RTX A1000", 8))
    notices = planned("--model tiny --global-batch-size 8 --gpus 4 --network-gbps 10", 6).notices
    assert [each for each in notices if "no effect" in each] == [
        "--gpus 4 has no effect, as the launcher started 6 ranks."
    ]


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--dp 2 --ep 1", {"replicas": 2}),
        ("--tp 4 --zero-stage 2 --zero-shard-size 2", {"tp": 4, "zero_stage": 2, "dp_shard": 2}),
        ("--pipeline-layers 7 9 9 7", {"stages": 4, "pipeline_layers": (7, 9, 9, 7)}),
        ("--pipeline-schedule zbv --offload", {"schedule": "zbv", "offload": True}),
        ("--virtual-stages 3 --profile --profile-ranks 15", {"virtual_stages": 3}),
    ],
)
def test_given_layout_flags_stay(flags, expected):
    layout = planned(f"{EIGHT_B} {flags}", 16).settings.layout
    assert layout.world_size == 16 and {name: getattr(layout, name) for name in expected} == expected


def test_the_micro_batch_recomputation_and_a_deepspeed_json_stay(tmp_path):
    settings = planned(f"{EIGHT_B} --micro-batch-size 3 --recompute-granularity mlp", 16).settings
    compute = settings.compute
    assert (settings.run.micro_batch_size, compute.recompute, compute.recomputed_layers) == (3, "mlp", None)
    content = {"zero_optimization": {"stage": 3}, "train_batch_size": 64, "gradient_accumulation_steps": 4}
    (tmp_path / "ds.json").write_text(json.dumps(content))
    job = planned(f"--model llama3-8b --deepspeed-config {tmp_path}/ds.json", 24)
    assert (job.settings.layout.zero_stage, job.batch_sizes.full, job.settings.layout.world_size) == (3, 64, 24)
    assert any("gradient_accumulation_steps" in notice and "no effect" in notice for notice in job.notices)


@pytest.mark.parametrize(
    ("flags", "machines", "used"),
    [
        ("--model llama3.1-405b --seq-length 8192 --global-batch-size 2048", 2039, (2036, 2032)),
        ("--model llama3-70b --seq-length 8192 --global-batch-size 512 --tp 8 --pp 4", 39, (36,)),
        ("--model llama3-8b --seq-length 8192 --global-batch-size 296", 37, (37,)),
    ],
)
def test_a_few_machines_stand_by_only_if_that_pays(flags, machines, used):
    job = planned(flags, 8 * machines)
    assert job.settings.layout.world_size / 8 in used
    assert any("stand by" in notice for notice in job.notices) == (used != (machines,))


def test_a_spare_rank_stays_until_the_job_has_ended(tmp_path):
    flags = f"{SMALL} --vocab-size 64 --mock-data --train-iters 3"
    process = start(f"{flags} --layout auto --tp 2 --metrics-file {tmp_path}/auto --save {tmp_path}/run", torchrun(3))
    report = finish(process)
    assert process.returncode == 0 and "1 of the 3 ranks stand by" in report, report
    alone = column(pretrain(flags, tmp_path / "alone"), "loss")
    assert column(read_metrics(tmp_path / "auto"), "loss") == pytest.approx(alone, rel=1e-5)


def test_it_chooses_nothing_that_the_job_refuses():
    layout = planned("--model olmoe-1b-7b --global-batch-size 64 --deepspeed --dry-run", 16).settings.layout
    assert layout.ep == layout.tp == 1
    tight = f"{EIGHT_B} --tp 1 --pp 1 --cp 1 --zero-stage 3"
    assert planned(f"{tight} --gpu-memory-gib 52", 16).settings.compute.recompute == "selective"
    chunked = planned(f"{tight} --gpu-memory-gib 32 --mlp-chunk-size 1024", 16).settings.compute
    assert chunked.mlp_chunk_size == 1024 and chunked.recompute in ("attention", "full")
    job = planned("--model t5-3b --seq-length 8192 --global-batch-size 2 --attention-dropout 0", 8, command=pretrain_t5)
    assert job.settings.layout.cp == 1


@pytest.mark.parametrize("flags", ["--attention-dropout 0.3", "--optimizer adam8bit --hidden-size 48"])
def test_what_follows_the_layout_stays_as_in_one_process(flags, tmp_path):
    flags = f"{SMALL} --vocab-size 64 --mock-data --train-iters 3 --global-batch-size 32 {flags}"
    alone = column(pretrain(flags, tmp_path / "alone"), "loss")
    auto = pretrain(f"{flags} --layout auto --gpus 4 --pp 2", tmp_path / "auto")
    assert column(auto, "loss") == pytest.approx(alone, rel=1e-5)


@pytest.mark.quick
def test_the_user_is_told_what_is_held():
    flags = "--model llama3.2-1b --seq-length 8192 --global-batch-size 1 --pp 1"
    assert planned(flags, 4).settings.layout.replicas == 1
    job = planned(f"{flags} --attention-dropout 0.1", 4)
    assert job.settings.layout.replicas == 4 and "keeps --tp 1 --cp 1 --micro-batch-size 1" in job.notices[1]
    assert planned(f"{flags} --attention-dropout 0.1 --tp 2", 4).settings.layout.tp == 2
    layout = planned(f"{flags} --optimizer adam8bit", 4).settings.layout
    assert (layout.tp, layout.zero_stage) == (1, 0)
    assert planned(f"{flags} --optimizer adam8bit --zero-stage 2", 4).settings.layout.dp_shard == 4


@pytest.mark.quick
def test_refusals_name_their_cause():
    assert "needs --global-batch-size" in refusal("pretrain-llama", f"{AUTO} --model tiny")
    tiny = f"{AUTO} --model tiny --global-batch-size 4 --device cpu"
    with pytest.raises(UserError, match=r"3 ranks, which is not a multiple of --tp 4"):
        planned("--model tiny --global-batch-size 4 --tp 4", 3)
    with pytest.raises(UserError, match=r"No layout fits.*keeps --tp 1"):
        planned("--model llama3.1-405b --global-batch-size 64 --optimizer adam8bit", 64)
    assert "No layout fits" in refusal("pretrain-llama", f"{tiny} --gpu-memory-gib 0.001")
    assert "there are 2" in refusal("pretrain-llama", f"{tiny} --gpus 2 --profile --profile-ranks 2")
    assert "Unknown flag --layout" in refusal("generate", "--load x --prompt a --layout auto")
    with pytest.raises(SystemExit, match="OwnModel has no `usage` method"):
        megatron_lite.train(OwnModel(), Counting(), layout="auto", global_batch_size=4, train_iters=1)


def test_lora_needs_less_memory_and_tunes_as_one_process_does(references, tmp_path, capsys):
    folder = with_tokenizer(references.folder("tied"), tmp_path / "model")
    flags = f"--load {folder} --train-data {write(tmp_path / 'train.jsonl', records(16))} --global-batch-size 5"
    flags += " --train-iters 2 --lr 1e-2"

    def planned_gib(more, name):
        finetune(f"{flags} --layout auto --micro-batch-size 1 {more}", tmp_path / name)
        return float(capsys.readouterr().out.partition(" GiB on the fullest")[0].split()[-1])

    assert planned_gib("--lora-rank 1", "lora") < 0.75 * planned_gib("", "full")
    flags += " --lora-rank 2 --lora-dropout 0.2"
    alone, _ = finetune(flags, tmp_path / "alone")
    auto, _ = finetune(f"{flags} --layout auto --gpus 2", tmp_path / "auto")
    assert column(auto, "loss") == pytest.approx(column(alone, "loss"), rel=1e-5)


def test_verify_and_the_dry_run_take_the_planned_layout(capsys):
    flags = "--model tiny --layout auto --gpus 2 --global-batch-size 4"
    assert verify._task(VERIFY.resolve(flags.split())).world_size == 2
    run("verify", f"{flags} --device cpu")
    run("pretrain-llama", f"{flags} --dry-run --mock-data --train-iters 1 --no-compile")
    report = capsys.readouterr().out
    assert "= 2 on cuda" in report and "for 2 x h100" in report and "would start and fit" in report
