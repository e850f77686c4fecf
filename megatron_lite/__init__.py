"""Small, fast 3D-parallel training in which the layout never changes the result.

The names in `__all__` are the public API, which docs/library.md describes. All modules below this one are private.
"""

import importlib
import time
from typing import TYPE_CHECKING, Any

IMPORTED_AT = time.time()  # as near to the program's start as we can see

__all__ = [
    "IGNORED_LABEL",
    "BlockInfo",
    "ColumnParallelLinear",
    "Cost",
    "LogicalTensor",
    "MicroBatch",
    "Model",
    "Projection",
    "RMSNorm",
    "RowParallelLinear",
    "Samples",
    "ShardedModule",
    "Sharding",
    "TensorParallelGroup",
    "UserError",
    "VocabParallelEmbedding",
    "VocabParallelHead",
    "head_share",
    "read_weights",
    "run_command",
    "train",
    "verify",
]

if TYPE_CHECKING:
    from megatron_lite.api import *  # noqa: F403
else:

    def __getattr__(name: str) -> Any:
        """They are imported on first use, so that the data tools start without torch."""
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module("megatron_lite.api"), name)
