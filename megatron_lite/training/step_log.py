"""The figures of training steps: a row for the metrics, and a line for the console."""

from collections.abc import Mapping, Sequence

import torch

from megatron_lite.config.cards import card_named
from megatron_lite.distributed.groups import World
from megatron_lite.training.job import Job
from megatron_lite.training.progress import Progress
from megatron_lite.training.reporting import Reporter
from megatron_lite.training.trainer import StepResult


class StepLog:
    def __init__(self, job: Job, world: World, reporter: Reporter) -> None:
        self._job, self._reporter = job, reporter
        is_half_on_gpu = world.device.type == "cuda" and job.settings.compute.precision != "fp32"
        card = card_named(torch.cuda.get_device_name(world.device)) if is_half_on_gpu else None
        self._peak_flops = card.flops * world.group.size if card else None
        self._unlogged: list[tuple[float, ...]] = []
        self._is_first = True

    def is_due(self, step: int) -> bool:
        return step % self._job.settings.output.log_interval == 0 or step == self._job.steps

    def skipped(self, progress: Progress, lr: float) -> None:
        consumed = {"consumed_samples": progress.consumed_samples, "consumed_tokens": progress.consumed_tokens}
        self._reporter.record({"step": progress.step, "skipped": 1, "lr": lr} | consumed)
        self._reporter.say(f"step {progress.step} skipped")

    def step(
        self,
        progress: Progress,
        result: StepResult,
        lr: float,
        loss_scale: float | None,
        samples: int,
        tokens: float,
        seconds: Sequence[float],
    ) -> None:
        """`seconds` were spent waiting for data, computing gradients and starting the update."""
        job = self._job
        self._unlogged.append((tokens, *seconds))
        is_due = self.is_due(progress.step)
        # The first step shows at once that the run is alive. It includes warming up, so later figures leave it out.
        if not (is_due or self._is_first):
            return
        tokens, *parts = (sum(column) / len(column) for column in zip(*self._unlogged, strict=True))
        row = {
            "step": progress.step,
            "loss": result.loss,
            "grad_norm": result.grad_norm,
            "lr": lr,
            "accuracy": result.accuracy,
            "param_norm": result.parameter_norm,
            "consumed_samples": progress.consumed_samples,
            "consumed_tokens": progress.consumed_tokens,
            "batch_size": samples,
            "step_time_s": sum(parts),
            **dict(zip(("data_time_s", "gradient_time_s", "update_time_s"), parts, strict=True)),
            "tokens_per_s": tokens / sum(parts),
            "peak_memory_mib": result.peak_memory_mib,
        }
        if loss_scale:
            row["loss_scale"] = loss_scale
        if self._peak_flops and (flops := job.model.flops_per_token()):
            row["mfu"] = flops * row["tokens_per_s"] / self._peak_flops
        if is_due:
            self._reporter.record(row)
        self._reporter.say(_progress_line(row, job.steps))
        self._unlogged, self._is_first = [], False


def _progress_line(row: Mapping[str, float], steps: int) -> str:
    left = round((steps - row["step"]) * row["step_time_s"])
    mfu = f" ({row['mfu']:.1%} MFU)" if "mfu" in row else ""
    scale = f" | loss scale {row['loss_scale']:g}" if "loss_scale" in row else ""
    return (
        f"step {row['step']:>{len(str(steps))}}/{steps} | loss {row['loss']:.4f} | accuracy {row['accuracy']:.1%} | "
        f"grad norm {row['grad_norm']:.3f} | "
        f"lr {row['lr']:.2e}{scale} | {row['tokens_per_s']:,.0f} tokens/s{mfu} | {row['peak_memory_mib']:,.0f} MiB | "
        f"{left // 3600}:{left // 60 % 60:02}:{left % 60:02} left"
    )
