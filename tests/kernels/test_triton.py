"""Each Triton kernel equals its PyTorch twin, and compiles well for an H100."""

import importlib
import os
import re
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from tests.commands import ROOT


@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=pytest.mark.quick), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def test_kernels_equal_their_twins(device):
    environment = os.environ | {"TRITON_INTERPRET": str(int(device == "cpu"))}
    subprocess.run([sys.executable, "-m", "tests.kernels.triton_cases", device], cwd=ROOT, env=environment, check=True)


def bf16(*shape):
    return torch.empty(shape, dtype=torch.bfloat16, device="meta")


def fp32(*shape):
    return bf16(*shape).float()


@pytest.fixture
def compile_launch(tmp_path, monkeypatch):
    """Returns a function that makes a launch and gives its kernel, typed and specialised by Triton as on an H100."""
    from triton.backends.compiler import GPUTarget
    from triton.runtime import jit

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    h100 = SimpleNamespace(
        get_current_device=lambda: tmp_path,  # the key of Triton's caches, so that no other test meets these kernels
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
    )
    monkeypatch.setattr(jit, "driver", SimpleNamespace(active=h100))
    run, kernels = jit.JITFunction.run, []
    monkeypatch.setattr(jit.JITFunction, "run", lambda *a, warmup, **k: kernels.append(run(*a, warmup=True, **k)))

    def compile_launch(module, name, arguments):
        getattr(importlib.import_module(f"megatron_lite.kernels.{module}_triton"), name)(*arguments)
        return kernels.pop()

    return compile_launch


def adamw_arguments(count):
    return [*[fp32(count)] * 4, bf16(count), 1e-3, 0.9, 0.95, 1e-8, 0.1, 1, 1.0]


LOGITS, PER_ROW, ENDS = bf16(512, 151936), fp32(512), fp32(60).int()
SWIGLU = [bf16(512, 4096), PER_ROW, bf16(512, 2048)]
PLAIN, AS_IN_GPT_OSS = [None, None, None], [bf16(60, 4096), PER_ROW.long(), 7.0]


@pytest.mark.filterwarnings("error::UserWarning")  # every rank would print it
@pytest.mark.parametrize(
    ("module", "name", "arguments"),
    [
        ("cross_entropy", "log_sum_exp", [LOGITS, PER_ROW.long(), PER_ROW.bool(), PER_ROW, PER_ROW]),
        ("cross_entropy", "softmax_gradient", [LOGITS, PER_ROW, PER_ROW, PER_ROW, PER_ROW.long(), PER_ROW.bool()]),
        ("adamw", "adamw", adamw_arguments(4096)),
        ("permutation", "sum_rows", [bf16(512, 2048), fp32(64, 8).long(), bf16(64, 2048)]),
        ("swiglu", "swiglu", [*SWIGLU, *PLAIN]),
        ("swiglu", "swiglu_backward", [*SWIGLU, PER_ROW, *PLAIN]),
        ("swiglu", "swiglu", [*SWIGLU, *AS_IN_GPT_OSS]),
        ("swiglu", "swiglu_backward", [*SWIGLU, PER_ROW, *AS_IN_GPT_OSS]),
        ("grouped_gemm", "grouped_matmul", [bf16(512, 2048), bf16(60, 1024, 2048).mT, ENDS, bf16(512, 1024)]),
        ("grouped_gemm", "grouped_wgrad", [bf16(512, 1024), bf16(512, 2048), ENDS, fp32(60, 1024, 2048), True]),
    ],
)
def test_a_kernel_compiles_for_sm_90_with_wide_loads_and_no_spills(module, name, arguments, compile_launch, tmp_path):
    from triton.backends.nvidia.compiler import get_ptxas

    ptx = compile_launch(module, name, arguments).asm["ptx"]
    (tmp_path / "kernel.ptx").write_text(ptx)
    command = [get_ptxas(90).path, "--verbose", "--gpu-name=sm_90a", "kernel.ptx"]
    log = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stderr
    assert " 0 bytes spill stores, 0 bytes spill loads" in log
    if module == "grouped_gemm":  # it is to use the tensor cores, and to load its next tiles meanwhile
        assert "wgmma" in ptx and re.search(r"cp\.async\.cg\.shared\.global .*0x10", ptx)
        return
    assert int(re.search(r"Used (\d+) registers", log)[1]) <= 64  # so half of a multiprocessor's threads are busy
    assert re.search(r"ld\.global[\w.:]*\.v4\.b32", ptx)


def test_adamw_counts_a_large_shard_in_64_bits(compile_launch):
    """One layer of Mixtral 8x22B has this many weights in its experts."""
    assert compile_launch("adamw", "adamw", adamw_arguments(8 * 3 * 6144 * 16384)).src.signature["count"] == "i64"
