"""Decides what a run starts from: a checkpoint in --save, the model of --load, or random weights."""

import hashlib
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from megatron_lite.checkpoint.loading import open_model
from megatron_lite.checkpoint.megatron.reader import find_megatron_step
from megatron_lite.checkpoint.run_folder import read_scores, saved_steps
from megatron_lite.checkpoint.stored_model import StoredModel
from megatron_lite.config.checkpoint import CheckpointConfig
from megatron_lite.config.preferences import SFT
from megatron_lite.config.run import BatchSizes, RunConfig
from megatron_lite.config.settings import AnyTraining, FinetuneSettings, TrainingSettings
from megatron_lite.data.pretrain.mix_history import MixHistory
from megatron_lite.training.goodput import Goodput
from megatron_lite.training.state import BatchStage, TrainState
from megatron_lite.utils.errors import require

# What Megatron-LM, DeepSpeed, transformers, torchtitan, Lightning and NeMo leave in a run's folder.
_FOREIGN_CHECKPOINT = re.compile(
    r"latest|latest_checkpointed_iteration\.txt|release|\.metadata|(iter|global_step|step|checkpoint|epoch)[-_=]?\d+"
    r"|(mp_rank|layer|zero_pp_rank)_\d.*"
    r"|.*\.(ckpt|distcp|nemo)|(ckpt|checkpoint|model|pytorch_model).*\.(pt|pth|bin|safetensors)"
)


@dataclass(frozen=True)
class LoadPlan:
    """The stored model or checkpoint that a run starts from. With nothing stored, the weights are random."""

    stored: StoredModel | None = None
    name: str = ""  # as the user gave it
    resumes: bool = False  # everything is restored, not just the weights
    from_save_dir: bool = False  # it lies in --save
    notices: tuple[str, ...] = ()

    @staticmethod
    def find(
        config: CheckpointConfig, run: RunConfig, open_stored: Callable[[str, str], StoredModel] = open_model
    ) -> "LoadPlan":
        """Applies the loading rules. `open_stored` takes a name and the flag that gave it."""
        save = config.save_folder
        if save and saved_steps(save):
            stored = open_stored(str(save), "--save")
            notices = _unused_load_notices(config.load, save, stored)
            return LoadPlan(stored, str(save), resumes=True, from_save_dir=True, notices=notices)
        if save:
            _require_free(save, config)
        if config.load is not None and not _may_be_empty(Path(config.load).expanduser(), config):
            stored = open_stored(config.load, "--load")
            takes_weights_only = config.finetune or run.train_iters == 0  # without steps there is no run to continue
            return LoadPlan(stored, config.load, resumes=stored.state is not None and not takes_weights_only)
        if config.pretrained_checkpoint is not None:
            name = config.pretrained_checkpoint
            return LoadPlan(open_stored(name, "--pretrained-checkpoint"), name)
        require(
            not config.exit_on_missing_checkpoint,
            "Neither --load nor --save holds a checkpoint, and --exit-on-missing-checkpoint forbids random weights.",
        )
        return LoadPlan()

    @property
    def train_state(self) -> TrainState:
        if self.stored is None or self.state is None:
            return TrainState()
        state = TrainState.from_stored(self.state["progress"])
        return state if self.stored.optimizer_state_names else replace(state, updates=0)  # their bias correction is new

    @property
    def mix_history(self) -> MixHistory | None:
        stored = (self.state or {}).get("mixes")
        return MixHistory.from_stored(stored) if stored else None

    def batch_stages(self, sizes: BatchSizes) -> list[BatchStage]:
        """Returns the batch sizes of the run's steps, as far as they are recorded, with `sizes` from here on."""
        state = self.train_state
        stored = map(BatchStage.from_stored, (self.state or {}).get("batch_sizes", ()))
        stages = [stage for stage in stored if stage.step < state.step]
        if stages and stages[-1].sizes == sizes:
            return stages
        return [*stages, BatchStage(state.step, state.consumed_samples, sizes.full, sizes.earlier)]

    @property
    def has_learnt(self) -> bool:
        return bool(self.state and self.state.get("has_learnt", self.state["progress"]["updates"]))

    @property
    def unevaluated_splits(self) -> list[str]:
        """Returns the splits that were due at the checkpoint's step, if the run ended before it had their scores."""
        if not (self.from_save_dir and self.stored and self.state) or read_scores(self.stored.folder) is not None:
            return []
        return self.state.get("due_splits", [])

    @property
    def goodput(self) -> Goodput:
        """Returns the record with this launch counted. It starts anew in a new --save."""
        stored = Goodput.from_stored(self.state.get("goodput", {})) if self.from_save_dir and self.state else Goodput()
        return replace(stored, launches=stored.launches + 1)

    @property
    def wandb_id(self) -> str | None:
        if not (self.from_save_dir and self.stored and self.state):
            return None
        by_path = hashlib.sha256(bytes(self.stored.folder.parent.resolve())).hexdigest()[:12]  # as release 0.1.0 had it
        return self.state.get("wandb_id", by_path)

    @property
    def state(self) -> Mapping[str, Any] | None:
        return self.stored.state if self.stored and self.resumes else None


