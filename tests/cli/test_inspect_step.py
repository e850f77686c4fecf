"""inspect-data --step on real runs: sources, documents and losses."""

import re
import subprocess
import sys

import numpy as np
import pytest
import torch

from megatron_lite.checkpoint.loading import open_model
from megatron_lite.generation.transformers_check import logits
from tests.commands import ROOT, SMALL, pretrain, read_metrics, refusal, run, torchrun
from tests.data.corpora import read_corpus, write_corpus
from tests.data.mixes import VOCAB_SIZE, write_sources
from tests.training.test_mixes import T5

DOCUMENT = re.compile(r"  document (\d+), tokens (\d+) to (\d+) of \d+: (?:no labels|loss (\S+) on (\d+) label)")


def inspect(flags, capfd):
    capfd.readouterr()
    run("inspect-data", f"{flags} --ids")
    return capfd.readouterr().out


def step_loss(said):
    return float(re.search(r"--- step \d+: loss (\S+)", said)[1])


def losses(said):
    return [float(loss) for loss in re.findall(r"loss (\S+) on", said.partition("by source")[0])]


@pytest.fixture(scope="module")
def changed_run(tmp_path_factory):
    """Two steps of 5 samples on web and code, then two of 3 on math alone. Returns the latest flags, and the folder."""
    folder = tmp_path_factory.mktemp("changed_run")
    web, code, math, _ = write_sources(folder).values()
    flags = f"{SMALL} --vocab-size {VOCAB_SIZE} --seq-length 7 --split 1 --train-iters 4 --save {folder}/run"
    flags += " --save-interval 1 --exit-interval 2 --override-lr-scheduler"
    pretrain(f"{flags} --data-path {web} {code} --global-batch-size 5", folder / "metrics")
    flags += f" --data-path {math} --global-batch-size 3"
    pretrain(flags, folder / "metrics")
    return flags, folder


def test_it_takes_the_flags_of_a_cpu_run_in_fp8(changed_run, capfd):
    plain, in_fp8 = (inspect(f"{changed_run[0]} --step 4 --fp32 {fp8}", capfd) for fp8 in ("", "--fp8-format hybrid"))
    assert 0 < abs(step_loss(in_fp8) - step_loss(plain)) < 0.05


def test_a_planted_document_is_found_from_the_spike_alone(tmp_path, capfd):
    rng = np.random.default_rng(0)
    for name, first in (("web", 0), ("code", 8)):
        documents = [(first + np.arange(length) % 8).tolist() for length in rng.integers(10, 40, 110)]
        if name == "code":
            documents[37] = rng.integers(16, 64, 24).tolist()
        write_corpus(tmp_path / name, documents)
    flags = (
        f"{SMALL} --num-layers 1 --vocab-size 64 --split 1 --train-iters 65 --save {tmp_path}/run --save-interval 10"
    )
    flags += f" --data-path {tmp_path}/web --data-schedule 1: 1 {tmp_path}/web 2 {tmp_path}/code --lr 3e-2"
    rows = pretrain(flags, tmp_path / "metrics")
    spike = max(
        range(10, len(rows)), key=lambda at: rows[at]["loss"] / np.median([r["loss"] for r in rows[at - 5 : at]])
    )
    said = inspect(f"{flags} --step {rows[spike]['step']}", capfd)
    assert re.search(r"the most:\n  \+\S+ source code, document 37,", said)
    assert f"--data-path {tmp_path}/code --document 37" in said and "by source: code" in said
    assert f"step-{rows[spike]['step'] // 10 * 10:08d}" in said.splitlines()[-1]


def test_a_step_of_an_earlier_mix_and_batch_size_has_its_logged_loss(changed_run, capfd):
    flags, folder = changed_run
    for row in read_metrics(folder / "metrics")[1:]:
        said = inspect(f"{flags} --step {row['step']}", capfd)
        assert step_loss(said) == pytest.approx(row["loss"], abs=1e-4) and "that this step began with" in said
        assert set(re.findall(r"^source (\w+)", said, re.M)) == ({"web", "code"} if row["step"] == 2 else {"math"})


