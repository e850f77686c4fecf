"""--log-layer-grad-norms: each block's norm is that of transformers' gradients, under any layout."""

import re
from collections import Counter

import pytest

from tests.commands import SMALL, pretrain
from tests.ranks import build_engine, on_ranks, read_flags, step_batches


def _layer_grad_norms(flags, world):
    engine, settings = build_engine(flags, world)
    result = engine.compute_gradients(step_batches(engine, settings, 0), loss_scale=8.0, with_layer_grad_norms=True)
    return result.layer_grad_norms


def block_of(name):
    """Tied tables count where they are first used."""
    if match := re.search(r"layers\.(\d+)\.", name):
        return f"layer_{match[1]}"
    if match := re.match(r"(encoder|decoder)\.block\.(\d+)\.", name):
        return f"{match[1]}_layer_{match[2]}"
    others = {"model.embed_tokens.weight": "embedding", "shared.weight": "encoder_embedding"}
    return (others | {"encoder.final_layer_norm.weight": "encoder_norm"}).get(name, "head")


@pytest.mark.parametrize(
    ("model", "layout"),
    [
        pytest.param("untied", "--dp 3 --zero-stage 3 --offload", marks=pytest.mark.quick),
        ("tied", "--pp 2 --dp 2 --zero-stage 0"),
        ("tied", "--pp 2 --pipeline-schedule zbv --tp 2 --no-sequence-parallel"),  # one rank has embedding and head
        ("biases", "--tp 3"),  # two ranks hold one KV head
        ("qwen2 moe", "--ep 2 --dp 4 --zero-stage 2"),
        ("t5", "--pp 3"),  # all layers share the first's position bias
        ("tied", "--dp 2 --deepspeed --zero-stage 2"),
        ("untied", "--dp 2 --deepspeed --zero-stage 3"),
        ("untied", "--tp 2 --lora-rank 3 --lora-alpha 6 --lora-targets q_proj"),
        pytest.param("tied", "--device cuda --fp32 --no-compile --zero-stage 2 --offload", marks=pytest.mark.gpu),
    ],
)
def test_norms_equal_those_of_transformers_gradients(references, model, layout):
    flags = f"--load {references.folder(model)} --micro-batch-size 3 {layout}"
    settings, squares = read_flags(flags), Counter()
    expected = references.train(model, lora=("q_proj",)) if settings.lora else references.train(model)
    for name, gradient in expected.gradients[0].items():
        squares[f"grad_norm/{block_of(name)}"] += gradient.double().square().sum().item()
    ours = on_ranks(settings.layout.world_size, _layer_grad_norms, flags, device=settings.compute.device)
    assert ours[0] == pytest.approx({key: total**0.5 for key, total in squares.items()}, rel=1e-4)
    assert all(each == ours[0] for each in ours)


def test_they_are_logged_and_change_nothing(corpus, tmp_path, capsys):
    flags = f"{SMALL} {corpus} --train-iters 4 --log-interval 2 --eval-iters 0"
    plain, rows = pretrain(flags, tmp_path / "a"), pretrain(f"{flags} --log-layer-grad-norms", tmp_path / "b")
    for without, row in zip(plain, rows, strict=True):
        added = {key.removeprefix("grad_norm/"): row[key] for key in row if key not in without}
        assert list(added) == ["embedding", "layer_0", "layer_1", "layer_2", "head"]
        assert sum(norm**2 for norm in added.values()) == pytest.approx(row["grad_norm"] ** 2, rel=1e-9)
        assert (row["loss"], row["grad_norm"]) == (without["loss"], without["grad_norm"])
    assert f"most in {max(added, key=added.get)} {max(added.values()):.3f}" in capsys.readouterr().out
