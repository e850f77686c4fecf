"""What bad hardware does to one rank of a run. Ranks import this module, and their processes end with the job."""

import io
import os
import signal
import time
from contextlib import redirect_stderr
from dataclasses import dataclass

import torch

from megatron_lite import Callback
from megatron_lite.pipeline.stage import Stage
from tests.ranks import run_pretraining


@dataclass
class Fault(Callback):
    rank: int
    step: int

    def on_step_start(self, trainer):
        if (trainer.rank, trainer.state.step + 1) == (self.rank, self.step):
            self.strike(trainer)

    def train(self, flags, world):
        """Returns the rank's warnings."""
        with redirect_stderr(io.StringIO()) as warnings:
            run_pretraining(flags, world, [self])
        return warnings.getvalue()


class Stop(Fault):
    def strike(self, trainer):
        os.kill(os.getpid(), signal.SIGSTOP)


class Hang(Fault):
    def strike(self, trainer):
        time.sleep(600)


class SlowDown(Fault):
    def strike(self, trainer):
        forward = Stage.forward

        def slowly(*arguments):
            time.sleep(0.3)
            return forward(*arguments)

        Stage.forward = slowly


@dataclass
class NotANumber(Fault):
    block: int
    backward: bool = False
    times: int = 10**9

    def strike(self, trainer):
        stage = next(stage for stage in trainer.engine._stages.values() if self.block in stage.blocks)
        block = stage.blocks[self.block]

        def poisoned(*arguments):
            hidden, *rest = block(*arguments)
            self.times -= 1
            if self.times < 0:
                return hidden, *rest
            if self.backward:
                hidden.register_hook(lambda grad: grad * torch.nan)
                return hidden.clone(), *rest
            return hidden * torch.nan, *rest

        stage.blocks[self.block] = poisoned


@dataclass
class FlipABit(Fault):
    tensor: str  # part of the name of a bucket's first
    state: str = "weights"

    def strike(self, trainer):
        zero = trainer.engine.zero
        bucket, ((_, group),) = next(
            pair for pair in zip(zero.buckets, zero.groups, strict=True) if self.tensor in pair[0].plan.name
        )
        if bucket.zero_stage < 3:
            bucket.prefetch()
        zero.wait()
        flat = bucket.whole_weights() if self.state == "weights" else {"main": group.main, **group.state}[self.state]
        flat.view(torch.uint8)[0] ^= 1 << 6  # too small a change for a loss to show
