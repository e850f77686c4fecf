"""Each step of a tensor map, both ways and for any box, against the same files made with plain tensor operations."""

import random
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from megatron_lite.checkpoint import stored_tensors
from megatron_lite.checkpoint.huggingface_reader import read_tensors
from megatron_lite.checkpoint.huggingface_tensors import FileTensors, parts_of, shapes_of
from megatron_lite.checkpoint.stored_tensors import StoredTensors
from megatron_lite.models.tensor_map import Fused, TensorMap
from megatron_lite.utils.errors import UserError

pytestmark = pytest.mark.quick


def randn(*shapes):
    return [torch.randn(shape, generator=torch.Generator().manual_seed(seed)) for seed, shape in enumerate(shapes)]


def fused_then_transposed():
    q, k, v, *biases, out = randn((6, 5), (4, 5), (4, 5), (6,), (4,), (4,), (5, 5))
    names = [f"h.attn.{part}.{kind}" for kind in ("weight", "bias") for part in "qkv"]
    ours = dict(zip(names, (q, k, v, *biases), strict=True)) | {"h.attn.o.weight": out}
    theirs = {"t.h.attn.c.weight": torch.cat([q, k, v]).T, "t.h.attn.c.bias": torch.cat(biases)}
    fused = [Fused("attn.c", ("attn.q", "attn.k", "attn.v"))]
    return TensorMap(fused, [r"attn\."], renamed={"^h": "t.h"}), ours, theirs | {"t.h.attn.o.weight": out.T}


def by_head():
    q, k, v = randn((6, 5), (6, 5), (12, 5))
    theirs = torch.cat([each.view(3, -1, 5) for each in (q, k, v)], dim=1).view(24, 5)
    ours = {"q.weight": q, "k.weight": k, "v.weight": v}
    return TensorMap([Fused("qkv", ("q", "k", "v"), groups=3)]), ours, {"qkv.weight": theirs}


def convolution():
    q, v = randn((3, 1, 4), (6, 1, 4))
    return TensorMap([Fused("conv", ("q", "v"))]), {"q.weight": q, "v.weight": v}, {"conv.weight": torch.cat([q, v])}


def experts(**stacks):
    return {
        f"mlp.experts.{number}.{name.replace('_', '_proj.')}": tensor
        for name, stack in stacks.items()
        for number, tensor in enumerate(stack)
    }


def interleaved_experts():
    gate, up, down, gate_b, up_b, down_b = randn((11, 4, 5), (11, 4, 5), (11, 5, 4), (11, 4), (11, 4), (11, 5))
    ours = experts(gate_weight=gate, up_weight=up, down_weight=down, gate_bias=gate_b, up_bias=up_b, down_bias=down_b)
    theirs = {
        "mlp.experts.gate_up_proj": torch.stack([gate.mT, up.mT], dim=-1).flatten(-2),
        "mlp.experts.gate_up_proj_bias": torch.stack([gate_b, up_b], dim=-1).flatten(-2),
        "mlp.experts.down_proj": down.mT,
        "mlp.experts.down_proj_bias": down_b,
    }
    return TensorMap([Fused("gate_up_proj", ("gate_proj", "up_proj"), 4)], [r"\.experts\."], True), ours, theirs


def stacked_experts():
    gate, up, down, *shared = randn((3, 4, 5), (3, 4, 5), (3, 5, 4), (2, 5), (2, 5))
    dense = {"mlp.shared_expert.gate_proj.weight": shared[0], "mlp.shared_expert.up_proj.weight": shared[1]}
    theirs = {"mlp.experts.gate_up_proj": torch.cat([gate, up], dim=1), "mlp.experts.down_proj": down}
    ours = experts(gate_weight=gate, up_weight=up, down_weight=down)
    return TensorMap(stacks_experts=True), ours | dense, theirs | dense


def on_disk(tensors, file: Path):
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, file)
    return StoredTensors(file.parent, read_tensors([file])[0])


def assert_reads_as(stored, expected):
    assert shapes_of(stored.tensors) == {name: tensor.shape for name, tensor in expected.items()}
    chance = random.Random(0)
    for name, tensor in expected.items():
        assert stored.read(name).equal(tensor), name
        for _ in range(8):
            spans = [range(*sorted(chance.sample(range(size + 1), 2))) for size in tensor.shape]
            assert stored.read(name, *spans).equal(tensor[tuple(slice(s.start, s.stop) for s in spans)]), (name, spans)


@pytest.mark.parametrize("case", [fused_then_transposed, by_head, convolution, interleaved_experts, stacked_experts])
def test_any_box_is_read_both_ways(case, tmp_path, monkeypatch):
    monkeypatch.setattr(stored_tensors, "ELEMENTS_AT_A_TIME", 24)
    tensor_map, ours, theirs = case()
    forms = tensor_map.file_tensors({name: tuple(tensor.shape) for name, tensor in ours.items()})
    assert_reads_as(FileTensors.of(on_disk(ours, tmp_path / "ours.safetensors"), forms), theirs)
    files = on_disk(theirs, tmp_path / "theirs.safetensors").tensors
    parts = dict(part for name, tensor in files.items() for part in parts_of(name, tensor, forms[name]))
    assert_reads_as(StoredTensors(tmp_path, parts), ours)


def test_a_fused_tensor_of_another_shape_is_refused(tmp_path):
    tensor_map, ours, _ = by_head()
    form = tensor_map.file_tensors({name: tuple(tensor.shape) for name, tensor in ours.items()})["qkv.weight"]
    stored = on_disk({"qkv.weight": torch.zeros(27, 5)}, tmp_path / "theirs.safetensors").tensors["qkv.weight"]
    with pytest.raises(UserError, match=r"has the shape \[27, 5\], but the settings give \[24, 5\]"):
        parts_of("qkv.weight", stored, form)
