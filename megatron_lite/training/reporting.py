"""The console, the metrics file and TensorBoard. One rank writes all three."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO

from megatron_lite.config.run import OutputConfig
from megatron_lite.errors import UserError


class Reporter:
    def __init__(self, config: OutputConfig, is_writer: bool) -> None:
        self._is_writer = is_writer
        switches = {
            "_time_s": config.log_timers_to_tensorboard,
            "batch_size": config.log_batch_size_to_tensorboard,
            "_ppl": config.log_validation_ppl_to_tensorboard,
        }
        self._not_on_board = ("step", *(ending for ending, is_on in switches.items() if not is_on))
        self._metrics = _open_metrics(config.metrics_file) if is_writer and config.metrics_file else None
        self._board = _open_board(config) if is_writer and config.tensorboard_dir else None

    def say(self, text: str) -> None:
        if self._is_writer:
            print(text, flush=True)

    def record(self, row: Mapping[str, float]) -> None:
        if self._metrics:
            # JSON has no NaN.
            line = json.dumps({name: value if math.isfinite(value) else None for name, value in row.items()})
            try:
                self._metrics.write(f"{line}\n".encode())
            except OSError as error:
                raise UserError(f"Cannot write to --metrics-file {self._metrics.name}: {error.strerror}.") from None
        if self._board:
            for name, value in row.items():
                if not name.endswith(self._not_on_board):
                    self._board.add_scalar(name, value, row["step"])
            for name in {"loss", "lr", "grad_norm", "loss_scale"} & set(row):
                for unit in ("samples", "tokens"):
                    self._board.add_scalar(f"by_{unit}/{name}", row[name], row[f"consumed_{unit}"])

    def close(self) -> None:
        for output in (self._metrics, self._board):
            if output:
                output.close()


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


def _open_board(config: OutputConfig) -> Any:
    from torch.utils.tensorboard import SummaryWriter  # slow to import

    try:
        return SummaryWriter(
            str(Path(config.tensorboard_dir or "").expanduser()), max_queue=config.tensorboard_queue_size, flush_secs=30
        )
    except OSError as error:
        raise UserError(f"Cannot write to --tensorboard-dir {config.tensorboard_dir}: {error.strerror}.") from None
