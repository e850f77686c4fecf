"""Megatron's flags: what each comes to, the notes, and the one message for all that is refused."""

import itertools
import math
from types import SimpleNamespace

import pytest

from megatron_lite.config.commands import COMMANDS, PRETRAIN_GPT, PRETRAIN_LLAMA
from megatron_lite.config.decoder import DecoderConfig
from megatron_lite.config.run import RunConfig
from megatron_lite.optim.learning_rate import LearningRateSchedule
from megatron_lite.utils.errors import UserError

SIZES = "--num-layers 4 --hidden-size 96 --num-attention-heads 4 --vocab-size 50 --mock-data"
LATENT = "--multi-latent-attention --qk-layernorm --position-embedding-type rope"


def resolved(flags, command=PRETRAIN_GPT):
    return command.resolve(f"{SIZES} {flags}".split())


def architecture(flags, command=PRETRAIN_GPT):
    settings = resolved(flags, command)
    return DecoderConfig.from_values({**settings.default_architecture, **settings.architecture})


def refused(flags, command=PRETRAIN_GPT):
    with pytest.raises(UserError) as error:
        resolved(flags, command)
    return str(error.value)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("", {"normalization": "layernorm", "ffn_hidden_size": 384, "qkv_bias": True, "embedding_dropout_rate": 0.1}),
        ("--hidden-dropout 0", {"embedding_dropout": 0, "attention_dropout": 0.1}),
        ("--no-bias-gelu-fusion", {"activation_func": "gelu", "gated_linear_unit": False}),
        ("--disable-bias-linear", {"activation_func": "gelu", "qkv_bias": False, "attention_output_bias": False}),
        ("--disable-bias-linear --add-qkv-bias", {"qkv_bias": True, "mlp_bias": False}),
        ("--swiglu", {"activation_func": "silu", "gated_linear_unit": True, "ffn_hidden_size": 256}),
        ("--swiglu --ffn-hidden-size 40", {"ffn_hidden_size": 40}),
        ("--squared-relu", {"activation_func": "relu2", "gated_linear_unit": False}),
        ("--group-query-attention", {"num_key_value_heads": 1}),
        ("--swiglu --num-experts 4", {"aux_loss_type": None}),
        ("--swiglu --num-experts 4 --moe-aux-loss-coeff 0.1", {"aux_loss_type": "seq_aux_loss"}),
        ("--window-size 127,0 --window-attn-skip-freq 2", {"sliding_window": 128, "full_attention_layers": (1, 3)}),
        ("--window-size (3,0) --window-attn-skip-freq [0]+[1]*3", {"full_attention_layers": (0,)}),
        ("--no-rope-freq 4", {"no_rope_layers": (3,)}),
        ("--no-rope-freq [1,0,0,0]", {"no_rope_layers": (0,)}),
        ("--experimental-attention-variant gdn --linear-attention-freq 4", {"linear_attention_layers": (0, 1, 2)}),
        ("--softmax-type learnable --padded-vocab-size 64", {"attention_sinks": True, "vocab_size": 64}),
        ("--use-rope-scaling", {"rope_scaling": "llama3", "rope_scaling_factor": 8, "rope_original_length": 8192}),
        ("--use-rope-scaling --rope-scaling-factor 32", {"rope_scaling_factor": 32}),
        ("--rotary-seq-len-interpolation-factor 4", {"rope_scaling": "linear", "rope_scaling_factor": 4}),
        (
            "--position-embedding-type yarn --rotary-scaling-factor 32 --yarn-original-max-position-embeddings 64",
            {"rope_scaling": "yarn", "rope_original_length": 64, "rope_attention_factor": 1 + 0.1 * math.log(32)},
        ),
        (
            f"{LATENT} --rotary-scaling-factor 40 --mscale 1.0 --mscale-all-dim 1.0",
            {"rope_attention_factor": 1, "softmax_scale": (1 + 0.1 * math.log(40)) ** 2 / 192**0.5, "qk_norm": False},
        ),
        (
            "--num-experts 4 --quick-geglu --glu-linear-offset 1.0 --activation-func-clamp-value 7.0",
            {"activation_func": "clamped_swiglu"},
        ),
    ],
)
def test_what_the_models_flags_come_to(flags, expected):
    config = architecture(flags)
    assert {name: getattr(config, name) for name in expected} == expected


