"""Rank the layouts for a model, a cluster and a batch by predicted step time. Layout flags that you give stay fixed."""

import shlex
from collections.abc import Sequence
from dataclasses import astuple

from megatron_lite.config.cluster import ClusterConfig
from megatron_lite.config.commands import PLAN, PRETRAIN_GPT
from megatron_lite.config.flags import as_flags
from megatron_lite.config.settings import PlanSettings
from megatron_lite.planning.auto_layout import pinned_options
from megatron_lite.planning.search import Plan, rank_layouts
from megatron_lite.planning.step_time import step_timeline
from megatron_lite.planning.timeline_svg import write_timeline
from megatron_lite.training.model_source import named_model, pretraining_command
from megatron_lite.training.teacher import TEACHER_IS_UNPLANNED
from megatron_lite.utils.console import print_result
from megatron_lite.utils.errors import require

_HEADER = (
    f"{'step':>79}{'tokens/s':>10}{'GiB on the fullest GPU':>38}{'GB sent a step':>32}\n"
    " TP  PP  CP    DP  EP   ZeRO schedule      micro recompute       bubble       s   per GPU  MFU"
    "  weights grads optim activ. work  total     TP    CP    EP    PP    DP"
)


def main(argv: Sequence[str]) -> None:
    settings = PLAN.resolve(argv)
    cluster, batch = settings.cluster, settings.run.global_batch_size or 0
    require(
        {"model", "load", "num_layers"} & settings.explicit, "Name the model: --model PRESET, --load, or its sizes."
    )
    require(batch, "--global-batch-size is required: the layouts are compared on the same batch.")
    require(not settings.distillation.teacher, TEACHER_IS_UNPLANNED)
    model = named_model(settings)
    tokens = batch * model.seq_length
    pinned, notices = pinned_options(model, settings) if cluster.layout else ({}, [])
    if reason := cluster.why_unsupported(settings.compute):
        notices.append(reason)
    plans = rank_layouts(model, settings, cluster.top, pinned)
    for notice in (*settings.notices, *notices):
        print_result(notice)
    print_result(
        f"{model.describe()}\nPredictions for {cluster.gpus} x {cluster.gpu}, {tokens:,} tokens a step:\n\n{_HEADER}"
    )
    mfu_per_token = (model.flops_per_token() or 0) / cluster.gpu_spec.flops
    for plan in plans:
        print_result(_row(plan, tokens / cluster.gpus / plan.time.seconds, mfu_per_token))
    is_gpt = settings.defaults.megatron_defaults and not model.is_encoder_decoder
    command = PRETRAIN_GPT if is_gpt else pretraining_command(type(model))
    print_result(f"\n{_command(plans[0], settings, command.script)}")
    if cluster.timeline:
        write_timeline(cluster.timeline, step_timeline(plans[0].candidate, cluster), plans[0].candidate.layout)


def _row(plan: Plan, tokens_per_s: float, mfu_per_token: float) -> str:
    candidate, layout = plan.candidate, plan.candidate.layout
    zero = _with_count(str(layout.zero_stage), layout.zero_shard_size)
    schedule = _with_count(layout.schedule, layout.virtual_stages)
    recompute = _with_count(candidate.compute.recompute or "none", candidate.compute.recomputed_layers)
    sizes = (*astuple(plan.memory), plan.memory.total)
    memory = "".join(f"{size / 2**30:{width}.1f}" for size, width in zip(sizes, (9, 6, 6, 7, 5, 7), strict=True))
    return (
        f"{layout.tp:3}{layout.pp:4}{layout.cp:4}{layout.replicas:6}{layout.ep:4}{zero:>7} "
        f"{schedule:14}{candidate.micro_batch:5} "
        f"{recompute:14}{plan.time.bubble:8.1%}{plan.time.seconds:8.2f}"
        f"{tokens_per_s:10,.0f}{tokens_per_s * mfu_per_token:5.0%}{memory} "
        + "".join(f"{size / 1e9:6.0f}" for size in plan.time.traffic.values())
    )


def _with_count(name: str, count: int | None) -> str:
    return f"{name}/{count}" if count else name


def _command(plan: Plan, settings: PlanSettings, script: str) -> str:
    cluster = settings.cluster
    left_out = ("top", "timeline", "layout") if cluster.dry_run else tuple(ClusterConfig.options())
    left_out += ("megatron_defaults",)
    words = [word for name, typed in settings.as_typed.items() if name not in left_out for word in typed]
    words += as_flags({name: value for name, value in plan.choices.items() if name not in settings.explicit}, ())
    if not settings.names_data:
        words += ["--data-path", "PREFIX"]
    if cluster.dry_run:
        return f"python {script} {shlex.join(words)}"
    nodes = -(-cluster.gpus // cluster.gpus_per_node)
    launcher = f"torchrun --nproc-per-node {min(cluster.gpus, cluster.gpus_per_node)}"
    launcher += f" --nnodes {nodes} --rdzv-backend c10d --rdzv-endpoint HOST:29500" if nodes > 1 else ""
    return f"{launcher} {script} {shlex.join(words)}"
