"""Rehearses the DeepSpeed engine. It is a program of its own, as DeepSpeed keeps its device and groups in globals."""

import multiprocessing
import os

import torch

from tests.rehearsal.rehearsing import rehearse


def use_meta_accelerator():
    os.environ["DS_ACCELERATOR"] = "cpu"
    from deepspeed.accelerator import set_accelerator
    from deepspeed.accelerator.cpu_accelerator import CPU_Accelerator

    class MetaAccelerator(CPU_Accelerator):
        def device_name(self, device_index=None):
            return "meta"

        def current_device_name(self):
            return "meta"

        def on_accelerator(self, tensor):
            return tensor.is_meta

        def is_bf16_supported(self):
            return True

        @property
        def FloatTensor(self):
            return lambda values: torch.tensor(values, dtype=torch.float32, device="meta")

    set_accelerator(MetaAccelerator())


def check_stage(stage):
    flags = f"--model qwen2.5-1.5b --num-layers 4 --dp 4 --deepspeed --zero-stage {stage} --no-compile"
    for step in rehearse(flags, steps=1):
        assert set(step.counts.matmul_flops) == {"bfloat16"}
        assert step.counts.waits.total() <= 2, step.counts.waits  # DeepSpeed reads a number of its own


if __name__ == "__main__":
    use_meta_accelerator()
    for each in range(4):
        process = multiprocessing.get_context("fork").Process(target=check_stage, args=(each,))
        process.start()
        process.join()
        assert process.exitcode == 0