def as_eval_only(settings: AnyTraining, may_save: bool = True) -> AnyTraining:
    """Makes --train-iters 0 evaluate a run that --save holds, and leave it as it is.

    If --save holds none and the job `may_save`, it is left to save its first weights there.
    """
    checkpoint, save = settings.checkpoint, settings.checkpoint.save_folder
    if settings.run.train_iters != 0 or save is None:
        return settings
    if saved_steps(save):
        model = replace(settings.model, keep_tokens=None)  # the run has settled that, and its adapters
        settings = replace(settings, checkpoint=CheckpointConfig(load=str(save)), model=model, lora={})
    elif not may_save:
        sources = {name: getattr(checkpoint, name) for name in ("load", "finetune", "pretrained_checkpoint")}
        settings = replace(settings, checkpoint=CheckpointConfig(**sources))
    else:
        return settings
    return replace(settings, explicit=settings.explicit - {"save_optim", "async_save"})


def weights_only_if_other_objective(plan: LoadPlan, settings: TrainingSettings) -> LoadPlan:
    """Takes only the weights of a run with another objective, whose steps and optimizer mean nothing to this one."""
    if not plan.state:
        return plan
    before, is_finetuning = plan.state.get("settings", {}).get("objective", SFT), isinstance(settings, FinetuneSettings)
    if is_finetuning and "sequence length" in plan.state["data"]:
        kind = "a pretraining run"
    elif before == settings.preferences.objective:
        return plan
    else:
        kind = f"a run with --objective {before}" if is_finetuning else f"a run of finetune.py with the loss {before}"
    require(not plan.from_save_dir, f"--save {plan.name} holds {kind}. Give it as --load, with a new --save.")
    notice = f"{plan.name} is {kind}, so only its weights are taken, as with --finetune."
    return replace(plan, resumes=False, notices=(*plan.notices, notice))


def _may_be_empty(load: Path, config: CheckpointConfig) -> bool:
    """Returns whether --load holds nothing, and is allowed to."""
    if config.save_folder and load.resolve() == config.save_folder.resolve():
        return find_megatron_step(load) is None
    is_hub_name = not load.is_absolute() and len(load.parts) == 2 and not load.parent.exists()
    return config.pretrained_checkpoint is not None and not (is_hub_name or (load.is_dir() and os.listdir(load)))


def _unused_load_notices(load: str | None, save: Path, stored: StoredModel) -> tuple[str, ...]:
    read = [save, stored.base.folder] if stored.base else [save]
    if load is None or Path(load).expanduser().resolve() in [folder.resolve() for folder in read]:
        return ()
    if stored.record.adapter and load == stored.record.adapter["base"]:  # a hub name
        return ()
    return (f"--load {load} is not read, as --save holds a run to resume. To start from it, give a new --save.",)


def _require_free(save: Path, config: CheckpointConfig) -> None:
    """Refuses a --save that has no checkpoint of ours, but holds a model or another trainer's checkpoints."""
    names = sorted(os.listdir(save)) if save.is_dir() else []
    require(
        not {"index.json", "config.json", "adapter_config.json"} & set(names),
        f"--save {save} holds a model, not a run's checkpoints. Give it as --load, with a new --save.",
    )
    if config.load is not None and not _may_be_empty(Path(config.load).expanduser(), config):
        return
    foreign = [name for name in names if _FOREIGN_CHECKPOINT.fullmatch(name)]
    require(
        not foreign,
        f"--save {save} holds {', '.join(foreign[:3])}: checkpoints that this run cannot resume from, so it would "
        "start afresh among them. Give a new --save, and a model that can be read as --load.",
    )
