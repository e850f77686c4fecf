"""Holds the table "What combines" of docs/layouts.md true."""

import pytest

from megatron_lite.utils.errors import UserError
from tests.commands import ROOT
from tests.ranks import allow_deepspeed_fp16, read_flags, train_on_ranks

_SECTION = (ROOT / "docs/layouts.md").read_text().partition("## What combines")[2].partition("\n## ")[0]
_LINES = [line for line in _SECTION.splitlines() if line.startswith("| ")]
HEADER, *ROWS = [[cell.strip(" `") for cell in line.strip("|").split("|")] for line in _LINES]


@pytest.mark.parametrize("column", range(1, len(HEADER)), ids=HEADER[1:])
def test_a_column_works_together(references, column):
    assert {row[column] for row in ROWS} <= {"yes", "no"}
    engine = f"--load {references.folder('tied')} --dp 2 --micro-batch-size 3 {HEADER[column]}"
    for refused in (row[0] for row in ROWS if row[column] == "no"):
        with pytest.raises(UserError, match=refused):
            read_flags(f"{engine} {refused}")
    with allow_deepspeed_fp16():
        ours = train_on_ranks(" ".join([engine, *(row[0] for row in ROWS if row[column] == "yes")]), steps=2)
    expected = references.train("tied", steps=2)
    assert [*ours.losses, ours.valid_loss] == pytest.approx([*expected.losses, expected.valid_loss], rel=2e-3)
    for name, gradient in expected.gradients[0].items():
        assert (ours.gradients[0][name] - gradient).norm() < 2e-2 * gradient.norm(), name
