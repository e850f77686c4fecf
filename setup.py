"""Builds the C++ extension. Everything else about the package is in pyproject.toml."""

from glob import glob

from pybind11.setup_helpers import Pybind11Extension
from setuptools import setup

native = Pybind11Extension(
    "megatron_lite.data._native",
    ["csrc/bindings.cpp"],
    depends=sorted(glob("csrc/*.h")),
    cxx_std=17,
    extra_compile_args=["-ffp-contract=off"],  # a fused multiply-add would break a blend's ties differently on Arm
)
setup(ext_modules=[native])
