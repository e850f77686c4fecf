"""The loading rules: what a run starts from."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from megatron_lite.checkpoint.loading import open_model
from megatron_lite.checkpoint.megatron_reader import find_megatron_step
from megatron_lite.checkpoint.run_folder import saved_steps
from megatron_lite.checkpoint.stored_model import StoredModel
from megatron_lite.config.checkpoint import CheckpointConfig
from megatron_lite.config.run import RunConfig
from megatron_lite.errors import require
from megatron_lite.training.progress import Progress

SAVING_OPTIONS = ("save", "async_save", "metric_for_best")  # how their names begin


@dataclass(frozen=True)
class Start:
    """With nothing stored, the weights are random."""

    stored: StoredModel | None = None
    name: str = ""  # as the user gave it
    resumes: bool = False  # everything is restored, not just the weights
    is_own: bool = False  # it lies in --save

    @staticmethod
    def find(
        config: CheckpointConfig, run: RunConfig, open_stored: Callable[[str, str], StoredModel] = open_model
    ) -> "Start":
        """`open_stored` takes a name and the flag that gave it."""
        save = config.save_folder
        if save and saved_steps(save):
            return Start(open_stored(str(save), "--save"), str(save), resumes=True, is_own=True)
        require(
            not (save and any((save / name).exists() for name in ("index.json", "config.json"))),
            f"--save {save} holds a model, not a run's checkpoints. Give it as --load, with a new --save.",
        )
        if config.load is not None and not _may_be_empty(Path(config.load).expanduser(), config):
            stored = open_stored(config.load, "--load")
            takes_weights_only = config.finetune or run.train_iters == 0  # without steps there is no run to continue
            return Start(stored, config.load, resumes=stored.state is not None and not takes_weights_only)
        if config.pretrained_checkpoint is not None:
            name = config.pretrained_checkpoint
            return Start(open_stored(name, "--pretrained-checkpoint"), name)
        return Start()

    @property
    def progress(self) -> Progress:
        if self.stored is None or self.state is None:
            return Progress()
        progress = Progress(**self.state["progress"])
        return progress if self.stored.moment_kinds else replace(progress, updates=0)  # their bias correction is new

    @property
    def state(self) -> Mapping[str, Any] | None:
        return self.stored.state if self.stored and self.resumes else None


def sparing_the_run(given: Mapping[str, Any]) -> dict[str, Any]:
    """The flags, changed so that --train-iters 0 evaluates a run that --save holds, and leaves it as it is."""
    save = CheckpointConfig.from_flags(given).save_folder
    if not (given.get("train_iters") == 0 and save and saved_steps(save)):
        return dict(given)
    settled = (*SAVING_OPTIONS, "lora_", "keep_tokens")
    return {name: value for name, value in given.items() if not name.startswith(settled)} | {"load": str(save)}


def _may_be_empty(load: Path, config: CheckpointConfig) -> bool:
    """Whether --load holds nothing, and is allowed to."""
    if config.save_folder and load.resolve() == config.save_folder.resolve():
        return find_megatron_step(load) is None
    is_hub_name = not load.is_absolute() and len(load.parts) == 2 and not load.parent.exists()
    return config.pretrained_checkpoint is not None and not (is_hub_name or (load.is_dir() and os.listdir(load)))