@pytest.mark.quick
def test_what_the_runs_flags_come_to():
    settings = resolved(
        "--pp 2 --num-layers-per-virtual-pipeline-stage 1 --use-torch-fsdp2 --recompute-activations --seq-length 8 "
        "--lr-warmup-tokens 80 --lr-decay-tokens 800 --tokenizer-type NullTokenizer --eod-mask-loss --dry-run "
        "--attention-backend fused"
    )
    assert (settings.layout.virtual_stages, settings.layout.zero_stage, settings.data.eod_id) == (2, 3, 49)
    assert (settings.learning_rate.lr_warmup_samples, settings.learning_rate.lr_decay_samples) == (10, 100)
    compute = settings.compute
    assert (compute.recompute, compute.attention_backend, compute.precision) == ("selective", "cudnn", "fp32")


@pytest.mark.quick
def test_pretrain_llama_keeps_its_defaults_and_takes_the_spellings():
    llama = "--normalization RMSNorm --disable-bias-linear --untie-embeddings-and-output-weights"
    llama += " --use-rotary-position-embeddings --swiglu --ffn-hidden-size 384 --hidden-dropout 0 --attention-dropout 0"
    assert architecture("", PRETRAIN_LLAMA) == architecture(llama, PRETRAIN_LLAMA) == architecture(llama)
    assert resolved("--dry-run", PRETRAIN_LLAMA).compute.precision == "bf16"


@pytest.mark.quick
@pytest.mark.parametrize("command", ["pretrain-llama", "finetune", "plan", "verify", "convert", "generate"])
def test_every_command_with_a_model_takes_them(command):
    given = COMMANDS[command].parse(["--normalization", "LayerNorm", "--use_mcore_models", "--squared-relu"])
    assert given.values == {"normalization": "layernorm", "activation_func": "relu2", "gated_linear_unit": False}
    assert given.notices[0].startswith("--use-mcore-models has no effect.")


@pytest.mark.quick
def test_a_file_and_a_programs_keywords_take_them(tmp_path):
    (tmp_path / "flags.yaml").write_text("openai-gelu: true\nnum_workers: 2\nwindow-size: 3,0")
    given = PRETRAIN_GPT.parse(["--config", f"{tmp_path}/flags.yaml", "--window-size=7,0"], {"cpu_optimizer": True})
    assert given.values == {
        "activation_func": "gelu_new",
        "gated_linear_unit": False,
        "sliding_window": 8,
        "offload": True,
    }
    assert "--num-workers" in given.notices[0]


@pytest.mark.quick
def test_all_that_cannot_be_used_comes_in_one_message():
    faults = {
        "--fp4-format e2m1 --fp4-param-gather": "--fp4-format, --fp4-param-gather are refused. Only",
        "--dataloader-type cyclic": "Only single is accepted",
        "--moe-expert-capacity-factor 1": "dropping tokens",
        "--tokenizer-type TikTokenizer": "--tokenizer-type is TikTokenizer",
        "--window-size 4,4": "must be LEFT,0",
        "--swiglu --squared-relu": "--squared-relu sets --activation-func to relu2, but --swiglu gives silu",
        "--yarn-beta-fast much": "must be a number",
        "--no-rope-freq [1]": "--no-rope-freq lists 1 layers",
        "--quick-geglu": "built only together",
        "--multi-latent-attention": "--qk-layernorm",
        "--step-batch-size-schedule 0:4 1K:16 --global-batch-size 8": "to 16, but --global-batch-size gives 8",
        "--enable-gpt-oss": "only with NVIDIA's ModelOpt",
        "--cpu-optimizer 3": "takes no value",
        "--num-layer 2": "Did you mean --num-layers?",
    }
    message = refused(" ".join(faults))
    assert [part for part in faults.values() if part not in message] == []
    assert len(message.splitlines()) == 1 + len(faults)
    assert all(part in refused("--lr fast --sft --wrong") for part in ("'fast'", "--sft is refused", "--wrong"))


