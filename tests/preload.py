"""What the fork server imports once, so that the tests' hundreds of ranks need not."""

import gc
import importlib.util

import torch

for name in ("tests.ranks", "torch._dynamo", "torch._inductor.compile_fx", "torch.utils.cpp_extension"):
    importlib.import_module(name)
# On a GPU, DeepSpeed would start CUDA, which no forked process can use.
if torch.version.cuda is None and importlib.util.find_spec("deepspeed"):
    for name in ("auto_ep_config", "auto_ep_layer"):
        importlib.import_module(f"deepspeed.module_inject.{name}")
gc.freeze()
