"""The training loop. Each step: train, log, save, evaluate, and see whether to stop."""

import itertools
import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict

from megatron_lite.checkpoint.loading import require_intact
from megatron_lite.checkpoint.run_folder import saved_steps, step_folder
from megatron_lite.checkpoint.saver import Saver
from megatron_lite.console import say
from megatron_lite.data.samples import SizedSamples
from megatron_lite.distributed.groups import World
from megatron_lite.distributed.signals import on_stop_signals
from megatron_lite.errors import require
from megatron_lite.training.banner import describe_job
from megatron_lite.training.batches import ReadAhead
from megatron_lite.training.control import RunControl
from megatron_lite.training.evaluator import Evaluator
from megatron_lite.training.job import Job
from megatron_lite.training.profiling import StepProfiler
from megatron_lite.training.reporting import Reporter
from megatron_lite.training.step_log import StepLog
from megatron_lite.training.trainer import StepResult, Trainer
from megatron_lite.training.watchdog import SIGNALLED, Watchdog

_LAST_WORDS_SECONDS = 5  # a log that takes no more lines must not hold up a stop


def train(job: Job, world: World) -> None:
    """Every rank calls this."""
    if reason := next(filter(None, world.group.gather_objects(job.reason_not_to_run())), None):
        if world.rank == 0:
            say(reason)
        return
    _Run(job, world).train()


