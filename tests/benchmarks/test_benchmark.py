"""The benchmark's contenders and its slow link."""

import re
import subprocess
import sys

import pytest

from benchmarks.contenders import check_contender, environment_and_flags
from benchmarks.link import Link, enter_link
from megatron_lite.utils.errors import UserError
from tests.commands import ROOT
from tests.machines import Machines
from tests.tuning import records, with_tokenizer, write

TINY = "--device cpu --model tiny --seq-length 32 --micro-batch 2 --global-batch 8 --rounds 1"
PARAMETERS = 2 * 1024 * 64 + 4 * (2 * 64 * 64 + 2 * 32 * 64 + 3 * 176 * 64 + 2 * 64) + 64


def test_a_link_counts_steady_steps_and_a_failure_spares_the_other_contenders():
    if not Machines.are_possible():
        pytest.skip("needs iproute2, and a system that allows user namespaces")
    contenders = ["--dp 2", "pipelining:NoSuchSchedule:2+2", "fsdp2:3"]
    command = [sys.executable, "-m", "benchmarks.train", *TINY.split(), "--link", "100mbit", "--", *contenders]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 1 and "failed: pipelining:NoSuchSchedule:2+2." in result.stderr, result.stderr
    # Each of two ranks sends half of its gradients and half of the weights, in fp32. Packet headers add a little.
    megabytes = float(re.search(r"--dp 2: a step sends ([\d.]+) MB", result.stdout)[1])
    assert megabytes == pytest.approx(2 * 4 * PARAMETERS / 1e6, rel=0.15)
    losses = re.findall(r"^(?:--dp 2|fsdp2).* (\d+\.\d{5})$", result.stdout, re.MULTILINE)
    assert [float(loss) for loss in losses] == pytest.approx([float(losses[0])] * 3, abs=1e-4)


@pytest.mark.quick
def test_the_hidden_share_is_of_the_transfer_time():
    link = Link("8mbit", 1e6)
    assert [link.hidden_share(4e6, seconds, 10) for seconds in (10, 11, 14)] == [1, 0.75, 0]


@pytest.mark.quick
def test_a_contender_sets_its_environment_and_chooses_its_checkout(tmp_path):
    (tmp_path / "megatron_lite").mkdir()
    (tmp_path / "megatron_lite/__init__.py").touch()
    probe = [sys.executable, "-c", "import os, megatron_lite; print(megatron_lite.__path__[0], os.environ['A'])"]
    for words, checkout in (("", ROOT), (f"PYTHONPATH={tmp_path}", tmp_path)):
        environment, flags = environment_and_flags(f"A=b:c=d {words} --dp 2 --seed=1")
        assert flags == ["--dp", "2", "--seed=1"]
        printed = subprocess.check_output(probe, cwd=ROOT, env=environment, text=True)
        assert printed.split() == [f"{checkout}/megatron_lite", "b:c=d"]


@pytest.mark.quick
def test_mistakes_are_named(tmp_path, monkeypatch):
    with pytest.raises(UserError, match="nor one of the peers"):
        check_contender("fsdp3")
    with pytest.raises(UserError, match="which does not exist"):
        check_contender(f"PYTHONPATH={tmp_path}/gone --dp 2")
    with pytest.raises(UserError, match="not a rate"):
        enter_link("fast")
    refuses = tmp_path / "unshare"
    refuses.write_text("#!/bin/sh\necho Operation not permitted >&2\nexit 1\n")
    refuses.chmod(0o755)
    monkeypatch.setattr("shutil.which", lambda program, path=None: str(refuses))
    with pytest.raises(UserError, match=r"needs user namespaces.*Operation not permitted"):
        enter_link("1gbit")
    monkeypatch.setattr("shutil.which", lambda program, path=None: None)
    with pytest.raises(UserError, match="needs unshare, which is not installed"):
        enter_link("1gbit")


def test_trl_trains_on_the_same_pairs_to_the_same_loss(references, tmp_path):
    folder = with_tokenizer(references.folder("tied"), tmp_path / "model")
    rows = [{"dialogue": row["source"], "summary": f"{row['target']} w{n}"} for n, row in enumerate(records(4))]
    flags = f"--objective dpo --model {folder} --data {write(tmp_path / 'd.jsonl', rows)} --device cpu --rounds 1"
    command = [sys.executable, "-m", "benchmarks.post_training", *flags.split(), "--global-batch", "4", "--steps", "1"]
    output = subprocess.check_output([*command, "--", "--dp 2", "trl:ahead"], cwd=ROOT, text=True)
    assert re.findall(r"^(?:--dp 2|trl).* (\d+\.\d{5})$", output, re.MULTILINE) == ["0.69315"] * 2
