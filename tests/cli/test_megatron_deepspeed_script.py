"""An existing Megatron-DeepSpeed job: its checkpoint files, and every flag of its script."""

import os
import shlex
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from megatron_lite.checkpoint.run_folder import saved_steps
from megatron_lite.cli.pretrain_llama import plan
from megatron_lite.config.resolve import Environment
from megatron_lite.training.trainer import run_job
from tests.commands import ROOT, column, read_metrics, refusal, run
from tests.ranks import allow_deepspeed_fp16, on_ranks

SIZES = "--num-layers 3 --hidden-size 24 --ffn-hidden-size 41 --num-attention-heads 6 --num-key-value-heads 2"


def write_forks_files(weights, folder, layers, kv_heads, ranks, padded_rows):
    """As the fork writes them: QKV fused by KV head, a padded vocabulary, and a file for each layer and rank."""

    def save(number, tensors):
        for rank in range(ranks):
            own = {key: t if dim is None else t.chunk(ranks, dim)[rank].clone() for key, (t, dim) in tensors.items()}
            torch.save(own, folder / f"global_step7/layer_{number:02}-model_{rank:02}-model_states.pt")

    def padded(table):
        return torch.cat([table, torch.randn(padded_rows - len(table), table.shape[1]).to(table.dtype)]), 0

    (folder / "global_step7").mkdir(parents=True)
    (folder / "latest").write_text("global_step7")
    save(1, {"word_embeddings.weight": padded(weights["model.embed_tokens.weight"])})
    save(layers + 4, {"weight": (weights["model.norm.weight"], None)})
    save(layers + 5, {"lm_head.weight": padded(weights["lm_head.weight"])})
    for index in range(layers):
        own = {name.split(".")[-2]: tensor for name, tensor in weights.items() if f"layers.{index}." in name}
        fused = torch.cat([own[f"{each}_proj"].unflatten(0, (kv_heads, -1)) for each in "qkv"], dim=1).flatten(0, 1)
        tensors = {f"{norm}.weight": (own[norm], None) for norm in ("input_layernorm", "post_attention_layernorm")}
        tensors |= {
            f"mlp.{name}_proj.weight": (own[f"{name}_proj"], int(name == "down")) for name in ("gate", "up", "down")
        }
        tensors |= {"attention.query_key_value.weight": (fused, 0), "attention.dense.weight": (own["o_proj"], 1)}
        save(index + 3, tensors | {"attention.rotary_emb.inv_freq": (torch.ones(4), None)})


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_forks_files_convert_exactly(references, tmp_path, ranks):
    weights = load_file(references.folder("untied") / "model.safetensors")
    write_forks_files(weights, tmp_path / "old", layers=3, kv_heads=2, ranks=ranks, padded_rows=256)
    flags = f"--load {tmp_path}/old --save {tmp_path}/hf --to hf"
    assert "record neither the architecture" in refusal("convert", flags)
    flags += f" {SIZES} --head-size 8 --vocab-size 101"
    assert "--num-layers 2 needs" in refusal("convert", f"{flags} --num-layers 2")
    assert "but the flags give [40, 24]" in refusal("convert", f"{flags} --ffn-hidden-size 40")
    run("convert", flags)
    torch.testing.assert_close(load_file(tmp_path / "hf/model.safetensors"), weights, rtol=0, atol=0)


def _run_flags(words, world):
    with allow_deepspeed_fp16():
        run_job(plan(words, None, Environment(world.group.size)), world)


def test_the_whole_script_trains_and_resumes_under_either_engine(corpus, tmp_path):
    _, prefix, _, tokenizer = corpus.split()
    sizes = "--num-layers 4 --hidden-size 32 --ffn-hidden-size 88 --num-attention-heads 4 --init-method-std 0.1"
    run(
        "pretrain-llama",
        f"{sizes} {corpus} --device cpu --train-iters 0 --eval-iters 0 --seq-length 32 --save {tmp_path}/new",
    )
    run("convert", f"--load {tmp_path}/new --save {tmp_path}/hf --to hf --dtype fp16")
    write_forks_files(load_file(tmp_path / "hf/model.safetensors"), tmp_path / "old", 4, 4, ranks=1, padded_rows=1152)
    variables = {"SMALL": "1", "LOAD": f"{tmp_path}/old", "TOKENIZER": tokenizer, "DATA": prefix}
    variables["PATH"] = os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"]

    def script(name, *more, **changes):
        command = [ROOT / "examples/continue_llama_7b.sh", "--metrics-file", f"{tmp_path}/{name}/metrics", *more]
        environment = os.environ | variables | {"OUT": f"{tmp_path}/{name}"} | changes
        return subprocess.run(command, env=environment, cwd=ROOT, capture_output=True, text=True, check=True).stdout

    assert "--loss-scale has no effect" in script("native")
    # The same flags with --deepspeed, on ranks where its check for fp16 hardware is lifted.
    words = script("deepspeed", "--deepspeed", "--exit-interval", "4", PRETRAIN=r"printf %s\n").splitlines()
    for _ in range(2):
        on_ranks(8, _run_flags, words)
    native, deepspeed = (read_metrics(tmp_path / name / "metrics") for name in ("native", "deepspeed"))
    assert column(deepspeed, "step") == list(range(1, 9)) and set(column(deepspeed, "loss_scale")) == {4096}
    assert column(deepspeed, "lr")[:2] == [0, pytest.approx(6e-5, rel=0.02)]
    for key in ("loss", "grad_norm", "lr"):
        assert column(deepspeed, key) == pytest.approx(column(native, key), rel=2e-3)
    best = min(read_metrics(tmp_path / "deepspeed/metrics", "valid_loss")[:-1], key=lambda row: row["valid_loss"])
    assert saved_steps(tmp_path / "deepspeed/checkpoints") == [best["step"], 8]
    series = EventAccumulator(f"{tmp_path}/deepspeed/tensorboard").Reload().Tags()["scalars"]
    assert {"loss", "loss_scale", "batch_size", "gradient_time_s", "valid_ppl"} <= set(series)
    import deepspeed as package

    if not package.get_accelerator().is_fp16_supported():
        assert "does not support fp16 on this CPU" in refusal("pretrain-llama", shlex.join(words))
