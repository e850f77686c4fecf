"""What the table of families leaves out for DeepSeek, GLM and gpt-oss: more layouts, defaults, and published keys."""

import json
import shutil

import pytest
import transformers

from megatron_lite.config.decoder import DecoderConfig
from megatron_lite.models.decoder_function import function_of
from megatron_lite.models.registry import FAMILIES, preset_named
from tests.commands import pretrain, refusal, run
from tests.models.test_families import UNBALANCED
from tests.ranks import train_on_ranks
from tests.reference import load_model
from tests.rehearsal.nccl_rules import train_under_nccl_rules

RUN = "--device cpu --mock-data --seq-length 8 --global-batch-size 2 --eval-iters 0 --train-iters 1"


def with_keys(source, folder, keys):
    config = shutil.copytree(source, folder) / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | keys))
    return folder


@pytest.mark.parametrize(
    ("model", "layout"),
    [
        ("deepseek v3", "--tp 4 --ep 2 --pipeline-schedule zero-bubble --micro-batch-size 3"),  # 39 tokens, 6 heads
        ("deepseek v3", "--tp 2 --no-sequence-parallel --dp 2 --zero-stage 3 --recompute-granularity attention"),
        ("gpt-oss", "--ep 2 --dp 4 --zero-stage 2 --pipeline-schedule zero-bubble --micro-batch-size 1"),
        ("gpt-oss", "--tp 2 --no-sequence-parallel --pp 2 --zero-stage 3 --offload --micro-batch-size 4"),
    ],
)
def test_layout_equals_transformers(references, model, layout):
    ours = train_under_nccl_rules(f"--load {references.folder(model)} {layout} {UNBALANCED}")
    ours.assert_close(references.train(model))


@pytest.mark.parametrize(("model", "samples"), [("deepseek v3", 6), ("gpt-oss", 3)])
def test_compiled_layers_equal_transformers(references, model, samples):
    """Three samples leave the ranks unequal numbers of tokens. With six, the ranks share kernels, which saves time."""
    layout = f"--tp 2 --ep 2 --compile --pipeline-schedule zero-bubble --micro-batch-size {samples}"
    train_under_nccl_rules(f"--load {references.folder(model)} {layout} {UNBALANCED}").assert_close(
        references.train(model)
    )


def test_lora_reaches_every_projection_of_latent_attention_and_no_router(references):
    ours = train_on_ranks(f"--load {references.folder('deepseek v3')} --lora-rank 2 --micro-batch-size 12", steps=1)
    assert {name.split(".")[-3] for name in ours.gradients[0]} == {
        *("q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj", "o_proj", "gate_proj", "up_proj", "down_proj")
    }


@pytest.mark.quick
@pytest.mark.parametrize(
    ("preset", "changes"),
    [
        ("gpt-oss-120b", {}),
        ("glm-4.5-air", {"head_dim": 128, "attention_bias": True, "rope_theta": 1e6}),
        (
            "deepseek-v3",
            {"rope_scaling": {"type": "yarn", "factor": 40, "mscale": 1.0, "mscale_all_dim": 1.0}},
        ),
    ],
)
def test_a_preset_computes_what_transformers_defaults_describe(preset, changes):
    family, options = preset_named(preset)
    stored = transformers.AutoConfig.for_model(family.name, **changes).to_dict()
    assert function_of(family.read_config(stored)) == function_of(DecoderConfig.from_values(options))


@pytest.mark.quick
@pytest.mark.parametrize("name", ["deepseek_v2", "deepseek_v3", "glm4_moe", "gpt_oss"])
def test_missing_keys_have_transformers_defaults(name):
    given = {"model_type": name, "num_hidden_layers": 4, "hidden_size": 384, "num_experts_per_tok": 4}
    whole = transformers.AutoConfig.for_model(**given).to_dict()
    whole["rope_parameters"].pop("beta_fast", None)  # the default in any case
    given |= {key: whole[key] for key in ("intermediate_size", "num_attention_heads", "vocab_size")}
    assert FAMILIES[name].read_config(given) == FAMILIES[name].read_config(whole)


