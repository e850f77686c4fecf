"""A PyTorch trace of chosen steps."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from megatron_lite.config.run import OutputConfig
from megatron_lite.console import say, warn
from megatron_lite.distributed.groups import World
from megatron_lite.errors import UserError


class StepProfiler:
    def __init__(self, config: OutputConfig, world: World) -> None:
        self._steps = config.profiled_steps if config.profile and world.rank in config.profile_ranks else range(0)
        folder = Path(config.profile_dir or config.tensorboard_dir or "profiles").expanduser()
        self._path = folder / f"rank-{world.rank}-step-{config.profile_step_start}.pt.trace.json"
        self._profile: torch.profiler.profile | None = None
        try:
            if self._steps:
                folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UserError(f"Cannot write traces to {folder}: {error.strerror}. See --profile-dir.") from None

    @contextmanager
    def step(self, step: int) -> Iterator[None]:
        if step in self._steps and self._profile is None:
            self._profile = torch.profiler.profile(record_shapes=True)
            self._profile.start()
        with torch.profiler.record_function(f"step {step}"):
            yield
        if step + 1 not in self._steps:
            self.finish()

    def finish(self) -> None:
        if self._profile is not None:
            self._profile.stop()
            try:
                self._profile.export_chrome_trace(str(self._path))
                say(f"Wrote {self._path}")
            except (OSError, RuntimeError) as error:
                warn(f"Cannot write the trace {self._path} ({error}). The run goes on.")
            self._profile = None
