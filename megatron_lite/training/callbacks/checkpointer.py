"""Saves a run when that is due, with all that a resume needs beside the tensors."""

import time
from collections.abc import Mapping
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from megatron_lite.checkpoint.run_folder import saved_steps, step_folder
from megatron_lite.checkpoint.saver import Saver
from megatron_lite.distributed.mesh import World
from megatron_lite.distributed.trace import traced
from megatron_lite.sharding.parameters import Slice
from megatron_lite.training.callbacks.callback import Callback, Row
from megatron_lite.training.job import Job
from megatron_lite.utils.errors import require

if TYPE_CHECKING:
    from megatron_lite.training.trainer import Trainer

_IS_DUE, _IS_SAVING = "a save is due", "a save is in flight"


class Checkpointer(Callback):
    """Saves each step that is due, before its evaluation, so that a failure there cannot lose it."""

    def __init__(self, job: Job, world: World) -> None:
        self._job, self._world = job, world
        self.saver = Saver(job.settings.checkpoint, world, job.record, job.tokenizer_files)
        self.saved_step = job.load_plan.train_state.step if job.load_plan.from_save_dir else None
        self._unannounced_step: int | None = None
        self._has_learnt_since_save = False
        self._saved_at = time.monotonic()
        self._is_due_by_clock = False
        self._state_is_ready: torch.cuda.Event | None = None

    def require_unchanged_folder(self) -> None:
        newest = max(saved_steps(self.saver.run), default=None)
        require(newest == self.saved_step, f"Another job saved to {self.saver.run} just now. Launch this one again.")

    def on_train_start(self, trainer: "Trainer") -> None:
        self.saver.prepare(self._pieces(trainer))
        self._saved_at = time.monotonic()
        self.note_update(has_learnt=False)
        if not self._job.steps:
            self.save(trainer)

    def note_update(self, has_learnt: bool) -> None:
        """Marks the point at which the device's state is that of a whole step."""
        self._has_learnt_since_save |= has_learnt
        if self._world.device.type == "cuda":
            self._state_is_ready = torch.cuda.current_stream().record_event()

    def clock_flags(self) -> dict[str, float]:
        """Returns numbers whose maxima over all ranks decide whether --save-interval-minutes saves this step."""
        minutes = self._job.settings.checkpoint.save_interval_minutes
        if minutes is None:
            return {}
        return {_IS_DUE: time.monotonic() - self._saved_at > 60 * minutes, _IS_SAVING: self.saver.is_saving}

    def review(self, maxima: Mapping[str, float]) -> None:
        self._is_due_by_clock = bool(maxima.get(_IS_DUE)) and not maxima[_IS_SAVING]

    def is_due(self, trainer: "Trainer", step: int) -> bool:
        is_last = bool(trainer.stop_reason) or step == self._job.steps
        return is_last or self._is_due_by_clock or self._job.settings.checkpoint.saves_at(step)

    def on_step_end(self, trainer: "Trainer", row: Row) -> None:
        step = trainer.state.step
        is_due, self._is_due_by_clock = self.is_due(trainer, step), False
        with trainer.watchdog.lock:
            if is_due or not self.saver.is_saving:
                self.saver.wait()
        self._announce(trainer)
        if is_due:
            self.save(trainer)

    def on_eval_end(self, trainer: "Trainer", scores: Row) -> None:
        with trainer.watchdog.lock:
            if self.saved_step == trainer.state.step:
                self.saver.add_scores(trainer.state.step, scores)

    def finish(self, trainer: "Trainer") -> None:
        """Waits until every rank's save in flight has ended."""
        with trainer.watchdog.lock:
            self.saver.wait()
        self._world.group.barrier()
        self._announce(trainer)

    def save(self, trainer: "Trainer") -> None:
        """Starts saving the current step, unless it has been. It needs no collective."""
        job, step = self._job, trainer.state.step
        with trainer.watchdog.lock:
            if self.saved_step == step:
                return
            state = {
                "progress": trainer.state.to_stored(),
                "schedule": job.schedule.to_stored(),
                "loss_scale": trainer.loss_scale.to_stored() if trainer.loss_scale else None,
                "recent_steps": trainer.outliers.recent.to_stored(),
                "unlogged_steps": trainer.step_logger.to_stored(),
                "settings": job.noted_settings,
                "reference": job.reference and job.reference.origin,
                "teacher": job.teacher_fingerprint,
                "example_mix": job.example_mix and job.example_mix.to_stored(),
                "data": job.data_identity,
                "mixes": job.mix_history.to_stored() if job.mix_history else None,
                "evaluation_data": job.evaluation_fingerprint,
                "batch_sizes": [stage.to_stored() for stage in job.load_plan.batch_stages(job.batch_sizes)],
                "scores": dict(trainer.scores),
                "due_splits": trainer.evaluator.due_splits(step),
                "milestone": job.settings.checkpoint.is_milestone(step),
                "has_learnt": trainer.has_learnt,
                "prunes": self._has_learnt_since_save,
                "wandb_id": trainer.metric_writers.wandb_id,
                "goodput": trainer.goodput.to_stored(),
            }
            self.saved_step = self._unannounced_step = step
            self._has_learnt_since_save, self._saved_at = False, time.monotonic()
            with traced("save"):
                self.saver.save(step, self._pieces(trainer), state)

    def save_beside_the_step(self, trainer: "Trainer") -> None:
        """Saves on a stream of its own, as the step's stream may be waiting for a collective that never ends."""
        if self._state_is_ready is None:
            self.save(trainer)
            return
        stream = torch.cuda.Stream()
        stream.wait_event(self._state_is_ready)
        with torch.cuda.stream(stream):
            self.save(trainer)

    def _pieces(self, trainer: "Trainer") -> list[tuple[str, Slice, Tensor]]:
        with_optimizer = self._job.settings.checkpoint.save_optim
        return trainer.engine.zero.checkpoint_pieces(with_optimizer, with_frozen=self._job.lora is None)

    def _announce(self, trainer: "Trainer") -> None:
        if self._unannounced_step is not None and not self.saver.is_saving:
            folder = step_folder(self.saver.run, self._unannounced_step)
            self._unannounced_step = None
            if self._world.rank == 0:
                trainer.call("on_save", folder)
