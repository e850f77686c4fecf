"""Turns the figures of training steps into rows for the metrics, and lines for the console."""

import time
from typing import TYPE_CHECKING

import torch

from megatron_lite.distributed.mesh import World
from megatron_lite.layers.objective import ACCURACY, LOSS
from megatron_lite.training.callbacks.callback import Callback, Row
from megatron_lite.training.expert_load import IMBALANCE
from megatron_lite.training.goodput import clock_time
from megatron_lite.training.job import Job
from megatron_lite.utils.gpus import gpu_named

if TYPE_CHECKING:
    from megatron_lite.training.trainer import Trainer

_TIMES = ("step_time_s", "data_time_s", "gradient_time_s", "update_time_s")


class StepLogger(Callback):
    """A row has the times of all steps since the last row, as their mean."""

    def __init__(self, job: Job, world: World) -> None:
        self._job = job
        is_half_on_gpu = world.device.type == "cuda" and job.settings.compute.precision != "fp32"
        gpu = gpu_named(torch.cuda.get_device_name(world.device)) if is_half_on_gpu else None
        self._peak_flops = gpu.flops * world.group.size if gpu else None
        self._unlogged: list[Row] = []
        self._is_first = True

    def on_step_end(self, trainer: "Trainer", row: Row) -> None:
        step = trainer.state.step
        if "skipped" in row:
            trainer.log(row)
            trainer.say(f"step {step} skipped")
            return
        self._unlogged.append(row)
        # The first step shows at once that the run is alive. It includes warming up, so later figures leave it out.
        if not (self._job.logs_at(step) or self._is_first):
            return
        steps = self._unlogged
        logged = {**row, **{name: sum(each[name] for each in steps) / len(steps) for name in _TIMES}}
        tokens = sum(each["tokens_per_s"] * each["step_time_s"] for each in steps) / len(steps)
        logged["tokens_per_s"] = tokens / logged["step_time_s"]
        if self._peak_flops and (flops := self._job.model.flops_per_token()):
            logged["mfu"] = flops * logged["tokens_per_s"] / self._peak_flops
        logged.setdefault("goodput", trainer.goodput.share)  # a user's term of that name keeps it
        if self._job.logs_at(step):
            trainer.log(logged)
        trainer.say(self._progress_line(logged))
        self._unlogged, self._is_first = [], False

    def _progress_line(self, row: Row) -> str:
        steps = self._job.steps
        left = clock_time((steps - row["step"]) * row["step_time_s"])
        parts = [f"step {row['step']:>{len(str(steps))}}/{steps}", f"loss {row[LOSS]:.4f}"]
        if ACCURACY in row:
            parts.append(f"accuracy {row[ACCURACY]:.1%}")
        parts += [f"{name} {row[name]:.4g}" for name in self._job.model.loss_terms() if name not in (LOSS, ACCURACY)]
        if IMBALANCE in row:
            parts.append(f"busiest expert {row[IMBALANCE]:.2f}x")
        parts += [f"grad norm {row['grad_norm']:.3f}", f"lr {row['lr']:.2e}"]
        if "loss_scale" in row:
            parts.append(f"loss scale {row['loss_scale']:g}")
        mfu = f" ({row['mfu']:.1%} MFU)" if "mfu" in row else ""
        parts += [f"{row['tokens_per_s']:,.0f} tokens/s{mfu}", f"{row['peak_memory_mib']:,.0f} MiB"]
        return " | ".join([*parts, f"{left} left", time.strftime("%Y-%m-%d %H:%M:%S")])
