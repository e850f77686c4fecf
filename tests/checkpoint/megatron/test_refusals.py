"""Megatron's settings that cannot be honoured, damaged files, and pickles that hold code."""

import pickle
import random
import shutil
from pathlib import Path

import pytest
import torch

from megatron_lite.checkpoint.loading import open_model
from megatron_lite.utils.errors import UserError
from tests.checkpoint.megatron.test_reading import FORMATS, STEP, assert_megatrons_logits, rewrite, with_args


@pytest.mark.parametrize(
    "case, name, value",
    [
        ("gpt", "apply_residual_connection_post_layernorm", True),
        ("gpt", "position_embedding_type", "mrope"),
        ("gpt", "position_embedding_type", torch.float32),
        ("gpt", "num_layers", "4"),
        ("llama", "spec", ["own.module", "layer_spec"]),
        ("llama", "softmax_type", "off-by-one"),
        ("llama", "window_size", (3, 3)),
        ("llama", "no_rope_freq", [0, 1]),
        ("llama", "rotary_seq_len_interpolation_factor", 2),
        ("mixtral", "moe_router_load_balancing_type", "sinkhorn"),
        ("mixtral", "moe_apply_probs_on_input", True),
        ("deepseek", "rotary_percent", 0.5),
    ],
)
def test_what_changes_the_function_is_refused_by_name(copy_of, case, name, value):
    rewrite(folder := copy_of(case, "torch_dist"), with_args(**{name: value}))
    with pytest.raises(UserError, match=f"The args in .* {name} is"):
        open_model(str(folder))


def test_settings_that_are_only_noted(copy_of):
    change = with_args(moe_expert_capacity_factor=1.0, use_rope_scaling=True, rope_scaling_factor=32.0)
    rewrite(folder := copy_of("mixtral", "torch_dist"), change)
    stored = open_model(str(folder))
    notices = " ".join(stored.notices)
    assert stored.record.config["rope_scaling_factor"] == 32
    assert "moe_expert_capacity_factor is not applied" in notices and "--rope-scaling-factor 8" in notices


class MakesAFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.mkdir, (self.path,)


@pytest.mark.parametrize("kind", FORMATS)
def test_no_code_of_the_files_runs(cases, copy_of, tmp_path, kind):
    folder, call = copy_of("llama", kind), MakesAFolder(tmp_path / "made")
    rewrite(folder, with_args(harmless=call))
    for index in folder.rglob(".metadata"):
        metadata = pickle.loads(index.read_bytes())
        metadata.planner_data = call
        index.write_bytes(pickle.dumps(metadata))
    assert_megatrons_logits(folder, cases / "llama")
    assert not call.path.exists()
    pickle.loads(pickle.dumps(call))
    assert call.path.exists()


def cut_in_half(file):
    file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])


def with_tensor(tensor, key):
    def damage(file):
        content = torch.load(file, weights_only=False)
        content["model"][key] = tensor
        torch.save(content, file)

    return damage


RANK_FILE = "mp_rank_01_001/model_optim_rng.pt"


@pytest.mark.parametrize(
    "kind, name, damage, message",
    [
        ("torch_dist", "metadata.json", Path.unlink, "did not finish"),
        ("torch_dist", "metadata.json", lambda file: file.write_text('{"sharded_backend": "zarr"}'), "format zarr"),
        ("torch_dist", ".metadata", Path.unlink, r"Cannot read .*\.metadata"),
        ("torch_dist", ".metadata", cut_in_half, r"\.metadata is truncated or damaged"),
        ("torch_dist", "common.pt", Path.unlink, r"Cannot read .*common\.pt"),
        ("torch_dist", "__3_0.distcp", Path.unlink, "Cannot read .*__3_0"),
        ("torch_dist", "__3_0.distcp", cut_in_half, r"__3_0\.distcp is truncated"),
        ("torch", RANK_FILE, cut_in_half, "mp_rank_01_001.* is truncated or damaged"),
        ("torch", RANK_FILE, Path.unlink, "Cannot read .*mp_rank_01_001"),
        ("torch", "mp_rank_01_001", shutil.rmtree, "tensor-parallel rank 1 of stage 1"),
        ("torch", RANK_FILE, lambda file: torch.save({"model": {}, "iteration": 8}, file), "another iteration"),
        ("torch", RANK_FILE, with_tensor(torch.ones(32, 15), "output_layer.weight"), r"shape \(32, 15\)"),
        ("torch", RANK_FILE, with_tensor(torch.ones(32, 16).char(), "output_layer.weight"), "Quantised"),
        ("torch", RANK_FILE, with_tensor(torch.ones(2), "pooler.dense.bias"), r"pooler\.dense\.bias .* no place"),
    ],
)
def test_damage_is_named(copy_of, kind, name, damage, message):
    damage((folder := copy_of("llama", kind)) / STEP / name)
    with pytest.raises(UserError, match=message):
        open_model(str(folder))


@pytest.mark.parametrize(
    "kind, name", [("torch", "mp_rank_00/model_optim_rng.pt"), ("torch_dist", ".metadata"), ("torch_dist", "common.pt")]
)
def test_changed_bytes_give_no_other_error_than_a_message(copy_of, kind, name):
    file = (folder := copy_of("exact-gelu", kind)) / STEP / name
    intact, draw, refused = file.read_bytes(), random.Random(0), 0
    for _ in range(60):
        place = draw.randrange(len(intact))
        file.write_bytes(intact[:place] + draw.randbytes(1) + intact[place + 1 :])
        try:
            weights = open_model(str(folder)).weights
            for tensor in weights.tensors:
                weights.read(tensor)
        except UserError:
            refused += 1
    assert refused
