"""What the fork server imports and probes once, so that the tests' thousands of ranks need not."""

import atexit
import gc
import importlib.util

import torch

# A rank imports the test module that holds its function, and with it that module's references.
_MODULES = ["pytest", "numpy.ma", "tests.ranks", "tests.reference", "torch.utils.tensorboard"]
_MODULES += ["torch._inductor.compile_fx", "torch.utils.cpp_extension", "sympy.physics.units", "sympy.tensor.tensor"]
for name in _MODULES:
    importlib.import_module(name)
# On a GPU, these would start CUDA, which no forked process can use.
if torch.version.cuda is None:
    if importlib.util.find_spec("peft"):
        importlib.import_module("peft")
    if importlib.util.find_spec("deepspeed"):
        for name in ("module_inject.auto_ep_config", "module_inject.auto_ep_layer", "runtime.zero.muon.muon_optimizer"):
            importlib.import_module(f"deepspeed.{name}")
        assert importlib.import_module("deepspeed.ops").__compatible_ops__  # the first reading probes the CPU
gc.freeze()
atexit.register(gc.unfreeze)  # or Triton reports its objects as leaked
