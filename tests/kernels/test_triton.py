"""Each Triton kernel equals its PyTorch twin, and compiles well for an H100."""

import os
import re
import subprocess
import sys

import pytest

from tests.commands import ROOT


@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=pytest.mark.quick), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def test_kernels_equal_their_twins(device):
    environment = os.environ | {"TRITON_INTERPRET": str(int(device == "cpu"))}
    subprocess.run([sys.executable, "-m", "tests.kernels.triton_cases", device], cwd=ROOT, env=environment, check=True)


@pytest.mark.parametrize(
    ("module", "kernel", "types"),
    [
        ("cross_entropy_triton", "log_sum_exp_kernel", "*bf16 *i64 *u1 *fp32 *fp32"),
        ("cross_entropy_triton", "softmax_gradient_kernel", "*bf16 *fp32 *fp32 *fp32 *i64 *u1"),
        ("adamw_triton", "adamw_kernel", "*fp32 *fp32 *fp32 *fp32 *bf16 i32" + " fp32" * 7),
        ("permutation_triton", "sum_rows_kernel", "*bf16 *i64 *bf16"),
        ("swiglu_triton", "swiglu_kernel", "*bf16 *fp32 *bf16"),
        ("swiglu_triton", "swiglu_backward_kernel", "*bf16 *fp32 *bf16 *fp32"),
        ("swiglu_triton", "swiglu_kernel", "*bf16 *fp32 *bf16 *bf16 *i64"),
        ("swiglu_triton", "swiglu_backward_kernel", "*bf16 *fp32 *bf16 *fp32 *bf16 *i64"),
        ("grouped_gemm_triton", "grouped_matmul_kernel", "*bf16 *bf16 *i32 *bf16"),
        ("grouped_gemm_triton", "grouped_wgrad_kernel", "*bf16 *bf16 *i32 *fp32"),
    ],
)
def test_a_kernel_compiles_for_sm_90_with_wide_loads_and_no_spills(module, kernel, types, tmp_path, monkeypatch):
    import importlib

    import triton
    from triton.backends.compiler import GPUTarget
    from triton.backends.nvidia.compiler import get_ptxas

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    module = importlib.import_module(f"megatron_lite.kernels.{module}")
    kernel, types = getattr(module, kernel), types.split()
    known = {"BLOCK": module.BLOCK, "WIDTH": 151936, "HAS_WEIGHTS": True, "CHOICES": 8, "ACCUMULATE": True}
    known |= {"EXPERTS": 60, "EXPERTS_PADDED": 64, "IN": 2048, "OUT": 1024, "IN_STRIDE": 1, "OUT_STRIDE": 2048}
    known |= {"biases": None, "experts": None, "LIMIT": 7.0 if types[-1] == "*i64" else None}
    known["DEPTH"] = getattr(module, "DEPTH", None)
    constants = {name: known[name] for name in kernel.arg_names[len(types) :]}
    signature = dict(zip(kernel.arg_names, types, strict=False)) | dict.fromkeys(constants, "constexpr")
    # A launch finds this out by itself: our buffers and their lengths are multiples of 16.
    hints = {(place,): [["tt.divisibility", 16]] for place, kind in enumerate(types) if kind != "fp32"}
    source = triton.compiler.ASTSource(kernel, signature, constants, hints)
    ptx = triton.compile(source, GPUTarget("cuda", 90, 32), {"num_warps": module.WARPS}).asm["ptx"]
    (tmp_path / "kernel.ptx").write_text(ptx)
    command = [get_ptxas(90).path, "--verbose", "--gpu-name=sm_90a", "kernel.ptx"]
    log = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stderr
    assert " 0 bytes spill stores, 0 bytes spill loads" in log
    if known["DEPTH"]:  # a matmul: it is to use the tensor cores, and to load its next tiles meanwhile
        assert "wgmma" in ptx and re.search(r"cp\.async\.cg\.shared\.global .*0x10", ptx)
        return
    assert int(re.search(r"Used (\d+) registers", log)[1]) <= 64  # so half of a multiprocessor's threads are busy
    assert re.search(r"ld\.global[\w.:]*\.v4\.b32", ptx)
