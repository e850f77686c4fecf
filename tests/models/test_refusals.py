"""Holds the table "What is refused" of docs/models.md true."""

import re
import shlex

import pytest

from megatron_lite.cli.pretrain_llama import plan
from megatron_lite.config.resolve import Environment
from megatron_lite.utils.errors import UserError
from tests.commands import ROOT

_SECTION = (ROOT / "docs/models.md").read_text().partition("## What is refused")[2].partition("\n## ")[0]
ROWS = re.findall(r"^\| `(.+?)` \| `(.+?)` \|", _SECTION, re.MULTILINE)


@pytest.mark.parametrize(("model", "addition"), ROWS)
def test_a_model_is_refused_only_with_that_addition(model, addition):
    def make_job(flags):
        return plan(shlex.split(f"--dry-run --mock-data --train-iters 1 {flags}"), None, Environment())

    make_job(model)
    with pytest.raises(UserError, match=r"does not work|dropout|heads|Experts need|--deepspeed shards"):
        make_job(f"{model} {addition}")
