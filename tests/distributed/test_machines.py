"""Jobs that span several machines, each with its data at a path of its own."""

import shutil
from contextlib import closing

import pytest

from megatron_lite.checkpoint.run_folder import saved_steps
from tests.commands import ROOT, SMALL, pretrain, read_metrics, wait_until
from tests.machines import ADDRESSES, Machines

PROGRAM = ROOT / "pretrain_llama.py"


@pytest.fixture
def machines():
    if not Machines.are_possible():
        pytest.skip("needs iproute2, and a system that allows user namespaces")
    with closing(Machines()) as built:
        built.build()
        yield built


@pytest.fixture
def local_data(corpus, tmp_path):
    """Each machine's flags."""
    _, prefix, _, tokenizer = corpus.split()
    for name in ("first", "second"):
        for suffix in (".bin", ".idx"):
            shutil.copy(prefix + suffix, tmp_path / f"{name}{suffix}")
    return [f"{SMALL} --tokenizer {tokenizer} --data-path {tmp_path}/{name}" for name in ("first", "second")]


def losses(path):
    return {row["step"]: row["loss"] for row in read_metrics(path)}


def test_a_job_goes_from_six_ranks_to_five_and_three_and_back_by_itself(machines, local_data, tmp_path):
    """The machines have 3, 2 and 1 ranks. The third loses power, the second goes silent, and then both come back."""
    flags = "--global-batch-size 7 --lr 1e-3 --lr-decay-style constant --eval-iters 0"
    elastic = (
        f"--layout auto --train-iters 100000 --save {tmp_path}/run --save-interval 2 --save-total-limit 2 "
        f"--kill-switch-path {tmp_path}/enough --metrics-file {tmp_path}/m --heartbeat-timeout-seconds 15"
    )
    launcher = (
        f"-m torch.distributed.run --nnodes 1:3 --max-restarts 9 --rdzv-endpoint {ADDRESSES[0]}:29400 --rdzv-id job"
        " --rdzv-backend c10d --rdzv-conf last_call_timeout=10,keep_alive_interval=2"
    )
    logs = []

    def start(machine):
        logs.append(tmp_path / f"log{len(logs)}")
        command = f"{launcher} --nproc-per-node {3 - machine} {PROGRAM} {local_data[machine % 2]} {flags} {elastic}"
        return machines.start(machine, command, logs[-1], TORCH_DISABLE_SHARE_RDZV_TCP_STORE="1")

    def said():
        return "".join(log.read_text() for log in logs)

    def trains_on(ranks):
        banner = f"= {ranks} on cpu"
        earlier = said().count(banner)
        wait_until(lambda: said().count(banner) > earlier, first)
        step = max(saved_steps(tmp_path / "run"), default=0)
        wait_until(lambda: max(saved_steps(tmp_path / "run"), default=0) >= step + 4, first)

    first, *_ = map(start, range(3))
    trains_on(6)
    machines.cut_power(2)
    trains_on(5)
    machines.go_silent(1)
    trains_on(3)
    machines.repair(1)
    returned = [start(1), start(2)]
    trains_on(6)
    (tmp_path / "enough").touch()
    assert [agent.wait(300) for agent in (first, *returned)] == [0, 0, 0], said()
    assert f"Rank 3 on {ADDRESSES[1]} is late" in said() and "Goodput is" in said(), said()
    steps = saved_steps(tmp_path / "run")[-1]
    pretrain(f"{local_data[0]} {flags} --train-iters {steps}", tmp_path / "expected")
    assert losses(tmp_path / "m") == pytest.approx(losses(tmp_path / "expected"), rel=1e-5)


def under_srun(machines, flags, tmp_path, folders=(ROOT, ROOT)):
    """Both tasks' exit statuses, and all that they print."""
    step = {
        "JOB_ID": "7",
        "STEP_ID": "0",
        "STEP_NUM_TASKS": "2",
        "STEP_NUM_NODES": "2",
        "STEP_NODELIST": "10.231.0.[1-2]",
    }
    tasks = []
    for n, own in enumerate(flags):
        environment = {f"SLURM_{name}": value for name, value in (step | {"PROCID": str(n), "LOCALID": "0"}).items()}
        tasks.append(
            machines.start(n, f"{PROGRAM} {own} --train-iters 2", tmp_path / f"log{n}", folders[n], **environment)
        )
    return [task.wait(300) for task in tasks], "".join((tmp_path / f"log{n}").read_text() for n in range(2))


def test_srun_and_the_deepspeed_launcher_start_the_same_job(machines, local_data, tmp_path):
    pretrain(f"{local_data[0]} --train-iters 2", tmp_path / "expected")
    statuses, said = under_srun(
        machines, [f"{data} --pp 2 --metrics-file {tmp_path}/srun" for data in local_data], tmp_path
    )
    assert statuses == [0, 0], said
    from deepspeed.launcher.runner import encode_world_info

    # What `deepspeed --hostfile` runs on each machine.
    world = encode_world_info({address: [0] for address in ADDRESSES[:2]})
    launcher = f"-m deepspeed.launcher.launch --world_info {world} --master_addr {ADDRESSES[0]} --module"
    flags = f"--train-iters 2 --tp 2 --metrics-file {tmp_path}/deepspeed"
    nodes = [
        machines.start(
            n, f"{launcher} --node_rank {n} megatron_lite pretrain-llama {data} {flags}", tmp_path / f"log{n}"
        )
        for n, data in enumerate(local_data)
    ]
    assert [node.wait(300) for node in nodes] == [0, 0], (tmp_path / "log0").read_text()
    for name in ("srun", "deepspeed"):
        assert losses(tmp_path / name) == pytest.approx(losses(tmp_path / "expected"), rel=1e-5)


def test_a_frozen_rank_0_is_named_although_it_holds_the_store(machines, local_data, tmp_path):
    flags = f"--train-iters 1000000 --metrics-file {tmp_path}/m --heartbeat-timeout-seconds 5"
    world = {"WORLD_SIZE": "2", "MASTER_ADDR": ADDRESSES[1], "MASTER_PORT": "29400"}
    _, other = (
        machines.start(1 - rank, f"{PROGRAM} {local_data[0]} {flags}", tmp_path / f"log{rank}", RANK=str(rank), **world)
        for rank in range(2)
    )
    wait_until(lambda: read_metrics(tmp_path / "m"), other)
    machines.go_silent(1)
    assert other.wait(300) == 1 and f"rank 0's machine, {ADDRESSES[1]}," in (tmp_path / "log1").read_text()


def test_ranks_with_other_settings_or_data_say_so(machines, local_data, tmp_path):
    with open(tmp_path / "second.bin", "r+b") as tokens:
        tokens.write(b"\x07\x00" * 8)
    statuses, said = under_srun(machines, [local_data[0], f"{local_data[1]} --tp 2"], tmp_path)
    assert statuses == [1, 1] and said.count("error:") == 1 and "Traceback" not in said, said
    assert "--tp is 2 on rank 1 and 1 on rank 0" in said and "the data is" in said


def test_a_folder_that_is_not_shared_is_noticed_at_the_start(machines, local_data, tmp_path):
    folders = [tmp_path / "disk0", tmp_path / "disk1"]
    for folder in folders:
        folder.mkdir()
    flags = [f"{data} --save run --distributed-timeout-minutes 0.3" for data in local_data]
    statuses, said = under_srun(machines, flags, tmp_path, folders)
    assert statuses == [1, 1] and "is not one folder for all machines" in said and "step 1" not in said, said
