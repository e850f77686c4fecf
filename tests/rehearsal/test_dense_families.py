"""The layers that dense families add to Llama's take the GPU's branches soundly."""

import pytest
import torch

from tests.ranks import RaggedSamples
from tests.rehearsal.nccl_rules import train_under_nccl_rules
from tests.rehearsal.rehearsing import rehearse
from tests.rehearsal.test_steps import assert_sound, varying_pairs


@pytest.mark.parametrize(
    ("flags", "graphs"),
    [
        ("--model gemma2-9b --num-layers 2 --full-attention-layers 1 --seq-length 8192 --tp 2 --cp 2", 1),
        ("--model gpt3-175b --num-layers 2 --tp 8 --hidden-dropout 0.1 --attention-dropout 0.1", 1),
    ],
)
def test_a_full_sized_step_is_sound(flags, graphs):
    assert_sound(rehearse(flags), graphs)


def test_two_rotary_tables_serve_all_lengths():
    flags = "--model gemma3-4b --num-layers 2 --full-attention-layers 1 --sliding-window 1 --micro-batch-size 3"
    assert_sound(rehearse(flags, varying_pairs(False), steps=4), graphs=2)


def test_the_compiler_may_not_reorder_the_branches_of_a_parallel_residual(monkeypatch):
    """Left alone, it puts attention's collectives first on a rank with fewer heads, and the MLP's on the others."""
    compile_function, options = torch.compile, []
    monkeypatch.setattr(
        torch, "compile", lambda *f, **given: options.append(given["options"]) or compile_function(*f, **given)
    )
    assert_sound(rehearse("--model pythia-6.9b --num-layers 1 --tp 2", RaggedSamples(1000, 2048, packed=True)))
    assert {each.get("reorder_for_peak_memory") for each in options} == {False}


def test_compiled_caps_and_sandwich_norms_equal_transformers(references):
    flags = f"--load {references.folder('gemma2')} --micro-batch-size 6 --compile --cp 2"
    train_under_nccl_rules(flags).assert_close(references.train("gemma2"))
