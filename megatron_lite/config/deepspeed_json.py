"""Reads a DeepSpeed JSON as flags, which apply with or without --deepspeed."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from megatron_lite.config.layout import LayoutConfig
from megatron_lite.config.options import flag_name
from megatron_lite.utils.errors import UserError, require
from megatron_lite.utils.files import read_json, read_text

# Keys that are simply a flag: its name and type.
_FLAGS: dict[str, tuple[str, type]] = {
    "train_batch_size": ("global_batch_size", int),
    "train_micro_batch_size_per_gpu": ("micro_batch_size", int),
    "gradient_clipping": ("clip_grad", float),
    "zero_optimization.stage": ("zero_stage", int),
    "optimizer.params.eps": ("adam_eps", float),
    "optimizer.params.weight_decay": ("weight_decay", float),
    "scheduler.type": ("lr_decay_style", str),
    "scheduler.params.warmup_min_lr": ("min_lr", float),
    "scheduler.params.warmup_max_lr": ("lr", float),
    "scheduler.params.warmup_num_steps": ("lr_warmup_iters", int),
    "scheduler.params.warmup_type": ("lr_warmup_type", str),
    "scheduler.params.total_num_steps": ("lr_decay_iters", int),
}
_FP16_FLAGS: dict[str, tuple[str, type]] = {
    "fp16.loss_scale_window": ("loss_scale_window", int),
    "fp16.hysteresis": ("hysteresis", int),
    "fp16.consecutive_hysteresis": ("consecutive_hysteresis", bool),
    "fp16.min_loss_scale": ("min_loss_scale", float),
}
# What DeepSpeed assumes where a section is there but its key is not.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "optimizer.params.weight_decay": {"weight_decay": 0.0},
    "scheduler.params.warmup_num_steps": {"lr_warmup_iters": 1000},
}
_DEFAULT_RATE, _TORCH_ADAMW_DECAY = 1e-3, 0.01
# Keys that are in order with just this value, as it is how we work anyway.
_AS_WE_DO = {
    "optimizer.params.adam_w_mode": True,
    "optimizer.params.bias_correction": True,
    "optimizer.params.amsgrad": False,
    "data_types.grad_accum_dtype": "fp32",
    "prescale_gradients": False,
    "fp16.auto_cast": False,
    "fp16.fp16_master_weights_and_grads": False,
    "zero_optimization.offload_optimizer.ratio": 1.0,
}
# These tune DeepSpeed's ZeRO, and reach it under --deepspeed.
_ZERO_TUNING = (
    *("contiguous_gradients", "overlap_comm", "reduce_scatter", "reduce_bucket_size"),
    *("allgather_bucket_size", "allgather_partitions"),
)
_OFFLOAD = ("offload_optimizer", "offload_param")
# Keys that cannot change the result, by their beginning.
_HARMLESS = (
    *("steps_per_print", "wall_clock_breakdown", "memory_breakdown", "dump_state", "flops_profiler.", "comms_logger."),
    *("tensorboard.", "wandb.", "csv_monitor.", "checkpoint.", "activation_checkpointing.", "zero_allow_untested"),
    *("zero_force_ds_cpu_optimizer", "fp16.", "zero_optimization.stage3_"),
    *(f"zero_optimization.{key}" for key in (*_ZERO_TUNING, *_OFFLOAD, "sub_group_size", "round_robin_gradients")),
)


def with_deepspeed_json(given: Mapping[str, Any], replicas: int | None, notices: list[str]) -> dict[str, Any]:
    """Adds the values of the file that --deepspeed-config names. `replicas` is None if DP is still open."""
    merge = _Merge(given, notices)
    for key, (name, kind) in _FLAGS.items():
        merge.set(name, merge.take(key, kind), key)
    _read_batch(merge, replicas)
    _read_precision(merge)
    _read_optimizer(merge)
    _read_offload(merge)
    for key, wanted in _AS_WE_DO.items():
        value = merge.take(key, type(wanted))
        require(value in (None, wanted), f"{merge.path} sets {key} to {value}, but only {wanted} is supported.")
    passed_on = tuple(f"zero_optimization.{key}" for key in (*_ZERO_TUNING, *_OFFLOAD) if given.get("deepspeed"))
    left = [key for key, value in merge.unread.items() if value != "auto" and not key.startswith(passed_on)]
    is_off = {key: merge.unread.get(key.rpartition(".")[0] + ".enabled") is False for key in left}
    if refused := [key for key in left if not (key.startswith(_HARMLESS) or is_off[key])]:
        raise UserError(f"{merge.path} sets {', '.join(refused)}, which this library cannot honour. Remove that.")
    if left:
        notices.append(f"These keys of {merge.path} have no effect here, and never change a result: {', '.join(left)}.")
    zero = merge.stored.get("zero_optimization") or {}
    tuning = {key: zero[key] for key in (*_ZERO_TUNING, *_OFFLOAD) if zero.get(key, "auto") != "auto"}
    return merge.flags | {"deepspeed_tuning": tuning}


def zero_section(layout: LayoutConfig) -> dict[str, Any]:
    """Returns DeepSpeed's zero_optimization section for this layout."""
    section = dict(layout.deepspeed_tuning)
    if layout.offload and not set(_OFFLOAD) & set(section):
        offloaded = _OFFLOAD if layout.zero_stage == 3 else ("offload_optimizer",)
        section |= {key: {"device": "cpu", "pin_memory": True} for key in offloaded}
    return section | {"stage": layout.zero_stage}


