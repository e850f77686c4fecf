"""Draws a job and two layouts for it from a seed. It leaves out FP8, the 8-bit optimizer and --compile."""

import random
from dataclasses import dataclass

from megatron_lite.checkpoint.loading import open_model
from megatron_lite.config.layout import SCHEDULES, LayoutConfig
from tests.reference import ALL_MODELS, T5_MODELS

MOST_RANKS = 6
_OBJECTIVES = ("pretraining", "pretraining", "sft", "sft", "dpo", "simpo", "orpo")
_RECOMPUTATION = ("selective", "attention", "mlp", "full")


@dataclass(frozen=True)
class Combination:
    family: str
    objective: str
    teacher: str | None
    precision: str
    flags: str  # all others that change the result
    layouts: tuple[str, str]


def draw_combination(seed, references):
    rng = random.Random(seed)
    family = rng.choice(sorted(ALL_MODELS))
    is_t5 = family in T5_MODELS
    config = _config(family, references)
    experts = config.get("num_experts") or 0
    precision = rng.choice(("fp32", "fp32", "fp32", "bf16", "fp16"))
    objective = rng.choice(_OBJECTIVES[:4] if is_t5 else _OBJECTIVES)
    can_distil = objective in ("pretraining", "sft")
    teachers = sorted(name for name in ALL_MODELS if (name in T5_MODELS) == is_t5)
    if precision != "fp32":
        teachers = [name for name in teachers if "expert" not in str(ALL_MODELS[name])]  # no flag reaches its router
    teacher = rng.choice(teachers) if can_distil and rng.random() < 0.25 else None
    flags = [f"--global-batch-size {rng.randint(3, 7)}", f"--optimizer {rng.choice(('adam', 'muon', 'sgd'))}"]
    optional = ["--hidden-dropout 0.1", "--clip-grad 0"]
    if can_distil:
        optional.append("--z-loss-coeff 0.01")
    if teacher:
        optional += ["--distillation-weight 0.5", f"--distillation-loss {rng.choice(('reverse_kl', 'jsd'))}"]
    if objective != "pretraining":
        optional.append("--lora-rank 3")
    if objective != "pretraining" and not is_t5:
        optional.append("--no-packing")
    if objective == "pretraining" and not is_t5:
        optional.append("--reset-attention-mask --reset-position-ids --eod-mask-loss")
    if experts:
        balancing = rng.choice(("seq_aux_loss", "global_aux_loss"))
        optional += [
            f"--moe-aux-loss-coeff 0.1 --moe-router-load-balancing-type {balancing}",
            "--moe-z-loss-coeff 0.01",
        ]
    flags += [each for each in optional if rng.random() < 0.35]
    if precision != "fp32" and experts:  # so coarse a rounding flips a router's choices, unless it takes all experts
        flags.append(f"--moe-router-topk {experts}")
        if groups := config["moe_router_num_groups"]:
            flags.append(f"--moe-router-group-topk {groups}")
    configs = [config, *([_config(teacher, references)] if teacher else [])]
    layouts = tuple(_draw_layout(rng, configs, is_t5, precision) for _ in range(2))
    return Combination(family, objective, teacher, precision, " ".join(flags), layouts)


def _config(family, references):
    return open_model(str(references.folder(family))).record.config


def _draw_layout(rng, configs, is_t5, precision):
    """`configs` are the model's, and its teacher's if it has one."""
    experts = [config["num_experts"] for config in configs if config.get("num_experts")]
    most_stages = min(config["num_layers"] for config in configs) + 2
    tp = pp = cp = dp = MOST_RANKS
    while not 1 < tp * pp * cp * dp <= MOST_RANKS:
        tp, pp, cp, dp = (rng.choice((1, 1, 2, 2, 3)) for _ in range(4))
        cp = 1 if is_t5 else cp
    ep = rng.choice([size for size in range(1, min(experts, default=1) + 1) if dp * cp * tp % size == 0])
    stage = rng.randrange(4)
    flags = [f"--tp {tp} --pp {pp} --cp {cp} --dp {dp} --zero-stage {stage} --micro-batch-size {rng.randint(1, 3)}"]
    if pp > 1:
        fitting = [name for name in SCHEDULES if LayoutConfig(pp=pp, pipeline_schedule=name).stages <= most_stages]
        flags.append(f"--pipeline-schedule {rng.choice(fitting)}")
    optional = [f"--recompute-granularity {rng.choice(_RECOMPUTATION)}", "--no-async-save"]
    if tp > 1:
        optional += ["--no-sequence-parallel", "--no-tp-comm-overlap"]
    if ep > 1:
        flags.append(f"--ep {ep}")
        optional.append("--no-ep-comm-overlap")
    if stage:
        optional.append("--offload")
    # DeepSpeed has no groups for experts, and refuses fp16 on most CPUs.
    if ep == 1 and not (experts and tp > 1) and precision != "fp16" and rng.random() < 0.3:
        flags.append("--deepspeed")
    elif stage and dp * cp > 1:
        optional.append(f"--zero-shard-size {rng.choice([size for size in (1, 2, 3) if dp * cp % size == 0])}")
    return " ".join(flags + [each for each in optional if rng.random() < 0.3])
