"""The training loop. Logging, saving and evaluating are callbacks, which it calls after each step."""

import os
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, nullcontext
from typing import Any

from megatron_lite.checkpoint.run_folder import step_folder
from megatron_lite.data.samples import SizedSamples
from megatron_lite.distributed.mesh import World
from megatron_lite.distributed.signals import on_stop_signals
from megatron_lite.distributed.trace import traced
from megatron_lite.training.banner import describe_job
from megatron_lite.training.batches import BatchPrefetcher, HostBatch
from megatron_lite.training.callbacks.callback import Callback, Row
from megatron_lite.training.callbacks.checkpointer import Checkpointer
from megatron_lite.training.callbacks.evaluator import Evaluator
from megatron_lite.training.callbacks.metric_writers import MetricWriters
from megatron_lite.training.callbacks.profiler import Profiler
from megatron_lite.training.callbacks.step_logger import StepLogger
from megatron_lite.training.callbacks.stragglers import StragglerDetector
from megatron_lite.training.engine import StepResult, TrainEngine
from megatron_lite.training.job import Job
from megatron_lite.training.loading import load_job
from megatron_lite.training.non_finite import find_origin
from megatron_lite.training.outliers import OutlierRule
from megatron_lite.training.reference import LOG_PROBS_FILE, log_probs_file, with_reference
from megatron_lite.training.replica_check import ReplicaCheck
from megatron_lite.training.stopping import StopConditions
from megatron_lite.training.watchdog import Watchdog
from megatron_lite.utils.console import say
from megatron_lite.utils.errors import NotFinite, UserError, require

_LAST_WORDS_SECONDS = 5  # a log that takes no more lines must not hold up a stop


def run_job(job: Job, world: World) -> "Trainer | None":
    """Trains on this rank, and returns None if the job had nothing to do. Every rank calls this."""
    if reason := world.group.first_value(job.reason_not_to_run()):
        if world.rank == 0:
            say(reason)
        return None
    trainer = Trainer(job, world)
    trainer.fit()
    return trainer


