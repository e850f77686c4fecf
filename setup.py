"""Builds the C++ extension. Everything else about the package is in pyproject.toml."""

from glob import glob

from pybind11.setup_helpers import Pybind11Extension
from setuptools import setup

native = Pybind11Extension(
    "megatron_lite.data._native", ["csrc/bindings.cpp"], depends=sorted(glob("csrc/*.h")), cxx_std=17
)
setup(ext_modules=[native])
