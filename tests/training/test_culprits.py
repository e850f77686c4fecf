"""A stopped rank, a slow rank, a NaN and a flipped bit are each named.

That sound replicas are never blamed is checked in each step of `train_on_ranks`, under every layout.
"""

import json
import re
import socket
from datetime import timedelta

import pytest

from megatron_lite.checkpoint.run_folder import saved_steps
from megatron_lite.utils.errors import JobFailed
from tests.commands import SMALL, pretrain, refusal
from tests.ranks import on_ranks
from tests.training.faulty_ranks import FlipABit, Hang, NotANumber, SlowDown, Stop

FLAGS = f"{SMALL} --mock-data --vocab-size 64 --eval-iters 0 --train-iters 6"
HOST = socket.gethostname()


def failure(ranks, fault, flags, **options):
    with pytest.raises(JobFailed) as raised:
        on_ranks(ranks, fault.train, f"{FLAGS} {flags}", **options)
    return str(raised.value)


def test_a_stopped_rank_is_named_long_before_the_timeout():
    message = failure(3, Stop(rank=1, step=3), "", silence=timedelta(seconds=5))
    assert f"Rank 1 on {HOST} is late" in message and "does not answer" in message, message
    assert re.search(r"for it in (a reduce-scatter|an all-gather) over dp at step 3", message), message
    assert re.search(r'it stood at:\n  File ".*", line \d+', message), message


def test_a_rank_that_hangs_is_told_from_those_that_wait_behind_it():
    message = failure(3, Hang(rank=0, step=3), "--pp 3", timeout=timedelta(seconds=10))
    assert f"Rank 0 on {HOST} is late at step 3. Rank 1 waits for it in a receive over pp at step 3." in message, (
        message
    )
    assert message.endswith("in strike\n    time.sleep(600)") and "So " not in message, message


@pytest.mark.parametrize(
    ("layout", "peers", "ending"),
    [
        ("--pp 2", "its pipeline stage", " s."),
        ("--tp 4", "the job", "do not divide evenly."),
        ("--deepspeed", "the job", " s."),
    ],
)
def test_a_slow_rank_is_named_once(layout, peers, ending):
    said, *_ = on_ranks(4, SlowDown(rank=2, step=1).train, f"{FLAGS} {layout} --train-iters 12 --micro-batch-size 4")
    warnings = [line for line in said.splitlines() if f"rank 2 on {HOST} is slow" in line]
    assert len(warnings) == 1 and f"the fastest rank of {peers}" in warnings[0] and warnings[0].endswith(ending)


@pytest.mark.parametrize(
    ("fault", "layout", "expected"),
    [
        pytest.param(
            NotANumber(rank=3, step=2, block=3),
            "--pp 2 --pipeline-layers 1 2",
            f"forward pass of layer 2, on rank 3 on {HOST}, in the micro-batch of samples 5.",
            marks=pytest.mark.quick,
        ),
        (
            NotANumber(rank=1, step=2, block=2, backward=True),
            "--tp 2 --zero-stage 3 --pipeline-schedule zero-bubble",
            "backward pass of layer 1, on rank ",
        ),
        (NotANumber(rank=2, step=2, block=0, backward=True), "--deepspeed", "gradient of model.embed_tokens.weight"),
        (NotANumber(rank=2, step=2, block=1), "--fp16 --initial-loss-scale 1 --hysteresis 1", "pass of layer 0"),
        (NotANumber(rank=2, step=2, block=1, times=1), "", "the same step is finite, which points to faulty hardware"),
    ],
)
def test_a_nan_names_its_block(fault, layout, expected):
    assert expected in failure(4, fault, layout)


@pytest.mark.parametrize(
    ("fault", "ranks", "layout", "expected"),
    [
        pytest.param(
            FlipABit(1, step=4, tensor="embed", state="exp_avg"),
            3,
            "--zero-stage 0",
            f"exp_avg of model.embed_tokens.weight differ on rank 1 on {HOST} from those on 2 other ranks",
            marks=pytest.mark.quick,
        ),
        (FlipABit(0, step=1, tensor="layers.2"), 3, "--zero-stage 0", "differ on rank 0 on"),
        (FlipABit(2, step=4, tensor="layers.1"), 3, "--bf16", "the weights of model.layers.1.self_attn.q_proj.weight"),
        (FlipABit(2, step=4, tensor="layers.1"), 3, "--deepspeed", "differ on rank 2 on"),
        (FlipABit(2, step=4, tensor="norm"), 3, "--tp 3", "differ on rank 2 on"),
        (FlipABit(1, step=4, tensor="embed"), 2, "--pp 2 --tie-embeddings", "between rank 0 on"),
        (FlipABit(3, step=4, tensor="embed", state="main"), 4, "--zero-stage 3 --zero-shard-size 2", "rank 1 on"),
        (FlipABit(0, step=4, tensor="experts"), 6, "--num-experts 4 --ep 2", "differ on rank 0 on"),
    ],
)
def test_a_flipped_bit_is_named_and_not_saved(tmp_path, fault, ranks, layout, expected):
    message = failure(ranks, fault, f"{layout} --save {tmp_path} --save-interval 4")
    assert message.startswith("At step 4,") and expected in message and not saved_steps(tmp_path), message


def test_replicas_are_also_compared_at_an_interval():
    message = failure(3, FlipABit(0, step=3, tensor="layers.2"), "--zero-stage 0 --replica-check-interval 2")
    assert message.startswith("At step 4,") and "equal before the update of step 2" in message


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        (Stop(rank=1, step=3), f"Rank 1 on {HOST} is late"),
        (Hang(rank=1, step=3), f"Rank 1 on {HOST} is late at step 3"),
        (NotANumber(rank=1, step=2, block=2), "forward pass of layer 1, on rank 1"),
        (FlipABit(1, step=4, tensor="layers.1"), "differ on rank 1"),
    ],
)
def test_culprits_are_named_under_nccl(fault, expected):
    flags = "--device cuda --no-compile --replica-check-interval 4"
    assert expected in failure(3, fault, flags, device="cuda", timeout=timedelta(seconds=60))


@pytest.mark.gpu
def test_a_slow_rank_is_named_under_nccl():
    flags = f"{FLAGS} --device cuda --no-compile --train-iters 12 --micro-batch-size 4"
    assert f"rank 1 on {HOST} is slow" in on_ranks(2, SlowDown(rank=1, step=1).train, flags, device="cuda")[0]


def test_a_threshold_that_every_rank_would_pass_is_refused():
    assert "must be above 1" in refusal("pretrain-llama", f"{FLAGS} --straggler-threshold 0.5")


def test_progress_lines_have_the_time(capfd):
    pretrain(FLAGS)
    assert re.search(r"^step 6/6 \|.* \| \d{4}-\d\d-\d\d \d\d:\d\d:\d\d$", capfd.readouterr().out, re.MULTILINE)


def test_traces_mark_layers_and_phases(tmp_path):
    pretrain(f"{FLAGS} --pp 2 --pipeline-schedule zero-bubble --profile --profile-dir {tmp_path}")
    names = {event["name"] for event in json.loads(next(tmp_path.iterdir()).read_text())["traceEvents"]}
    passes = {f"layer 0 {phase}" for phase in ("forward", "backward", "wgrad")}
    assert passes | {"read data", "F0 of stage 0", "wait for a receive over pp", "finish gradients", "update"} <= names
