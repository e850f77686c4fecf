"""Checks a job's optimizer against its model, and against the state in the checkpoint that it resumes."""

from collections.abc import Collection, Mapping

from megatron_lite.checkpoint.stored_model import StoredModel
from megatron_lite.config.lora import LoraConfig
from megatron_lite.config.optimizer import OptimizerConfig
from megatron_lite.config.options import UnusedFlagRule, flag_name
from megatron_lite.config.settings import TrainingSettings
from megatron_lite.layers.lora import add_adapters
from megatron_lite.models.model import Model
from megatron_lite.optim.group_options import GroupOptions, group_options
from megatron_lite.optim.registry import OPTIMIZERS, optimizer_named, uses_apex
from megatron_lite.sharding.freezing import freeze, matching_names
from megatron_lite.utils.errors import require

_START_ANEW = "take only its weights, with --load, --finetune and a new --save."


def trained_tensors(
    model: Model, lora: LoraConfig | None, frozen: Collection[str], config: OptimizerConfig
) -> dict[str, GroupOptions]:
    """Returns the options of each tensor that is trained. Every pattern must match one of them."""
    require(not (lora and frozen), "LoRA freezes the whole model already. Choose its adapters with --lora-targets.")
    blocks = model.unsplit()
    if lora:
        add_adapters(lora, blocks)
    else:
        freeze(blocks, frozen)
    options = group_options([blocks], config, optimizer_named(config.optimizer))
    for name in ("lr_mult", "weight_decay_mult"):
        matching_names(options, config.multipliers(name), flag_name(name), "trained tensor")
    matching_names(options, config.muon_exclude, "--muon-exclude", "trained tensor")
    return options


def require_stored_state(stored: StoredModel, trained: Mapping[str, GroupOptions], config: OptimizerConfig) -> None:
    """Requires that a checkpoint has either no optimizer state, or all that each trained tensor needs."""
    if not stored.optimizer_state_names:
        return
    optimizer = optimizer_named(config.optimizer)
    stored_name = (stored.state or {}).get("settings", {}).get("optimizer", config.optimizer)
    require(
        stored_name in (config.optimizer, *optimizer.continues)
        and stored.optimizer_state_names <= set(optimizer.state_names),
        f"{stored.folder} holds the state of --optimizer {stored_name}. Keep that, or {_START_ANEW}",
    )
    for name, options in trained.items():
        held = {state for state in stored.optimizer_state_names if name in stored.tensors[state].tensors}
        needed = set(optimizer.state_names_of(options.is_whole_matrix))
        require(
            held or not needed,
            f"{stored.folder} has no optimizer state for {name}, as if it was frozen. Keep it so, or {_START_ANEW}",
        )
        require(
            held in (needed, set(optimizer.state_names_of(not options.is_whole_matrix))),
            f"{stored.folder} has no optimizer state for {name} that fits --optimizer {config.optimizer}, only "
            f"{' and '.join(sorted(held))}. Resume from another checkpoint, or {_START_ANEW}",
        )
        require(
            held == needed,
            f"{stored.folder} has {' and '.join(sorted(held))} for {name}, which now needs "
            f"{' and '.join(sorted(needed))}. Keep --muon-exclude as it was, or {_START_ANEW}",
        )


def optimizer_notices(settings: TrainingSettings) -> list[str]:
    name = settings.optimizer.optimizer
    unread = {option for each in OPTIMIZERS.values() for option in each.options} - set(OPTIMIZERS[name].options)
    has_apex_step = uses_apex(OPTIMIZERS[name], settings.compute, settings.layout.offload)
    return settings.unused_flag_notices(
        UnusedFlagRule(True, unread, f"with --optimizer {name}"),
        UnusedFlagRule(not has_apex_step, ["use_apex"], "on this optimizer's update"),
        UnusedFlagRule(not settings.optimizer.weight_decay, ["weight_decay_mult"], "with --weight-decay 0"),
    )