@pytest.mark.quick
def test_a_flag_is_accepted_at_the_value_that_changes_nothing():
    assert "--lr-warmup-init has no effect" in resolved("--lr-warmup-init 0.0").notices[0]
    assert "--lr-warmup-init 1e-6 is refused" in refused("--lr-warmup-init 1e-6")
    assert "--export-force-local-attention has no effect" in resolved("--export-force-local-attention").notices[0]


@pytest.mark.quick
@pytest.mark.parametrize(
    ("options", "size_at"),
    [
        ({"rampup_batch_size": (2, 3, 31)}, lambda done: min(11, 2 + 3 * (done * 3 // 31))),
        (
            {"step_batch_size_schedule": ("0.1k:11,0:3", "41:7", "43:13")},
            lambda done: 3 if done < 10 else 13 if done < 25 else 11,
        ),
    ],
)
def test_batch_sizes_count_as_a_loop_over_the_steps_does(options, size_at):
    sizes = RunConfig(global_batch_size=11, seq_length=4, **options).batch_sizes(dp=1)
    for start in range(40):
        consumed = list(itertools.accumulate(range(30), lambda done, _: done + size_at(done), initial=start))
        assert [sizes.samples_in(steps, start) for steps in range(31)] == consumed
        assert sizes.at(start) == size_at(start)
        for total in range(60):
            assert sizes.steps_between(start, total) == sum(each <= total for each in consumed[1:])


@pytest.mark.parametrize("shape", ["", "linear", "cosine", "minus_sqrt"])
def test_rates_are_those_of_megatron_cores_scheduler(shape):
    from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler

    flags = "--lr 0.3 --min-lr 0.1 --decoupled-lr 2 --decoupled-min-lr 0.5 --lr-warmup-samples 8 --lr-decay-samples 40"
    flags += " --lr-decay-style WSD --lr-wsd-decay-samples 16" + (f" --lr-wsd-decay-style {shape}" if shape else "")
    ours = LearningRateSchedule.create(resolved(flags).learning_rate, 4, 48)
    groups = [{}, {"max_lr": 2, "min_lr": 0.5}]
    theirs = OptimizerParamScheduler(
        *(SimpleNamespace(param_groups=groups), 0, 0.3, 0.1, 8, 40, "WSD", 0, 0, 48, "constant"),
        wsd_decay_steps=16,
        lr_wsd_decay_style=shape or "exponential",
    )
    for samples in range(0, 48, 4):
        assert [ours.rate(samples), ours.embedding_rate(samples)] == pytest.approx([group["lr"] for group in groups])
        theirs.step(4)


@pytest.mark.parametrize("word", ["--lr 1e-5", "-tp", " --swiglu", "\N{EN DASH}-swiglu"])
def test_a_mistyped_flag_is_not_taken_for_a_value(word):
    with pytest.raises(UserError, match="is no flag"):
        PRETRAIN_GPT.resolve([*SIZES.split(), "--overlap-param-gather", word])


def test_no_position_embedding_leaves_only_rotary_ones():
    assert architecture("--no-position-embedding").position_embedding_type == "none"
    assert architecture("--no-position-embedding --use-rotary-position-embeddings").position_embedding_type == "rope"
    assert "--no-position-embedding sets" in refused(
        "--no-position-embedding --position-embedding-type learned_absolute"
    )


def test_a_refused_switch_may_be_off_in_a_file(tmp_path):
    (tmp_path / "flags.yaml").write_text("fp4-param-gather: false")
    assert resolved(f"--config {tmp_path}/flags.yaml").notices == ()