class Trainer:
    """One rank's run of a job, from its first step to its last or to a stop."""

    engine: TrainEngine
    evaluator: Evaluator

    def __init__(self, job: Job, world: World) -> None:
        self.job, self.world = job, world
        self.state = job.load_plan.train_state
        self.has_learnt = job.load_plan.has_learnt
        self.goodput = job.load_plan.goodput
        self.loss_scale = job.first_loss_scale()
        self.outliers = OutlierRule(job.settings.control, job.load_plan.state)
        self.step_logger = StepLogger(job, world)
        self.scores: dict[str, float] = {}  # of the current step
        self.stop_reason: str | None = None  # once all ranks have agreed on one
        self.watchdog = Watchdog(world, self.state.step, self._save_and_stop)
        self.metric_writers = MetricWriters(job.settings.output, is_writer=world.rank == 0)
        self.checkpointer: Checkpointer | None = None
        self._first_step = self.state.step
        self._stop_conditions = StopConditions(job.settings.control, self.watchdog)
        self._skipped_steps = job.settings.control.skipped_steps()
        self._callbacks: list[Callback] = []

    @property
    def rank(self) -> int:
        return self.world.rank

    def say(self, text: str) -> None:
        """Prints a line once for the whole job."""
        if self.rank == 0:
            say(text)

    def log(self, row: Row) -> None:
        """Writes a row to the metrics file, TensorBoard and W&B, under the current step. Rank 0's values count."""
        self.call("on_log", {"step": self.state.step, **row})

    def request_stop(self) -> None:
        """Makes all ranks save and stop after the next step. It is enough that one rank calls this."""
        self._stop_conditions.is_requested = True

    def call(self, event: str, *arguments: Any) -> None:
        """Calls the method named `event` of every callback."""
        for callback in self._callbacks:
            is_users = any(callback is each for each in self.job.callbacks)
            with self.saving_on_failure("a callback failed") if is_users else nullcontext():
                getattr(callback, event)(self, *arguments)

    @contextmanager
    def saving_on_failure(self, reason: str) -> Iterator[None]:
        """Saves the last step if the enclosed work fails, even on one rank alone. That work must not change weights."""
        try:
            yield
        except Exception:
            if self.checkpointer and self.state.step > self._first_step:
                self.watchdog.stop_other_ranks(reason)
                self.checkpointer.save_beside_the_step(self)
            raise

    def fit(self) -> None:
        with self.watchdog.running(), on_stop_signals(self.watchdog.note_signal):
            with ExitStack() as opened:
                if self.job.settings.checkpoint.save:
                    self.checkpointer = Checkpointer(self.job, self.world)
                    opened.callback(self.checkpointer.saver.close)
                    self.checkpointer.require_unchanged_folder()
                opened.enter_context(closing(self.metric_writers)).open(self.job.load_plan.wandb_id)
                self._set_up()
                try:
                    self._train()
                except Exception:
                    if self.checkpointer and not self.checkpointer.saver.settle():
                        say(f"The save of step {self.checkpointer.saved_step} did not finish.", sys.stderr)
                    raise
            self.world.group.barrier()  # the watchdogs are needed until the last rank has closed its logs
        require(
            self.has_learnt or not self.job.steps,
            f"The run has learnt nothing by step {self.state.step}: each step was skipped, overflowed fp16 at its "
            "loss scale, or had no gradient, as when no token carries loss.",
        )

    def _set_up(self) -> None:
        job, world = self.job, self.world
        self._data = job.open_data()
        self.engine = job.build_engine(world)
        self.say(describe_job(job, self.engine.partition, self._data))
        if (log_probs := load_job(job, self.engine, self.say)) is not None:
            self._data = with_reference(self._data, log_probs)
            if self.checkpointer and self.rank == 0:
                self.checkpointer.saver.state_files[LOG_PROBS_FILE] = log_probs_file(log_probs)
        self._replica_check = ReplicaCheck(self.engine, job.settings.health.replica_check_interval)
        self._batches = BatchPrefetcher(self._data.train, job.settings.run.micro_batch_size, self.engine.mesh)
        self.evaluator = Evaluator(job, self._data, self.engine)
        self._stragglers = StragglerDetector(self.engine.mesh, job.settings.health.straggler_threshold)
        self._callbacks = [
            Profiler(job.settings.output, world),
            self._stragglers,
            self.step_logger,
            self.metric_writers,
            *job.callbacks,
            *([self.checkpointer] if self.checkpointer else []),
            self.evaluator,
        ]

    def _train(self) -> None:
        self.call("on_train_start")
        while self.state.step < self.job.steps and not self.stop_reason:
            self.world.waits.step = self.state.step + 1
            self.call("on_step_start")
            self.call("on_step_end", self._step())
        self.engine.zero.wait()
        if self.checkpointer:
            self.checkpointer.finish(self)
        self.call("on_train_end")
        self._say_how_it_ended(self.stop_reason)

    def _step(self) -> Row:
        """Trains on the next batch, and returns the step's figures."""
        step, indices = self.state.step + 1, self._sample_indices(self.state.consumed_samples)
        tokens, lr = self._count_tokens(indices), self.job.schedule.rate(self.state.updated_samples)
        if any(step in steps for steps in self._skipped_steps):
            self._advance(None, lr, len(indices), tokens)
            self.stop_reason = self._stop_conditions.reason_to_stop(step, {})
            return {"step": step, "skipped": 1, "lr": lr, **self._consumed()}

        loss_scale = self.loss_scale.scale if self.loss_scale else None
        started = time.perf_counter()
        with traced("read data"), self.saving_on_failure("its data could not be read"):
            batches = self._batches.take(indices, self._sample_indices(indices.stop))
        has_data = time.perf_counter()
        result = self._compute_gradients(step, batches, loss_scale or 1.0)
        has_gradients = time.perf_counter()
        self._review(step, result)
        outlier = self.outliers.reason_to_skip(result.loss, result.grad_norm)
        try:
            self._advance(result, lr, len(indices), tokens, is_outlier=bool(outlier))
        except NotFinite as error:
            raise UserError(f"{error} {find_origin(self.engine, batches, loss_scale or 1.0)}") from None
        ended = time.perf_counter()

        if step > self._first_step + 1:  # the first is mostly compilation and connecting
            self.goodput.step_seconds += ended - started
        if not result.is_finite:
            self.say(f"step {step} overflowed fp16, so its update is skipped")
        if outlier:
            self.say(f"step {step} (samples {indices[0]} to {indices[-1]}) is skipped as an outlier: {outlier}")
        return {
            "step": step,
            **({"skipped": 1} if outlier else {}),
            **result.metrics,
            "grad_norm": result.grad_norm,
            **result.layer_grad_norms,
            "lr": lr,
            **({"param_norm": result.parameter_norm} if self.job.logs_at(step) else {}),
            **self._consumed(),
            "batch_size": len(indices),
            "step_time_s": ended - started,
            "data_time_s": has_data - started,
            "gradient_time_s": has_gradients - has_data,
            "update_time_s": ended - has_gradients,
            "tokens_per_s": tokens / (ended - started),
            "peak_memory_mib": result.peak_memory_mib,
            **({"loss_scale": loss_scale} if loss_scale else {}),
        }

    def _compute_gradients(self, step: int, batches: Sequence[HostBatch], loss_scale: float) -> StepResult:
        if not self.state.updates:
            self.engine.measure_first_load(batches)
        is_logged = self.job.logs_at(step)  # an outlier is logged too, but is known only afterwards
        by_layer = self.job.settings.output.log_layer_grad_norms and (is_logged or self.outliers.is_on)
        return self.engine.compute_gradients(batches, self._to_maximise, loss_scale, is_logged, by_layer)

    def _to_maximise(self) -> dict[str, float]:
        """Returns what this rank adds to the all-reduce that ends a step, which makes all ranks decide alike."""
        clock_flags = self.checkpointer.clock_flags() if self.checkpointer else {}
        return self._stop_conditions.stop_flags() | clock_flags | self._stragglers.candidates()

    def _review(self, step: int, result: StepResult) -> None:
        """Before the update, decides whether to stop or to save, and looks for slow and for corrupted ranks."""
        if not result.is_finite and self.checkpointer:
            self.checkpointer.finish(self)  # as this may end the run
        self.stop_reason = self._stop_conditions.reason_to_stop(step, result.maxima)
        self._stragglers.review(step, result.maxima)
        if self.checkpointer:
            self.checkpointer.review(result.maxima)
        will_save = self.checkpointer is not None and self.checkpointer.is_due(self, step)
        will_fail = not (result.is_finite or self.loss_scale)  # for which a corrupted replica may be the cause
        self._replica_check.run_if_due(step, is_forced=will_save or will_fail)

    def _consumed(self) -> Row:
        samples = self.state.consumed_samples
        by_source = self._data.usage(samples) if self.job.logs_at(self.state.step) else {}
        return {"consumed_samples": samples, "consumed_tokens": self.state.consumed_tokens, **by_source}

    def _sample_indices(self, consumed: int) -> range:
        return range(consumed, consumed + self.job.batch_sizes.at(consumed))

    def _count_tokens(self, indices: range) -> int:
        if isinstance(self._data.train, SizedSamples):
            return sum(self._data.train.sizes(indices))
        return len(indices) * self.job.model.seq_length

    def _advance(
        self, result: StepResult | None, lr: float, samples: int, tokens: int, is_outlier: bool = False
    ) -> None:
        """Updates the weights and the counters. `result` is None for a step of --skip-train-iteration-range."""
        state = self.state
        with self.watchdog.advancing(state.step + 1), traced("update"):
            self.scores = {}
            if result:
                self._update(result, lr, is_outlier)
                self.outliers.record(result.loss, result.grad_norm)
            state.step += 1
            state.consumed_samples += samples
            state.consumed_tokens += tokens
            if result is None or result.is_finite:
                state.updated_samples += samples

    def _update(self, result: StepResult, lr: float, is_outlier: bool) -> None:
        if self.checkpointer:
            self.checkpointer.saver.wait_for_copy()
        if self.loss_scale:
            self.loss_scale = self.loss_scale.after_step(not result.is_finite, self.job.settings.loss_scale)
        if result.is_finite and not is_outlier:
            self.engine.update(result, lr, self.job.schedule.embedding_rate(self.state.updated_samples))
            self.state.updates += 1
            self.scores["train_loss"] = result.loss
            self.has_learnt |= result.grad_norm > 0
            if self.checkpointer:
                self.checkpointer.note_update(has_learnt=result.grad_norm > 0 and lr > 0)
            return
        if not (self.loss_scale or is_outlier):
            step = self.state.step + 1
            raise NotFinite(
                f"Step {step} has loss {result.loss} and gradient norm {result.grad_norm}, so the run stops without "
                f"that update. Launch it again with --skip-train-iteration-range {step} to pass over this batch, or "
                "with a lower --lr and --override-lr-scheduler."
            )
        self.engine.zero.clear_gradients()

    def _save_and_stop(self, reason: str) -> None:
        """Saves the last whole step and ends the logs. It runs on the watchdog's thread."""
        if self.checkpointer and self.state.step > self._first_step:
            self.checkpointer.save_beside_the_step(self)
            self.checkpointer.saver.wait_for_all_ranks()
        fault = None
        if not self.has_learnt:
            fault = f"The run was stopped after step {self.state.step}, before it had learnt anything."
        elif self.state.step == self.job.steps and not self.checkpointer and self._has_evaluation_left():
            fault = f"The last evaluation was cut short, as {reason}. Without --save it cannot be made up."
        is_sound = fault is None or self.rank > 0  # one rank reports for all
        threading.Timer(_LAST_WORDS_SECONDS, os._exit, [int(not is_sound)]).start()
        self._say_how_it_ended(reason)
        self.metric_writers.close()
        require(is_sound, str(fault))

    def _has_evaluation_left(self) -> bool:
        return bool(self._callbacks and self.evaluator.due_splits(self.state.step))

    def _say_how_it_ended(self, reason: str | None) -> None:
        step = self.state.step
        if step < self.job.steps:
            self.say(f"Stopping after step {step}, as {reason}.")
        if self.checkpointer and self.checkpointer.saved_step == step:
            if self.goodput.step_seconds:
                self.say(self.goodput.describe())
            self.say(f"Saved {step_folder(self.checkpointer.saver.run, step)}")
            if self._has_evaluation_left():
                self.say("Its evaluation is left to the next launch of this command.")
