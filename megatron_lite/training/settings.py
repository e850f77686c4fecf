"""The settings of a training job that do not depend on the kind of model or data."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, Self

import torch

from megatron_lite.config.cluster import ClusterConfig
from megatron_lite.config.deepspeed_json import with_deepspeed_json
from megatron_lite.config.layout import LayoutConfig
from megatron_lite.config.optimizer import LossScaleConfig
from megatron_lite.config.options import flag_name, idle_notices
from megatron_lite.config.run import DEFAULT_GLOBAL_BATCH
from megatron_lite.config.training import TrainingGroups
from megatron_lite.errors import require
from megatron_lite.machine import require_extra
from megatron_lite.optim.apex import require_apex
from megatron_lite.zero.deepspeed_setup import require_deepspeed

_DYNAMIC_SCALE = set(LossScaleConfig.options()) - {"loss_scale"}


@dataclass(frozen=True)
class TrainingSettings(TrainingGroups):
    given: frozenset[str] = frozenset()  # the options that the user named
    remarks: tuple[str, ...] = ()  # on a DeepSpeed JSON

    @classmethod
    def from_flags(cls, given: Mapping[str, Any], world_size: int | None = None) -> Self:
        """`world_size` is the launcher's, if there is one."""
        remarks: list[str] = []
        source, is_dry_run = "The launcher started", given.get("dry_run", False)
        if is_dry_run:
            given = _on_gpus(given, remarks)
            if "gpus" in given:
                source, world_size = "--gpus gives", ClusterConfig.from_flags(given).gpus
        if "deepspeed_config" in given:
            grid = LayoutConfig(**{name: given[name] for name in ("tp", "pp", "cp", "dp") if name in given})
            given = with_deepspeed_json(given, grid.in_world(world_size, source).replicas, remarks)
        groups: dict[str, Any] = {"layout": LayoutConfig.from_flags(given).in_world(world_size, source)}
        flags = {"gpus": groups["layout"].world_size, **given}
        groups |= {name: group.from_flags(flags) for name, group in cls.groups().items() if name != "layout"}
        groups["compute"] = groups["compute"].on_machine(is_dry_run or torch.cuda.is_available())
        return cls(**groups, given=frozenset(given), remarks=tuple(remarks))

    def __post_init__(self) -> None:
        """Rules that span groups."""
        is_real = not self.cluster.dry_run  # the cluster may have packages that this machine lacks
        if self.compute.use_apex and is_real:
            require_apex(self.compute.device)
        if self.layout.deepspeed and is_real:
            require_deepspeed(self.compute)
        if self.output.wandb_project and is_real:
            require_extra("wandb", "wandb", "--wandb-project")
        if self.optimizer.optimizer == "adam8bit":
            require_extra("8bit", "bitsandbytes", "--optimizer adam8bit")
        last_rank, ranks = max(self.output.profile_ranks), self.layout.world_size
        require(last_rank < ranks, f"--profile-ranks names rank {last_rank}, but there are {ranks}, counted from 0.")
        for name in sorted(self.given & {"lr_warmup_iters", "lr_decay_iters", "lr_wsd_decay_iters"}):
            require(
                not (self.run.rampup_batch_size and getattr(self.learning_rate, name)),
                f"Under --rampup-batch-size steps differ in size, so give {flag_name(name)} in samples instead.",
            )

    def facts(self) -> dict[str, str]:
        """What all ranks must agree on, by flag. Paths may differ from machine to machine."""
        values = {name: value for group in self.groups() for name, value in asdict(getattr(self, group)).items()}
        own = ("_dir", "_file", "_path", "_config", "load", "save", "pretrained_checkpoint")
        shared = {name: value for name, value in values.items() if name == "offload" or not name.endswith(own)}
        return {flag_name(name): str(value) for name, value in (shared | {"save": bool(values["save"])}).items()}

    def notices(self) -> list[str]:
        """No flag is ignored in silence."""
        is_adam, output = self.optimizer.optimizer != "sgd", self.output
        style, decay_lengths = self.learning_rate.lr_decay_style, ("lr_decay_iters", "lr_decay_samples")
        idle = [
            (self.compute.precision != "fp16", tuple(LossScaleConfig.options()), "without --fp16"),
            (is_adam, ("sgd_",), "with AdamW"),
            (not is_adam, ("adam_",), "with --optimizer sgd"),
            (not output.wandb_project, ("wandb_",), "without --wandb-project"),
            (not output.eval_iters, ("eval_interval", "eval_micro"), "with --eval-iters 0"),
            (not output.profile, ("profile_",), "without --profile"),
            (not output.tensorboard_dir, ("tensorboard_", "log_timers", "log_batch", "log_val"), "without TensorBoard"),
            (style in ("constant", "inverse-square-root", "WarmupLR"), decay_lengths, f"with the {style} style"),
            (style == "constant", ("min_lr",), "with the constant style"),
            (not self.checkpoint.save, ("save_optim", "async_save"), "without --save"),
            ("reset_attention_mask" in self.given, ("attention_backend",), "with --reset-attention-mask"),
            (self.layout.zero_ranks == 1, ("grad_reduce_in_bf16",), "without --dp or --cp"),
            (self.compute.device == "cpu", ("share_gpus",), "on the CPU"),
            (self.layout.offload or self.optimizer.optimizer != "adam", ("use_apex",), "on this optimizer's update"),
            (self.compute.precision == "fp16" and self.loss_scale.loss_scale, _DYNAMIC_SCALE, "with a fixed scale"),
            (not self.cluster.dry_run, set(ClusterConfig.options()) - {"dry_run", "top"}, "without --dry-run"),
            ("top" in self.given, ("top",), "outside the planner"),
            *self.layout.idle_rules(),
        ]
        notices = [*self.remarks, *self.legacy.notices(), *idle_notices(self.given, idle)]
        batch = self.run.samples_per_step(self.layout.replicas)
        if self.run.train_iters == 0:
            notices.append("No step is trained, so the flags for training have no effect.")
        elif self.run.global_batch_size is None and batch != DEFAULT_GLOBAL_BATCH:
            notices.append(f"A step has {batch} samples, to fit this layout. --global-batch-size fixes it for all.")
        return notices


def _on_gpus(given: Mapping[str, Any], remarks: list[str]) -> dict[str, Any]:
    """The flags without those that choose the CPU."""
    for_cpu = [name for name in ("device", "distributed_backend") if given.get(name) in ("cpu", "gloo")]
    remarks += [
        f"{flag_name(name)} {given[name]} has no effect on a dry run, which rehearses GPUs." for name in for_cpu
    ]
    return {name: value for name, value in given.items() if name not in for_cpu}