class _Merge:
    def __init__(self, given: Mapping[str, Any], notices: list[str]) -> None:
        self.flags, self.notices, self.path = dict(given), notices, given["deepspeed_config"]
        self.stored = _read_file(self.path)
        self.unread = dict(_flattened(self.stored))
        self.keys = set(self.unread)

    def take(self, key: str, kind: type) -> Any:
        """Returns a key's value and marks it as read. Returns None if it is missing or "auto"."""
        value = self.unread.pop(key, "auto")
        if value == "auto":
            return None
        is_number = type(value) in (int, float) and (kind is float or (kind is int and float(value).is_integer()))
        require(is_number or type(value) is kind, f"{self.path} sets {key} to {value!r}, which is no {kind.__name__}.")
        return kind(value)

    def set(self, name: str, value: Any, key: str) -> None:
        if value is not None:
            theirs = self.flags.setdefault(name, value)
            flag = f"--{theirs}" if name == "precision" else f"{flag_name(name)} {theirs}"
            require(
                theirs is value or theirs == value,
                f"{key} in {self.path} gives {value}, which contradicts {flag}. Change one.",
            )


def _read_batch(merge: _Merge, replicas: int | None) -> None:
    flags, key = merge.flags, "gradient_accumulation_steps"
    accumulation = merge.take(key, int)
    require(accumulation is None or accumulation > 0, f"{merge.path} sets {key} to {accumulation}, which is below 1.")
    gives_a_size = {"train_batch_size", "train_micro_batch_size_per_gpu"} & merge.keys
    if flags.get("layout") == "auto":
        if accumulation:
            merge.notices.append(f"{key} in {merge.path} has no effect, as --layout auto follows the global batch.")
        return
    if key not in merge.keys and gives_a_size and not {"micro_batch_size", "global_batch_size"} <= set(flags):
        accumulation = 1
        if replicas and "global_batch_size" in flags:  # which then need not divide by DP
            flags["micro_batch_size"] = math.ceil(flags["global_batch_size"] / replicas)
            return
    if replicas is None:
        flags["accumulation_steps"] = accumulation
    elif accumulation:
        flags.setdefault("micro_batch_size", max(1, flags.get("global_batch_size", 0) // (accumulation * replicas)))
        total = flags["micro_batch_size"] * accumulation * replicas
        merge.set("global_batch_size", total, f"micro-batch {flags['micro_batch_size']} x DP {replicas} x {key}")


def _read_precision(merge: _Merge) -> None:
    flags = merge.flags
    is_automatic = "auto" in (merge.unread.get(f"{section}.enabled") for section in ("fp16", "bf16", "bfloat16"))
    for section, precision in (("fp16", "fp16"), ("bf16", "bf16"), ("bfloat16", "bf16")):
        enabled = merge.take(f"{section}.enabled", bool)
        merge.set("precision", precision if enabled else None, f"{section}.enabled")
        is_denied = enabled is False and flags.get("precision") == precision
        require(not is_denied, f"{section}.enabled in {merge.path} is false, which contradicts --{precision}.")
    sent_as = merge.take(key := "communication_data_type", str)
    require(sent_as in (None, "fp32", "bf16"), f"{merge.path} sets {key} to {sent_as}. Use fp32 or bf16.")
    if sent_as == "bf16" or flags.get("grad_reduce_in_bf16"):
        merge.set("grad_reduce_in_bf16", None if sent_as is None else sent_as == "bf16", key)
    if not is_automatic:
        flags.setdefault("precision", "fp32")
    if flags.get("precision") != "fp16":
        return
    fixed, power = merge.take("fp16.loss_scale", float), merge.take("fp16.initial_scale_power", int)
    if (fixed, power) != (None, None) and flags.pop("loss_scale", fixed) != fixed:
        merge.notices.append(f"--loss-scale has no effect, as {merge.path} sets the loss scaling.")
    merge.set("loss_scale", fixed or None, "fp16.loss_scale")
    merge.set("initial_loss_scale", None if power is None else 2.0**power, "fp16.initial_scale_power")
    for key, (name, kind) in _FP16_FLAGS.items():
        merge.set(name, merge.take(key, kind), key)


def _read_optimizer(merge: _Merge) -> None:
    kind, has_scheduler = merge.take("optimizer.type", str), "scheduler.type" in merge.keys
    is_adam = kind is None or kind.lower() in ("adam", "adamw", "fusedadam")
    require(is_adam, f"{merge.path} sets optimizer.type to {kind}, but only Adam and AdamW are supported.")
    if merge.flags.get("optimizer") != "adam8bit":  # which is AdamW too
        merge.set("optimizer", kind and "adam", "optimizer.type")
    if betas := merge.take("optimizer.params.betas", list):
        is_pair = len(betas) == 2 and all(type(beta) in (int, float) for beta in betas)
        require(is_pair, f"{merge.path} sets optimizer.params.betas to {betas}, which is not two numbers.")
        for name, beta in zip(("adam_beta1", "adam_beta2"), betas, strict=True):
            merge.set(name, float(beta), "optimizer.params.betas")
    if merge.take("optimizer.params.torch_adam", bool) and "optimizer.params.weight_decay" not in merge.keys:
        merge.flags.setdefault("weight_decay", _TORCH_ADAMW_DECAY)
    for key, defaults in _DEFAULTS.items():
        if key not in merge.keys and f"{key.partition('.')[0]}.type" in merge.keys:
            merge.flags = defaults | merge.flags
    style = merge.flags.get("lr_decay_style")
    _read_rate(merge, style if has_scheduler else None)
    is_known = not has_scheduler or style in ("WarmupLR", "WarmupDecayLR")
    require(
        is_known, f"{merge.path} sets scheduler.type to {style}, but only WarmupLR and WarmupDecayLR are supported."
    )


def _read_rate(merge: _Merge, scheduler: str | None) -> None:
    """Sets --lr. Without warmup_max_lr, WarmupLR rises to the optimizer's rate, but WarmupDecayLR to a fixed one."""
    key, names_peak = "optimizer.params.lr", "scheduler.params.warmup_max_lr" in merge.keys
    lr = merge.take(key, float)
    if not names_peak and scheduler != "WarmupDecayLR":
        merge.set("lr", lr, key)
    if not names_peak and (scheduler == "WarmupDecayLR" or ("optimizer.type" in merge.keys and key not in merge.keys)):
        merge.flags.setdefault("lr", _DEFAULT_RATE)
    if lr is not None and merge.flags.setdefault("lr", lr) != lr:
        peak = merge.flags["lr"]
        merge.notices.append(f"{key} in {merge.path} has no effect, as the scheduler's peak is {peak:g}.")


def _read_file(path: str) -> dict[str, Any]:
    """Reads the file as DeepSpeed does: as Hjson, with comments and trailing commas, but no repeated key."""
    import hjson  # here, so that a job without such a file runs without it

    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        for key, count in Counter(key for key, _ in pairs).items():
            require(count == 1, f"{path} sets {key} twice. Remove one.")
        return dict(pairs)

    settings = read_json(Path(path), parse=partial(hjson.loads, object_pairs_hook=without_repeats))
    require(settings or "{" in read_text(Path(path)), f"{path} is empty.")  # Hjson takes that for {}
    return settings


def _read_offload(merge: _Merge) -> None:
    devices = {key: merge.take(key, str) for key in (f"zero_optimization.{part}.device" for part in _OFFLOAD)}
    for key, device in devices.items():
        require(device in (None, "none", "cpu"), f"{merge.path} sets {key} to {device}, but only cpu is supported.")
    if named := [key for key, device in devices.items() if device]:
        merge.set("offload", "cpu" in devices.values(), named[0])
    merge.set("offload", merge.take("zero_optimization.cpu_offload", bool) or None, "zero_optimization.cpu_offload")


def _flattened(section: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in section.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{key}.")
        elif value is not None:
            yield prefix + key, value
