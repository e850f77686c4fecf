"""The metrics file, TensorBoard and Weights & Biases. One rank writes them all."""

import json
import math
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

from megatron_lite.config.run import OutputConfig
from megatron_lite.training.callbacks.callback import Callback, Row
from megatron_lite.utils.console import warn
from megatron_lite.utils.errors import UserError

if TYPE_CHECKING:
    from megatron_lite.training.trainer import Trainer


class MetricWriters(Callback):
    """Writes each logged row to the outputs.

    One that cannot be opened is an error. One that fails later gets a warning, and the run goes on.
    """

    def __init__(self, config: OutputConfig, is_writer: bool) -> None:
        self._config, self._is_writer = config, is_writer
        switches = {
            "_time_s": config.log_timers_to_tensorboard,
            "batch_size": config.log_batch_size_to_tensorboard,
            "_ppl": config.log_validation_ppl_to_tensorboard,
        }
        self._not_on_board = ("step", *(ending for ending, is_on in switches.items() if not is_on))
        self._metrics: BinaryIO | None = None
        self._wandb: Any = None
        self._board: Any = None
        self._failed: set[str] = set()
        self._is_line_torn = False
        self.wandb_id: str | None = None

    def open(self, wandb_id: str | None) -> None:
        """Opens the outputs. `wandb_id` names the Weights & Biases run to continue."""
        config, self.wandb_id = self._config, wandb_id
        if self._is_writer and config.metrics_file:
            self._metrics = _open_metrics(config.metrics_file)
        if self._is_writer and config.wandb_project:
            self._wandb = _open_wandb(config, os.environ.get("WANDB_RUN_ID") or wandb_id)
            self.wandb_id = self._wandb.id
        if self._is_writer and config.tensorboard_dir:
            self._board = _open_board(config)

    def on_log(self, trainer: "Trainer", row: Row) -> None:
        if self._metrics:
            with self._optional("--metrics-file"):
                self._write_line(self._metrics, row)
        if self._wandb:
            with self._optional("Weights & Biases"):
                self._wandb.log(dict(row))
        if self._board:
            with self._optional("--tensorboard-dir"):
                self._write_scalars(row)

    def close(self) -> None:
        for name, output in (("--metrics-file", self._metrics), ("--tensorboard-dir", self._board)):
            if output:
                with self._optional(name):
                    output.close()
        if self._wandb:
            with self._optional("Weights & Biases"):
                self._wandb.finish()

    def _write_line(self, file: BinaryIO, row: Mapping[str, float]) -> None:
        # JSON has no NaN.
        line = json.dumps({name: value if math.isfinite(value) else None for name, value in row.items()})
        content = (f"\n{line}\n" if self._is_line_torn else f"{line}\n").encode()
        self._is_line_torn = file.write(content) < len(content)
        if self._is_line_torn:
            raise OSError("the disk is full")

    def _write_scalars(self, row: Mapping[str, float]) -> None:
        for name, value in row.items():
            if not name.endswith(self._not_on_board):
                self._board.add_scalar(name, value, row["step"])
        for name in {"loss", "lr", "grad_norm", "loss_scale"} & set(row):
            for unit in ("samples", "tokens"):
                self._board.add_scalar(f"by_{unit}/{name}", row[name], row[f"consumed_{unit}"])

    @contextmanager
    def _optional(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # another library's writer can fail in any way
            if name not in self._failed:
                warn(f"Cannot write to {name} ({error}). The run goes on, and rows will be missing there.")
            self._failed.add(name)


def _open_metrics(name: str) -> BinaryIO:
    path = Path(name).expanduser()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        file = path.open("ab", buffering=0)
        if path.is_file() and path.stat().st_size:
            with path.open("rb") as earlier:
                earlier.seek(-1, 2)
                file.write(b"" if earlier.read() == b"\n" else b"\n")  # a crash can tear the last line
    except OSError as error:
        raise UserError(f"Cannot write to --metrics-file {name}: {error.strerror}.") from None
    return file


def _open_wandb(config: OutputConfig, name: str | None) -> Any:
    import wandb

    try:
        run = wandb.init(
            project=config.wandb_project,
            name=config.wandb_exp_name,
            dir=config.wandb_save_dir,
            id=name,
            resume="allow" if name and not config.wandb_offline else None,
            mode="offline" if config.wandb_offline else None,
        )
    except (wandb.Error, OSError) as error:
        raise UserError(f"Cannot start Weights & Biases: {error} Run `wandb login`, or add --wandb-offline.") from None
    run.define_metric("*", step_metric="step")  # its own step may not repeat, as ours does after a crash
    return run


def _open_board(config: OutputConfig) -> Any:
    from torch.utils.tensorboard import SummaryWriter  # slow to import

    try:
        return SummaryWriter(
            str(Path(config.tensorboard_dir or "").expanduser()), max_queue=config.tensorboard_queue_size, flush_secs=30
        )
    except OSError as error:
        raise UserError(f"Cannot write to --tensorboard-dir {config.tensorboard_dir}: {error.strerror}.") from None