def test_each_documents_loss_is_that_of_its_tokens(changed_run, capfd):
    flags, folder = changed_run
    said, stored = inspect(f"{flags} --step 2", capfd), open_model(f"{folder}/run/step-00000001")
    samples = re.split(r"--- step 2.*\n", said)[1:-1]
    assert len(samples) == 5
    for sample in samples:
        corpus = read_corpus(folder / re.match(r"source (\w+)", sample)[1])
        tokens = torch.tensor(list(map(int, sample.splitlines()[-1].split())))
        scores = torch.nn.functional.cross_entropy(logits(stored, tokens[None, :-1]), tokens[1:], reduction="none")
        expected = dict(zip(tokens[1:].tolist(), scores.tolist(), strict=True))
        for document, first, last, loss, count in DOCUMENT.findall(sample):
            own = [expected.pop(id) for id in corpus[int(document)][int(first) : int(last) + 1] if id != tokens[0]]
            assert len(own) == int(count or 0) and (not own or np.mean(own) == pytest.approx(float(loss), abs=1e-4))
        assert not expected


@pytest.mark.parametrize(
    "layout",
    [
        "--tp 2 --cp 2 --micro-batch-size 3",
        "--pp 2 --dp 2 --zero-stage 3 --micro-batch-size 2",
        "--tp 2 --no-sequence-parallel",
        pytest.param("--tp 2 --dp 2 --device cuda --fp32 --share-gpus", marks=pytest.mark.gpu),
    ],
)
def test_the_layout_does_not_change_the_losses(changed_run, layout, capfd):
    flags = f"{changed_run[0]} --step 2"
    assert losses(inspect(f"{flags} {layout}", capfd)) == pytest.approx(losses(inspect(flags, capfd)), abs=2e-4)


def test_under_a_launcher_one_rank_reports(changed_run, capfd):
    flags = f"{changed_run[0]} --step 2"
    command = [sys.executable, *f"{torchrun(2)} tools/inspect_data.py {flags} --ids".split()]
    said = subprocess.check_output(command, cwd=ROOT, text=True, timeout=300)
    assert losses(said) == pytest.approx(losses(inspect(flags, capfd)), abs=2e-4)


def test_the_choice_of_checkpoint(changed_run, capfd):
    flags, folder = changed_run
    assert "step-00000001, which has already trained" in inspect(f"{flags} --step 1", capfd)
    named = inspect(f"{flags} --step 4 --loss-checkpoint {folder}/run/step-00000001", capfd)
    assert "step-00000001, which lacks the 2 updates" in named
    plain = inspect(f"{flags} --step 4 --no-show-loss", capfd)
    assert "loss" not in plain and re.sub(r": (loss .*|no labels)", "", named).startswith(plain)
    run("inspect-data", f"{flags} --step 1 --save {folder}/nothing --ids")
    said = capfd.readouterr()
    assert "no checkpoint" in said.err and "source math, epoch 1\n" in said.out
    assert "had --seed 1234, and read 7 tokens" in refusal("inspect-data", f"{flags} --step 2 --seq-length 8")
    assert "needs --step" in refusal("inspect-data", f"{flags} --loss-checkpoint {folder}/run")


def test_a_t5_step_has_its_logged_loss_and_the_documents_of_its_masked_tokens(tmp_path, capfd):
    web, code, _, _ = write_sources(tmp_path).values()
    flags = (
        f"{T5} --hidden-dropout 0 --attention-dropout 0 --seq-length 16 --noise-density 0.4 --split 1 --train-iters 3"
    )
    flags += f" --data-path {web} --data-schedule 1: {code} {web} --save {tmp_path}/run --save-interval 2"
    run("pretrain-t5", f"{flags} --metrics-file {tmp_path}/metrics")
    said = inspect(f"{flags} --step 3 --tp 2", capfd)
    assert step_loss(said) == pytest.approx(read_metrics(tmp_path / "metrics")[2]["loss"], abs=1e-4)
    samples = re.split(r"--- step 3.*\n", said)[1:-1]
    assert len(samples) == 4
    for sample in samples:
        corpus = read_corpus(tmp_path / re.match(r"source (\w+)", sample)[1])
        target, parts = set(map(int, sample.splitlines()[-1].split()[:-1])), DOCUMENT.findall(sample)
        masked = [len(target.intersection(corpus[int(document)])) for document, *_ in parts]
        assert sum(masked) and [int(part[-1] or 0) for part in parts] == masked
