"""Turns the figures of training steps into rows for the metrics, and lines for the console."""

import math
import time
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

from megatron_lite.distributed.mesh import World
from megatron_lite.layers.objective import ACCURACY, LOSS
from megatron_lite.training.callbacks.callback import Callback, Row
from megatron_lite.training.expert_load import IMBALANCE
from megatron_lite.training.goodput import clock_time
from megatron_lite.training.job import Job
from megatron_lite.training.layer_grad_norms import LAYER_GRAD_NORM
from megatron_lite.utils.gpus import gpu_named
from megatron_lite.utils.stored import StoredRecord

if TYPE_CHECKING:
    from megatron_lite.training.trainer import Trainer

_TIMES = ("step_time_s", "data_time_s", "gradient_time_s", "update_time_s")
_SUMMARISED = (LOSS, "grad_norm")


@dataclass(frozen=True)
class _Summary(StoredRecord):
    """The finite values of one figure in the steps since the last row."""

    count: int = 0
    total: float = 0.0
    maximum: float = 0.0
    maximum_step: int = 0

    stored_keys = ("count", "total", "maximum", "maximum_step")

    def including(self, step: int, value: float) -> "_Summary":
        if not math.isfinite(value):
            return self
        if self.count and value <= self.maximum:
            return _Summary(self.count + 1, self.total + value, self.maximum, self.maximum_step)
        return _Summary(self.count + 1, self.total + value, value, step)

    @property
    def mean(self) -> float:
        return self.total / self.count

    def figures(self, name: str) -> dict[str, float]:
        if not self.count:
            return {}
        return {f"{name}_mean": self.mean, f"{name}_max": self.maximum, f"{name}_max_step": self.maximum_step}


class StepLogger(Callback):
    """Logs a row at each --log-interval.

    It has the mean times of the steps since the last row, and the mean and the maximum of loss and gradient norm.
    """

    def __init__(self, job: Job, world: World) -> None:
        self._job = job
        is_half_on_gpu = world.device.type == "cuda" and job.settings.compute.precision != "fp32"
        gpu = gpu_named(torch.cuda.get_device_name(world.device)) if is_half_on_gpu else None
        self._peak_flops = gpu.flops * world.group.size if gpu else None
        self._unlogged: list[Row] = []
        self._is_first = True
        stored = (job.load_plan.state or {}).get("unlogged_steps", {})
        self._summaries = {name: _Summary.from_stored(stored.get(name, {})) for name in _SUMMARISED}

    def to_stored(self) -> dict[str, Any]:
        """Returns what a checkpoint keeps, so that the first row after a resume covers the steps before it too."""
        return {name: summary.to_stored() for name, summary in self._summaries.items()}

    def on_step_end(self, trainer: "Trainer", row: Row) -> None:
        step = trainer.state.step
        if LOSS not in row:  # the user had it skipped
            trainer.log(row)
            trainer.say(f"step {step} skipped")
            return
        if "skipped" in row and not self._job.logs_at(step):
            trainer.log(row)
        self._unlogged.append(row)
        self._summaries = {name: summary.including(step, row[name]) for name, summary in self._summaries.items()}
        # The first step shows at once that the run is alive. It includes warming up, so later figures leave it out.
        if not (self._job.logs_at(step) or self._is_first):
            return
        steps = self._unlogged
        logged = {**row, **{name: sum(each[name] for each in steps) / len(steps) for name in _TIMES}}
        tokens = sum(each["tokens_per_s"] * each["step_time_s"] for each in steps) / len(steps)
        logged["tokens_per_s"] = tokens / logged["step_time_s"]
        if self._peak_flops and (flops := self._job.model.flops_per_token()):
            logged["mfu"] = flops * logged["tokens_per_s"] / self._peak_flops
        further = {"goodput": trainer.goodput.share}
        for name, summary in self._summaries.items():
            further |= summary.figures(name)
        logged |= {name: value for name, value in further.items() if name not in row}  # a user's term keeps its name
        line = self._progress_line(logged, trainer.engine.further_terms)
        if self._job.logs_at(step):
            self._summaries = dict.fromkeys(_SUMMARISED, _Summary())
            trainer.log(logged)
        trainer.say(line)
        self._unlogged, self._is_first = [], False

    def _progress_line(self, row: Row, further_terms: list[str]) -> str:
        steps = self._job.steps
        left = clock_time((steps - row["step"]) * row["step_time_s"])
        parts = [f"step {row['step']:>{len(str(steps))}}/{steps}", f"loss {self._with_summary(row, LOSS, 4)}"]
        if ACCURACY in row:
            parts.append(f"accuracy {row[ACCURACY]:.1%}")
        parts += [f"{name} {row[name]:.4g}" for name in further_terms if name != ACCURACY]
        if IMBALANCE in row:
            parts.append(f"busiest expert {row[IMBALANCE]:.2f}x")
        parts.append(f"grad norm {self._with_summary(row, 'grad_norm', 3)}")
        if layers := [key for key in row if key.startswith(LAYER_GRAD_NORM)]:
            largest = max(layers, key=row.__getitem__)
            parts.append(f"most in {largest.removeprefix(LAYER_GRAD_NORM)} {row[largest]:.3f}")
        parts.append(f"lr {row['lr']:.2e}")
        if "loss_scale" in row:
            parts.append(f"loss scale {row['loss_scale']:g}")
        mfu = f" ({row['mfu']:.1%} MFU)" if "mfu" in row else ""
        parts += [f"{row['tokens_per_s']:,.0f} tokens/s{mfu}", f"{row['peak_memory_mib']:,.0f} MiB"]
        return " | ".join([*parts, f"{left} left", time.strftime("%Y-%m-%d %H:%M:%S")])

    def _with_summary(self, row: Row, name: str, digits: int) -> str:
        text, summary = f"{row[name]:.{digits}f}", self._summaries[name]
        if not summary.count or (summary.count == 1 and summary.maximum_step == row["step"]):
            return text
        return f"{text} (mean {summary.mean:.{digits}f}, max {summary.maximum:.{digits}f} at {summary.maximum_step})"
