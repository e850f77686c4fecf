"""The training loop. Each step: train, log, evaluate, save, and see whether to stop."""

import itertools
import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import asdict

from megatron_lite.checkpoint.loading import require_intact
from megatron_lite.checkpoint.run_folder import saved_steps, step_folder
from megatron_lite.checkpoint.saver import Saver
from megatron_lite.data.samples import SizedSamples
from megatron_lite.distributed.groups import World
from megatron_lite.distributed.signals import on_stop_signals
from megatron_lite.errors import require
from megatron_lite.training.banner import describe_job
from megatron_lite.training.batches import ReadAhead
from megatron_lite.training.control import SIGNALLED, RunControl
from megatron_lite.training.evaluator import Evaluator
from megatron_lite.training.job import Job
from megatron_lite.training.profiling import StepProfiler
from megatron_lite.training.reporting import Reporter
from megatron_lite.training.step_log import StepLog
from megatron_lite.training.trainer import StepResult, Trainer


def train(job: Job, world: World) -> None:
    """Every rank calls this."""
    if reason := next(filter(None, world.group.gather_objects(job.reason_not_to_run())), None):
        if world.rank == 0:
            print(reason, flush=True)
        return
    control = RunControl(job.settings.control)
    checkpoint = job.settings.checkpoint
    with on_stop_signals(control.note_signal), ExitStack() as opened:
        saver = (
            opened.enter_context(closing(Saver(checkpoint, world, job.record, job.companions)))
            if checkpoint.save
            else None
        )
        reporter = opened.enter_context(closing(Reporter(job.settings.output, world.rank == 0, checkpoint.save_folder)))
        _Run(job, world, control, saver, reporter).train()


