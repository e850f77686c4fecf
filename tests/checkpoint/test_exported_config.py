"""An export's config.json gives transformers 4 and 5 the same function, or a note says that it cannot."""

import json
from dataclasses import asdict, replace

import pytest
import torch
from safetensors.torch import load_file

from megatron_lite.checkpoint.conversion import export_huggingface
from megatron_lite.checkpoint.loading import open_model
from megatron_lite.generation.transformers_check import logits
from megatron_lite.models.registry import family_named
from megatron_lite.utils.errors import UserError
from tests.checkpoint.test_conversion import TOKENS, assert_same_logits
from tests.commands import pretrain, run
from tests.reference import load_model

LONG_ROPE = {"rope_scaling": "longrope", "rope_short_factors": (1.5,) * 4, "rope_long_factors": (3.0,) * 4}
# At this length, rounding YaRN's limits to whole channels changes a frequency.
EXACT_YARN = {
    **{"rope_scaling": "yarn", "rope_theta": 100.0, "rope_scaling_factor": 4.0},
    **{"rope_original_length": 30, "rope_truncate": False},
}


def export(source, folder, **options):
    """Exports the model with those options, compares the logits with transformers', and returns the notes."""
    stored = open_model(str(source))
    config = family_named(stored.record.family).stored_config(stored.record.config).overridden(options, "it")
    stored = replace(stored, record=replace(stored.record, config=asdict(config)))
    notices = export_huggingface(stored, folder, "fp32", 1 << 30)
    expected = load_model(folder)(TOKENS, labels=TOKENS, use_cache=False).logits.flatten(0, 1)
    torch.testing.assert_close(logits(stored, TOKENS), expected, rtol=1e-4, atol=1e-4)
    return " ".join(notices)


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def test_a_phi_3_has_long_rope_as_it_is_published(references, tmp_path):
    """Phi3Config of transformers 4 refuses any other set of keys."""
    export(references.folder("phi3"), tmp_path)
    config = config_of(tmp_path)
    assert config["rope_scaling"] == {"type": "longrope", "short_factor": [1.5, 2.0], "long_factor": [3.0, 9.0]}
    assert (config["original_max_position_embeddings"], config["max_position_embeddings"]) == (64, 256)


def test_a_phi_3_keeps_its_scale_in_a_shorter_context(references, tmp_path):
    assert "transformers 4 cannot" in export(references.folder("phi3"), tmp_path, max_position_embeddings=48)
    assert_same_logits(tmp_path, tmp_path)


def test_long_rope_is_also_where_transformers_4_looks_for_it(references, tmp_path):
    """It ignores the factor and the original length among the rotary settings."""
    export(references.folder("untied"), tmp_path, **LONG_ROPE, rope_scaling_factor=3.0, rope_original_length=16)
    config = config_of(tmp_path)
    assert config["original_max_position_embeddings"] == 16
    assert config["rope_scaling"]["attention_factor"] == pytest.approx(1.18163, abs=1e-5)  # sqrt(1 + ln 3 / ln 16)


def test_yarn_with_exact_limits_is_exported_only_where_transformers_applies_them(references, tmp_path):
    export(references.folder("gpt-oss"), tmp_path / "gpt-oss", **EXACT_YARN)
    for name in ("gemma3", "olmo3"):
        with pytest.raises(UserError, match="--rope-truncate"):
            export(references.folder(name), tmp_path / name, **EXACT_YARN)


@pytest.mark.parametrize(
    ("model", "options", "is_noted"),
    [
        ("olmo3", {}, True),
        ("olmo3", {"window_rope_theta": 100.0}, False),
        ("olmo2", {"rope_scaling": "linear", "rope_scaling_factor": 2.0}, True),
        ("gpt-oss", {}, True),
        ("gpt-oss", {"swiglu_limit": 7.0}, False),
        ("deepseek v2", {}, True),
        ("qwen2 moe", {}, True),
        ("flan", {"scale_outputs": True}, True),
    ],
)
def test_what_transformers_4_cannot_compute_is_noted(references, tmp_path, model, options, is_noted):
    assert ("transformers 4 cannot" in export(references.folder(model), tmp_path, **options)) == is_noted


def test_heads_that_do_not_divide_the_width_take_another_family_than_llama(tmp_path):
    sizes = "--model tiny --hidden-size 20 --num-attention-heads 6 --head-size 4 --vocab-size 101"
    pretrain(f"{sizes} --device cpu --mock-data --seq-length 8 --eval-iters 0 --train-iters 0 --save {tmp_path}/run")
    run("convert", f"--load {tmp_path}/run --save {tmp_path}/hf --to hf")
    assert_same_logits(tmp_path / "run", tmp_path / "hf")


@pytest.mark.parametrize("model", ["deepseek v2", "deepseek v3", "glm"])
def test_a_bf16_export_rounds_no_router_that_transformers_keeps_in_fp32(references, tmp_path, model):
    source, name = references.folder(model), "model.layers.1.mlp.gate.weight"
    export_huggingface(open_model(str(source)), tmp_path, "bf16", 1 << 30)
    before, after = (load_file(each / "model.safetensors")[name] for each in (source, tmp_path))
    torch.testing.assert_close(after, before, rtol=0, atol=0)
