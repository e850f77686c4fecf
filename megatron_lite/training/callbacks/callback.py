"""The interface of callbacks."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from megatron_lite.training.trainer import Trainer

Row = Mapping[str, float]  # of the metrics file


class Callback:
    """Every rank has a copy of each callback, and calls its methods at the same points of the run."""

    def on_train_start(self, trainer: "Trainer") -> None:
        """Runs once the weights are loaded, also when a run resumes."""

    def on_step_start(self, trainer: "Trainer") -> None:
        """Runs before the step that follows `trainer.state.step`."""

    def on_step_end(self, trainer: "Trainer", row: Row) -> None:
        """Runs after every step's update, with that step's figures."""

    def on_eval_end(self, trainer: "Trainer", scores: Row) -> None:
        """Runs after an evaluation, with those of its scores that are finite."""

    def on_log(self, trainer: "Trainer", row: Row) -> None:
        """Runs for each row that goes to the metrics file."""

    def on_save(self, trainer: "Trainer", folder: Path) -> None:
        """Runs on rank 0 alone, once a checkpoint is whole on the disk."""

    def on_train_end(self, trainer: "Trainer") -> None:
        """Runs after the last step of this launch, its save and its evaluation."""