@pytest.mark.quick
def test_the_keys_of_deepseeks_own_code_are_read(references, tmp_path):
    keys = {"auto_map": {"AutoModel": "modeling_deepseek.DeepseekV3Model"}, "ep_size": 1, "moe_layer_freq": 1}
    keys |= {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "aux_loss_alpha": 0.25, "seq_aux": False}
    folder = with_keys(references.folder("deepseek v3"), tmp_path / "model", keys)
    flags = "--moe-aux-loss-coeff 0.25 --moe-router-load-balancing-type global_aux_loss"
    (ours,) = pretrain(f"{RUN} --load {folder}", tmp_path / "ours")
    (expected,) = pretrain(f"{RUN} --load {references.folder('deepseek v3')} {flags}", tmp_path / "expected")
    assert (ours["aux_loss"], ours["grad_norm"]) == (expected["aux_loss"], expected["grad_norm"])


@pytest.mark.quick
@pytest.mark.parametrize(
    ("model", "keys", "message"),
    [
        ("deepseek v2", {"norm_topk_prob": True}, "transformers does not"),
        ("deepseek v2", {"topk_method": "noaux_tc"}, "topk_method is 'noaux_tc'"),
        ("deepseek v2", {"mlp_bias": True}, "mlp_bias is true"),
        ("deepseek v3", {"scoring_func": "softmax"}, "scoring_func is 'softmax'"),
        ("deepseek v3", {"moe_layer_freq": 2}, "moe_layer_freq is 2"),
        ("deepseek v3", {"num_key_value_heads": 2}, "num_key_value_heads is 2"),
        ("deepseek v3", {"kv_lora_rank": None}, "kv_lora_rank is None"),
        ("deepseek v3", {"n_group": 12, "topk_group": 6}, "too few to rank it"),
        ("glm", {"n_shared_experts": 0}, "must be at least 1"),
        ("gpt-oss", {"swiglu_alpha": 1.0}, "swiglu_alpha is 1.0"),
    ],
)
def test_keys_that_cannot_be_honoured_are_named(references, model, keys, message, tmp_path):
    folder = with_keys(references.folder(model), tmp_path / "model", keys)
    assert message in refusal("pretrain-llama", f"--load {folder} {RUN}")


LATENT = "--multi-latent-attention --kv-lora-rank 8 --qk-head-dim 4 --qk-pos-emb-head-dim 4 --v-head-dim 6"
EXPERTS = "--num-experts 8 --moe-shared-expert-intermediate-size 176 --moe-router-num-groups 2"
SIGMOID = "--moe-router-score-function sigmoid --moe-router-enable-expert-bias --moe-router-group-topk 1"


@pytest.mark.parametrize(
    ("flags", "family"),
    [
        (
            f"{LATENT} --rope-scaling yarn --rope-scaling-factor 4 --rope-original-length 8 --softmax-scale 0.9",
            "deepseek_v3",
        ),
        (f"{LATENT} {EXPERTS} --rotary-interleaved --moe-router-pre-softmax --moe-router-group-topk 2", "deepseek_v2"),
        (f"{LATENT} {EXPERTS} {SIGMOID} --q-lora-rank 8 --moe-layer-freq [0]+[1]*3", "deepseek_v3"),
        (f"{EXPERTS} {SIGMOID} --moe-router-topk-scaling-factor 2.5", "glm4_moe"),
        (
            "--num-experts 4 --mlp-bias --moe-router-linear-bias --activation-func clamped_swiglu --attention-sinks",
            "gpt_oss",
        ),
    ],
)
def test_a_model_from_flags_is_exported(flags, family, tmp_path):
    pretrain(f"--model tiny {RUN} --init-method-std 0.2 --lr 1e-2 {flags} --save {tmp_path}/run")
    run("convert", f"--load {tmp_path}/run --save {tmp_path}/hf --to hf --verify")
    assert load_model(tmp_path / "hf").config.model_type == family


def test_upcycling_copies_the_biases(tmp_path):
    pretrain(f"{RUN} --model tiny --mlp-bias --lr 0.1 --save {tmp_path}/dense")  # its step moves them off zero
    dense = f"{RUN} --load {tmp_path}/dense --finetune"
    experts = "--moe-use-upcycling --num-experts 6 --moe-router-topk 4 --moe-upcycling-granularity 2"
    experts += " --moe-router-linear-bias --moe-shared-expert-intermediate-size 8"
    (ours,), (expected,) = pretrain(f"{dense} {experts}", tmp_path / "a"), pretrain(dense, tmp_path / "b")
    assert ours["loss"] == pytest.approx(expected["loss"], rel=1e-5)


@pytest.mark.parametrize("preset", ["deepseek-v3", "gpt-oss-20b"])
def test_verify_shrinks_a_preset(preset):
    run("verify", f"--model {preset} --device cpu --tp 2 --ep 2")