class _Run:
    def __init__(self, job: Job, world: World, control: RunControl, saver: Saver | None, reporter: Reporter) -> None:
        settings = job.settings
        self.job, self.control, self.progress = job, control, job.start.progress
        self.saver, self.reporter = saver, reporter
        self.saved_step = self.progress.step if job.start.is_own else None
        if self.saver:
            newest = max(saved_steps(self.saver.run), default=None)
            require(
                newest == self.saved_step, f"Another job saved to {self.saver.run} just now. Launch this one again."
            )
        self.data = job.open_data()
        run = settings.run
        self.trainer = Trainer(
            job.model, world, settings.layout, settings.compute, settings.optimizer, run.seed, job.adapt
        )
        self.reporter.say(describe_job(job, self.trainer.partition, self.data))
        self._restore(world)
        self.batches = ReadAhead(self.data.train, run.micro_batch_size, self.trainer.context.dp)
        self.evaluator = Evaluator(job, self.data, self.trainer, self.reporter)
        self.profiler = StepProfiler(settings.output, world)
        self.log = StepLog(job, world, self.reporter)
        self.loss_scale = job.first_loss_scale()
        self.scores: dict[str, float] = {}  # of the current step

    def train(self) -> None:
        try:
            self._train()
        except Exception:
            if self.saver and not self.saver.settle():
                print(f"The save of step {self.saved_step} did not finish.", file=sys.stderr, flush=True)
            raise

    def _train(self) -> None:
        job, progress = self.job, self.progress
        output, checkpoint = job.settings.output, job.settings.checkpoint
        reason = None
        if output.zero_shot_evaluation and progress.step == 0 and job.steps:
            self.evaluator.evaluate(0, ["valid", "test"])
        while progress.step < job.steps and not reason:
            with self.profiler.step(progress.step + 1):
                reason = self._step()
            if progress.step < job.steps:
                is_due = progress.step % output.eval_interval == 0 and reason != SIGNALLED  # a kill may follow a signal
                self._evaluate_and_save(["valid"] * is_due, checkpoint.saves_at(progress.step) or bool(reason))
        if progress.step < job.steps:
            self.reporter.say(f"Stopping after step {progress.step}, as {reason}.")
        is_due = progress.step >= job.steps and reason != SIGNALLED
        self._evaluate_and_save(["valid", "test"] * is_due, saves=True)
        self.trainer.engine.wait()
        self.profiler.finish()
        if self.saver:
            self._finish_saving()
            self.reporter.say(f"Saved {step_folder(self.saver.run, progress.step)}")

    def _restore(self, world: World) -> None:
        if self.job.start.stored:
            require_intact(self.job.start.stored, world.group)
        for kind, source in self.job.tensor_sources().items():
            self.trainer.engine.load(kind, source)
        self.trainer.engine.optimizer.updates = self.progress.updates

    def _step(self) -> str | None:
        """Returns a reason to stop, if there is one."""
        progress = self.progress
        positions = self._positions_from(progress.consumed_samples)
        progress.step += 1
        progress.consumed_samples += len(positions)
        samples, length = self.data.train, self.job.model.seq_length
        tokens = sum(samples.sizes(positions)) if isinstance(samples, SizedSamples) else len(positions) * length
        progress.consumed_tokens += tokens
        self.scores = {}
        if self.control.skips(progress.step):
            self.reporter.say(f"step {progress.step} skipped")
            return self.control.reason_to_stop(progress.step, ())
        lr, scale = self.job.schedule.rate(progress.updated_samples), self.loss_scale.scale if self.loss_scale else None
        clock = [time.perf_counter()]
        batches = self.batches.take(positions, self._positions_from(positions.stop))
        clock.append(time.perf_counter())
        result = self.trainer.compute_gradients(
            batches, self.control.vote, scale or 1.0, self.log.is_due(progress.step)
        )
        clock.append(time.perf_counter())
        self._update(result, lr, len(positions))
        clock.append(time.perf_counter())
        self.log.step(
            progress, result, lr, scale, len(positions), tokens, [b - a for a, b in itertools.pairwise(clock)]
        )
        if self.saver:
            self.saver.poll()
        return self.control.reason_to_stop(progress.step, result.votes)

    def _positions_from(self, consumed: int) -> range:
        return range(consumed, consumed + self.job.batch_sizes.at(consumed))

    def _update(self, result: StepResult, lr: float, samples: int) -> None:
        if not result.is_finite:
            self._finish_saving()  # as this may end the run
        if self.loss_scale:
            self.loss_scale = self.loss_scale.after_step(not result.is_finite, self.job.settings.loss_scale)
        if result.is_finite:
            self.trainer.update(result, lr)
            self.progress.updates += 1
            self.progress.updated_samples += samples
            self.scores["train_loss"] = result.loss
            return
        step = self.progress.step
        require(
            self.loss_scale,
            f"Step {step} has loss {result.loss} and gradient norm {result.grad_norm}, so the run stops without that "
            f"update. Launch it again with --skip-train-iteration-range {step} to pass over this batch, or with a "
            "lower --lr and --override-lr-scheduler.",
        )
        self.trainer.engine.clear_gradients()
        self.reporter.say(f"step {step} overflowed fp16, so its update is skipped")

    def _finish_saving(self) -> None:
        if self.saver:
            self.saver.wait()
            self.trainer.context.world.group.gather_objects(None)

    def _evaluate_and_save(self, splits: Sequence[str], saves: bool) -> None:
        scorer, metric = self.job.scorer, self.job.settings.checkpoint.best_metric
        # Generation is slow and may run out of memory, so a checkpoint waits for it only if its score is needed.
        if saves and scorer and scorer.metrics and metric in (None, "train_loss"):
            self._save()
            self._finish_saving()
        self.scores |= self.evaluator.evaluate(self.progress.step, splits)
        if saves:
            self._save()

    def _save(self) -> None:
        if self.saver is None or self.saved_step == self.progress.step:
            return
        config, self.saved_step = self.job.settings.checkpoint, self.progress.step
        state = {
            "progress": asdict(self.progress),
            "schedule": asdict(self.job.schedule),
            "loss_scale": asdict(self.loss_scale) if self.loss_scale else None,
            "settings": self.job.noted_settings,
            "data": self.job.data_identity,
            "scores": dict(self.scores),
            "milestone": config.is_milestone(self.progress.step),
        }
        self.saver.save(self.progress.step, self.trainer.engine.state(config.save_optim), state)
