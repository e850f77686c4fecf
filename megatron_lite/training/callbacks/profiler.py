"""A PyTorch trace of chosen steps."""

from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from megatron_lite.config.run import OutputConfig
from megatron_lite.distributed.mesh import World
from megatron_lite.training.callbacks.callback import Callback, Row
from megatron_lite.utils.console import say, warn
from megatron_lite.utils.errors import UserError

if TYPE_CHECKING:
    from megatron_lite.training.trainer import Trainer


class Profiler(Callback):
    def __init__(self, config: OutputConfig, world: World) -> None:
        self._steps = config.profiled_steps if config.profile and world.rank in config.profile_ranks else range(0)
        folder = Path(config.profile_dir or config.tensorboard_dir or "profiles").expanduser()
        self._path = folder / f"rank-{world.rank}-step-{config.profile_step_start}.pt.trace.json"
        self._step_label = ExitStack()
        self._profile: torch.profiler.profile | None = None
        try:
            if self._steps:
                folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UserError(f"Cannot write traces to {folder}: {error.strerror}. See --profile-dir.") from None

    def on_step_start(self, trainer: "Trainer") -> None:
        step = trainer.state.step + 1
        if step in self._steps:
            if self._profile is None:
                self._profile = torch.profiler.profile(record_shapes=True)
                self._profile.start()
            self._step_label.enter_context(torch.profiler.record_function(f"step {step}"))

    def on_step_end(self, trainer: "Trainer", row: Row) -> None:
        self._step_label.close()
        if trainer.state.step + 1 not in self._steps:
            self._write_trace()

    def on_train_end(self, trainer: "Trainer") -> None:
        self._write_trace()

    def _write_trace(self) -> None:
        if self._profile is not None:
            self._profile.stop()
            try:
                self._profile.export_chrome_trace(str(self._path))
                say(f"Wrote {self._path}")
            except (OSError, RuntimeError) as error:
                warn(f"Cannot write the trace {self._path} ({error}). The run goes on.")
            self._profile = None