class _Run:
    def __init__(self, job: Job, world: World) -> None:
        self.job, self.world, self.progress = job, world, job.start.progress
        self.first_step = self.progress.step
        self.saved_step = self.progress.step if job.start.is_own else None
        self.has_learnt, self.has_learnt_since_save = job.start.has_learnt, False
        self.loss_scale = job.first_loss_scale()
        self.scores: dict[str, float] = {}  # of the current step
        self.due_splits = job.unfinished_evaluation  # to evaluate at the current step
        self.watchdog = Watchdog(world, self.progress.step, self._save_and_stop)
        self.control = RunControl(job.settings.control, self.watchdog)
        self.reporter = Reporter(job.settings.output, world.rank == 0)
        self.saver: Saver | None = None

    def train(self) -> None:
        job = self.job
        with self.watchdog.running(), on_stop_signals(self.watchdog.note_signal):
            with ExitStack() as opened:
                if job.settings.checkpoint.save:
                    self.saver = Saver(job.settings.checkpoint, self.world, job.record, job.companions)
                    opened.callback(self.saver.close)
                opened.enter_context(closing(self.reporter)).open(job.start.wandb_id)
                self._set_up()
                try:
                    self._train()
                except Exception:
                    if self.saver and not self.saver.settle():
                        say(f"The save of step {self.saved_step} did not finish.", sys.stderr)
                    raise
            self.world.group.gather_objects(None)  # the watchdogs are needed until the last rank has closed its logs
        self._require_learning()

    def _set_up(self) -> None:
        job, world, settings = self.job, self.world, self.job.settings
        if self.saver:
            newest = max(saved_steps(self.saver.run), default=None)
            require(
                newest == self.saved_step, f"Another job saved to {self.saver.run} just now. Launch this one again."
            )
        self.data = job.open_data()
        self.trainer = Trainer(
            job.model, world, settings.layout, settings.compute, settings.optimizer, settings.run.seed, job.adapt
        )
        self.reporter.say(describe_job(job, self.trainer.partition, self.data))
        if job.start.stored:
            require_intact(job.start.stored, world.group)
        for kind, source in job.tensor_sources().items():
            self.trainer.engine.load(kind, source)
        self.trainer.engine.optimizer.updates = self.progress.updates
        self.batches = ReadAhead(self.data.train, settings.run.micro_batch_size, self.trainer.context.dp)
        self.evaluator = Evaluator(job, self.data, self.trainer, self.reporter)
        self.profiler = StepProfiler(settings.output, world)
        self.log = StepLog(job, world, self.reporter)

    def _train(self) -> None:
        job, progress, reason = self.job, self.progress, None
        if progress.step == 0 and (job.settings.output.zero_shot_evaluation or not job.steps):
            self.due_splits = self.evaluator.splits
        if not job.steps:
            self._save()
        self._evaluate()
        while progress.step < job.steps and not reason:
            with self.profiler.step(progress.step + 1):
                reason = self._step()
            if reason or progress.step == job.steps or job.settings.checkpoint.saves_at(progress.step):
                self._save()
            if reason != SIGNALLED:  # a kill may follow a signal, so the next launch evaluates
                self._evaluate()
        self.trainer.engine.wait()
        self.profiler.finish()
        self._finish_saving()
        self._say_how_it_ended(reason)

    def _step(self) -> str | None:
        """Returns a reason to stop, if there is one."""
        progress, step = self.progress, self.progress.step + 1
        positions = self._positions_from(progress.consumed_samples)
        samples, length = self.data.train, self.job.model.seq_length
        tokens = sum(samples.sizes(positions)) if isinstance(samples, SizedSamples) else len(positions) * length
        lr, scale = self.job.schedule.rate(progress.updated_samples), self.loss_scale.scale if self.loss_scale else None
        if self.control.skips(step):
            self._advance(None, lr, len(positions), tokens)
            self.log.skipped(progress, lr)
            return self.control.reason_to_stop(step, ())
        clock = [time.perf_counter()]
        with self._saving_on_failure("its data could not be read"):
            batches = self.batches.take(positions, self._positions_from(positions.stop))
        clock.append(time.perf_counter())
        result = self.trainer.compute_gradients(batches, self.control.vote, scale or 1.0, self.log.is_due(step))
        clock.append(time.perf_counter())
        if not result.is_finite:
            self._finish_saving()  # as this may end the run
        self._advance(result, lr, len(positions), tokens)
        clock.append(time.perf_counter())
        if not result.is_finite:
            self.reporter.say(f"step {step} overflowed fp16, so its update is skipped")
        self.log.step(
            progress, result, lr, scale, len(positions), tokens, [b - a for a, b in itertools.pairwise(clock)]
        )
        if self.saver:
            with self.watchdog.lock:
                self.saver.poll()
        return self.control.reason_to_stop(step, result.votes)

    def _positions_from(self, consumed: int) -> range:
        return range(consumed, consumed + self.job.batch_sizes.at(consumed))

    def _advance(self, result: StepResult | None, lr: float, samples: int, tokens: int) -> None:
        """Makes the state that of the next step. There is no `result` if the user has it skipped."""
        progress, step = self.progress, self.progress.step + 1
        with self.watchdog.advancing(step):
            self.scores = {}
            if result:
                self._update(result, lr, step)
            progress.step = step
            progress.consumed_samples += samples
            progress.consumed_tokens += tokens
            if result is None or result.is_finite:
                progress.updated_samples += samples
            self.due_splits = self.evaluator.splits_due_at(step)

    def _update(self, result: StepResult, lr: float, step: int) -> None:
        if self.loss_scale:
            self.loss_scale = self.loss_scale.after_step(not result.is_finite, self.job.settings.loss_scale)
        if result.is_finite:
            self.trainer.update(result, lr)
            self.progress.updates += 1
            self.scores["train_loss"] = result.loss
            if result.grad_norm:
                self.has_learnt = self.has_learnt_since_save = True
            return
        require(
            self.loss_scale,
            f"Step {step} has loss {result.loss} and gradient norm {result.grad_norm}, so the run stops without that "
            f"update. Launch it again with --skip-train-iteration-range {step} to pass over this batch, or with a "
            "lower --lr and --override-lr-scheduler.",
        )
        self.trainer.engine.clear_gradients()

    def _evaluate(self) -> None:
        if not self.due_splits:
            return
        with self._saving_on_failure("its evaluation failed"):
            scores = self.evaluator.evaluate(self.progress.step, self.due_splits)
        with self.watchdog.lock:
            self.scores, self.due_splits = self.scores | scores, []
            if self.saver and self.saved_step == self.progress.step:
                self.saver.add_scores(self.progress.step, scores)

    @contextmanager
    def _saving_on_failure(self, reason: str) -> Iterator[None]:
        """For work whose failure leaves the state sound. It may fail on one rank alone."""
        try:
            yield
        except Exception:
            if self.saver and self.progress.step > self.first_step:
                self.watchdog.stop_other_ranks(reason)
                self._save()
            raise

    def _save_and_stop(self, reason: str) -> None:
        """On the watchdog's thread."""
        if self.saver and self.progress.step > self.first_step:
            self._save()
            self.saver.wait_for_all_ranks()
        is_sound = self.has_learnt or self.world.rank > 0  # one rank reports for all
        threading.Timer(_LAST_WORDS_SECONDS, os._exit, [int(not is_sound)]).start()
        self._say_how_it_ended(reason)
        self.reporter.close()
        require(is_sound, f"The run was stopped after step {self.progress.step}, before it had learnt anything.")

    def _say_how_it_ended(self, reason: str | None) -> None:
        step = self.progress.step
        if step < self.job.steps:
            self.reporter.say(f"Stopping after step {step}, as {reason}.")
        if self.saver and self.saved_step == step:
            self.reporter.say(f"Saved {step_folder(self.saver.run, step)}")
            if self.due_splits:
                self.reporter.say("Its evaluation is left to the next launch of this command.")

    def _require_learning(self) -> None:
        require(
            self.has_learnt or not self.job.steps,
            f"The run has learnt nothing by step {self.progress.step}: each step was skipped, overflowed fp16 at its "
            "loss scale, or had no gradient, as when no token carries loss.",
        )

    def _finish_saving(self) -> None:
        if self.saver:
            with self.watchdog.lock:
                self.saver.wait()
            self.world.group.gather_objects(None)

    def _save(self) -> None:
        with self.watchdog.lock:
            if self.saver is None or self.saved_step == self.progress.step:
                return
            config, step = self.job.settings.checkpoint, self.progress.step
            state = {
                "progress": asdict(self.progress),
                "schedule": asdict(self.job.schedule),
                "loss_scale": asdict(self.loss_scale) if self.loss_scale else None,
                "settings": self.job.noted_settings,
                "data": self.job.data_identity,
                "scores": dict(self.scores),
                "due_splits": list(self.due_splits),
                "milestone": config.is_milestone(step),
                "has_learnt": self.has_learnt,
                "prunes": self.has_learnt_since_save,
                "wandb_id": self.reporter.wandb_id,
            }
            self.saved_step, self.has_learnt_since_save = step, False
            self.saver.save(step, self.trainer.engine.state(config.save_optim), state)
