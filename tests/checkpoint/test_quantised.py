"""FP8 and MXFP4 files, against transformers' own dequantisation."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from megatron_lite.checkpoint import stored_tensors
from megatron_lite.checkpoint.loading import open_model
from tests.checkpoint.test_conversion import assert_same_logits
from tests.checkpoint.test_settings import edited, update
from tests.checkpoint.test_tensor_map import assert_reads_as
from tests.commands import refusal, run
from tests.reference import load_model

FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "fmt": "e4m3", "weight_block_size": [4, 5]}
WEIGHTS = "model.safetensors"


def to_fp8(tensors):
    """Returns the tensors with random FP8 projections, and with what transformers makes of those."""
    torch.manual_seed(0)
    quantised, plain, (height, width) = dict(tensors), dict(tensors), FP8["weight_block_size"]
    for name in (name for name in tensors if "_proj" in name and tensors[name].dim() > 1):
        *experts, rows, columns = tensors[name].shape
        grid = (-(-rows // height), -(-columns // width))
        # transformers takes only whole blocks, so it gets the matrix before that is cut short.
        values = (40 * torch.randn(*experts, grid[0] * height, grid[1] * width)).to(torch.float8_e4m3fn)
        scales = (0.5 + torch.rand(*experts, *grid)) / 200
        quantised[name], quantised[f"{name}_scale_inv"] = values[..., :rows, :columns].contiguous(), scales
        plain[name] = Fp8Dequantize(None)._dequantize_one(values, scales)[..., :rows, :columns].contiguous()
    return quantised, plain


def fp8_folders(references, tmp_path, is_stacked=False):
    source = references.folder("deepseek v3")
    tensors = load_model(source).state_dict() if is_stacked else load_file(source / WEIGHTS)
    folders = edited(source, tmp_path / "fp8", quantization_config=FP8), edited(source, tmp_path / "plain")
    for folder, content in zip(folders, to_fp8(tensors), strict=True):
        save_file(content, folder / WEIGHTS)
    return folders


def mxfp4_folders(references, tmp_path):
    torch.manual_seed(0)
    config = load_model(references.folder("gpt-oss")).config
    config.update({"hidden_size": 64, "intermediate_size": 96, "num_local_experts": 3})
    type(load_model(references.folder("gpt-oss")))(config).save_pretrained(plain := tmp_path / "plain")
    folder = edited(plain, tmp_path / "mxfp4", quantization_config={"quant_method": "mxfp4"})
    tensors, quantised = load_file(plain / WEIGHTS), load_file(plain / WEIGHTS)
    for name in [name for name in tensors if name.endswith("_proj")]:
        experts, inputs, outputs = quantised.pop(name).shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(120, 125, blocks.shape[:3], dtype=torch.uint8)
        quantised |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        tensors[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    save_file(tensors, plain / WEIGHTS)
    save_file(quantised, folder / WEIGHTS)
    return folder, plain


@pytest.mark.parametrize("kind", ["FP8", "FP8 stacked", "MXFP4"])
def test_any_box_is_what_transformers_dequantises(references, tmp_path, monkeypatch, kind):
    monkeypatch.setattr(stored_tensors, "ELEMENTS_AT_A_TIME", 700)
    is_mx = kind == "MXFP4"
    quantised, plain = (
        mxfp4_folders(references, tmp_path) if is_mx else fp8_folders(references, tmp_path, "stacked" in kind)
    )
    expected = open_model(str(plain)).weights
    with stored_tensors.keeping_files_open():
        assert_reads_as(open_model(str(quantised)).weights, {name: expected.read(name) for name in expected.tensors})
    assert_same_logits(quantised, plain)


@pytest.mark.parametrize("folders", [fp8_folders, mxfp4_folders])
def test_an_export_is_unquantised(references, tmp_path, capsys, folders):
    quantised, plain = folders(references, tmp_path)
    run("convert", f"--load {quantised} --save {tmp_path}/hf --to hf --verify")
    assert "Training and exports are unquantised" in capsys.readouterr().out
    torch.testing.assert_close(load_file(tmp_path / "hf" / WEIGHTS), load_file(plain / WEIGHTS), rtol=0, atol=0)
    assert "quantization_config" not in json.loads((tmp_path / "hf/config.json").read_text())


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"quant_method": "gptq", "bits": 4}, 'quant_method "gptq"'),
        ("fp8", "quant_method null"),
        (FP8 | {"activation_scheme": "static"}, "activation_scheme"),
        (FP8 | {"weight_block_size": None}, "weight_block_size"),
        (FP8 | {"weight_block_size": [5, 4]}, "but its tensor and quantization_config give"),
        ({"quant_method": "mxfp4"}, "has the type e4m3"),
        (None, "has the type e4m3"),
        (FP8, "lack model.layers.0.mlp.up_proj.weight_scale_inv"),
    ],
)
def test_other_quantisations_are_refused_by_name(references, tmp_path, settings, expected):
    folder, _ = fp8_folders(references, tmp_path)
    update(folder / "config.json", quantization_config=settings)
    if settings == FP8:
        tensors = load_file(folder / WEIGHTS)
        del tensors[expected.split()[1]]
        save_file(tensors, folder / WEIGHTS)
    assert expected in refusal("convert", f"--load {folder} --save {tmp_path}/out --to native")


def test_the_router_and_its_bias_are_exported_in_fp32(references, tmp_path):
    source = references.folder("deepseek v3")
    run("convert", f"--load {source} --save {tmp_path}/hf --to hf --dtype bf16 --verify")
    expected = {
        name: tensor if name.endswith(("correction_bias", "mlp.gate.weight")) else tensor.bfloat16()
        for name, tensor in load_file(source / WEIGHTS).items()
    }
    assert {tensor.dtype for tensor in expected.values()} == {torch.float32, torch.bfloat16}
    torch.testing.assert_close(load_file(tmp_path / "hf" / WEIGHTS), expected, rtol=0, atol=0)
