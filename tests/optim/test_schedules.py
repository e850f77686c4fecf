"""The schedules of the rate and of the batch size, as a run follows them."""

import math

import pytest

from tests.commands import SMALL, column, pretrain

RUN = f"{SMALL} --mock-data --vocab-size 32 --eval-iters 0"


@pytest.mark.quick
@pytest.mark.parametrize(
    ("style", "share"),
    [
        ("linear", lambda x: 1 - x),
        ("cosine", lambda x: (1 + math.cos(math.pi * x)) / 2),
        ("exponential", lambda x: 2 * 0.5**x - 1),
        ("minus_sqrt", lambda x: 1 - math.sqrt(x)),
    ],
)
def test_a_decay_branches_off_a_stable_run_whose_batch_grows(style, share, tmp_path):
    flags = f"{RUN} --step-batch-size-schedule '0:1 32:3 0.1K:4'"  # samples 2 and 6
    pretrain(f"{flags} --lr-decay-style constant --train-iters 3 --save {tmp_path}/stable", tmp_path / "metrics")
    decay = f"--lr-decay-style WSD --lr-wsd-decay-style {style} --lr-wsd-decay-iters 4 --min-lr 1e-3 --train-iters 8"
    rows = pretrain(f"{flags} {decay} --load {tmp_path}/stable --override-lr-scheduler", tmp_path / "metrics")
    assert column(rows, "batch_size") == [1, 1, 3, 3, 4, 4, 4, 4]
    assert column(rows, "lr") == pytest.approx([1e-2] * 4 + [1e-3 + 9e-3 * share(step / 4) for step in range(4)])
