"""What a run starts from, when it saves, and when it stops early."""

import re
from dataclasses import dataclass
from pathlib import Path

from megatron_lite.config.options import OptionGroup, flag_name, option
from megatron_lite.utils.errors import require

# These say when to save and what to keep, and so need --save.
SAVING_OPTIONS = (
    *("save_interval", "save_interval_epochs", "save_interval_minutes", "save_milestone_interval"),
    *("save_total_limit", "metric_for_best_model"),
)
_METRIC_ALIASES = {"lm_loss": "valid_loss", "eval_loss": "valid_loss", "val_loss": "valid_loss", "loss": "train_loss"}


@dataclass(frozen=True, kw_only=True)
class CheckpointConfig(OptionGroup):
    """Loading and saving."""

    load: str | None = option(
        None,
        "A checkpoint, a Hugging Face folder or a hub model to start from, unless --save holds a checkpoint.",
        is_local=True,
    )
    finetune: bool = option(False, "Take only the weights from --load, and start at step 0.")
    pretrained_checkpoint: str | None = option(
        None, "Weights to start from if --save and --load hold no checkpoint.", is_local=True
    )
    exit_on_missing_checkpoint: bool = option(
        False, "Fail, and do not start from random weights, if nothing is stored."
    )
    save: str | None = option(
        None, "Save to this folder, and resume from its newest checkpoint if it has one.", is_local=True
    )
    save_interval: int | None = option(None, "Save every this many steps. A run also saves when it ends.", at_least=1)
    save_interval_epochs: float | None = option(None, "Save every this many epochs, which may be a fraction.", above=0)
    save_interval_minutes: float | None = option(
        None, "Also save this many minutes after the last save, once that one has been written.", above=0
    )
    save_milestone_interval: int | None = option(
        None,
        "Every this many steps, save a checkpoint that is never pruned and does not count towards --save-total-limit.",
        at_least=1,
    )
    save_optim: bool = option(True, "Save the optimizer's moments too. Without them a resume is not exact.")
    load_optim: bool = option(
        True, "On resume, restore the optimizer and the learning-rate schedule. Without this, both start anew."
    )
    save_total_limit: int = option(0, "Keep this many checkpoints, and delete the others. 0 or less keeps all.")
    metric_for_best_model: str | None = option(
        None,
        "Keep the newest checkpoint and the best by this score: valid_loss (or 'lm loss'), train_loss, rouge1, ...",
    )
    async_save: bool = option(True, "Write in the background, from a copy of the state in host memory.")
    override_lr_scheduler: bool = option(
        False, "On resume, follow the flags' learning-rate schedule.", aliases=("override_opt_param_scheduler",)
    )
    use_checkpoint_lr_scheduler: bool = option(
        False, "On resume, follow the checkpoint's schedule.", aliases=("use_checkpoint_opt_param_scheduler",)
    )

    mutually_exclusive = (("save_interval", "save_interval_epochs"),)

    def check(self) -> None:
        require(self.save != "", "--save is empty. Give a folder.")
        for name in SAVING_OPTIONS:
            require(self.save or not getattr(self, name), f"{flag_name(name)} needs a folder. Add --save FOLDER.")
        require(self.load is not None or not self.finetune, "--finetune needs weights to start from. Add --load.")
        require(
            not (self.override_lr_scheduler and self.use_checkpoint_lr_scheduler),
            "--override-lr-scheduler and --use-checkpoint-lr-scheduler contradict each other. Give one.",
        )

    def is_milestone(self, step: int) -> bool:
        return self.save_milestone_interval is not None and step % self.save_milestone_interval == 0

    def saves_at(self, step: int) -> bool:
        return self.is_milestone(step) or (self.save_interval is not None and step % self.save_interval == 0)

    @property
    def save_folder(self) -> Path | None:
        return Path(self.save).expanduser() if self.save else None

    @property
    def best_metric(self) -> str | None:
        name = self.metric_for_best_model and self.metric_for_best_model.replace(" ", "_")
        return name and _METRIC_ALIASES.get(name, name)


@dataclass(frozen=True, kw_only=True)
class ControlConfig(OptionGroup):
    """Stopping early (each saves first, as do SIGTERM, SIGUSR1 and Ctrl-C) and skipping."""

    exit_interval: int | None = option(None, "Exit after any step that is a multiple of this.", at_least=1)
    phase_transition_iterations: tuple[str, ...] = option(
        (), "Exit after each of these steps, so that the next launch can name another mix. See also --data-schedule."
    )
    exit_duration_in_mins: float | None = option(
        None, "Exit once this many minutes have passed since the start.", above=0
    )
    kill_switch_path: str | None = option(
        None, "Exit when this file appears, and do not start while it exists.", is_local=True
    )
    skip_train_iteration_range: tuple[str, ...] = option(
        (), "Pass over the batches of these steps without an update. Each entry is N or FIRST-LAST."
    )
    skip_outlier_sigmas: float | None = option(
        None,
        "Skip the update of a step whose loss or gradient norm is this many standard deviations above the recent "
        "mean. OLMo-core uses 6.",
        at_least=1,
    )
    skip_outlier_window: int = option(
        128,
        "The number of recent steps that --skip-outlier-sigmas compares with. Skipping starts once half as many have "
        "run.",
        at_least=4,
    )

    def check(self) -> None:
        self.skipped_steps()
        require(
            self.skip_outlier_sigmas or self.skip_outlier_window == ControlConfig.skip_outlier_window,
            "--skip-outlier-window needs --skip-outlier-sigmas, which turns the skipping on.",
        )
        self.phase_ends()

    def phase_ends(self) -> list[int]:
        words = " ".join(self.phase_transition_iterations).replace(",", " ").split()
        require(
            all(re.fullmatch(r"[1-9]\d{0,17}", word) for word in words),
            f"--phase-transition-iterations is '{' '.join(words)}'. Give steps from 1, as in 9000,9500.",
        )
        return list(map(int, words))

    def skipped_steps(self) -> list[range]:
        ranges = []
        for text in " ".join(self.skip_train_iteration_range).replace(",", " ").split():
            match = re.fullmatch(r"(\d+)(?:-(\d+))?", text)
            first, last = (int(match[1]), int(match[2] or match[1])) if match else (0, 0)
            require(
                1 <= first <= last,
                f"--skip-train-iteration-range has '{text}'. Give steps from 1, as N or FIRST-LAST, as in 120-125.",
            )
            ranges.append(range(first, last + 1))
        return ranges
