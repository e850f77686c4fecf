"""Small, fast 3D-parallel training in which the layout never changes the result.

The names in `__all__` are the public API, which docs/library.md describes. All modules below this one are private,
but for `harness`, which needs lm-evaluation-harness.
"""

import importlib
from typing import TYPE_CHECKING, Any

import megatron_lite.utils.machine  # noqa: F401 (notes when the program started)

__all__ = [
    "IGNORED_LABEL",
    "MLP",
    "BlockInfo",
    "Callback",
    "ColumnParallelLinear",
    "Cost",
    "Decoder",
    "Family",
    "HeadOutputs",
    "LogicalTensor",
    "Loss",
    "Metric",
    "MicroBatch",
    "Model",
    "Objective",
    "Optimizer",
    "ParamGroup",
    "Projection",
    "RMSNorm",
    "Row",
    "RowParallelLinear",
    "Samples",
    "ShardedModule",
    "Sharding",
    "TensorParallelGroup",
    "TrainResult",
    "Trainer",
    "TransformerLayer",
    "UserError",
    "VocabParallelEmbedding",
    "VocabParallelHead",
    "head_share",
    "read_weights",
    "register_family",
    "register_optimizer",
    "run_command",
    "split_heads",
    "train",
    "verify",
]

if TYPE_CHECKING:
    from megatron_lite.public import *  # noqa: F403
else:

    def __getattr__(name: str) -> Any:
        """Imports a public name on first use, so that the data tools start without torch."""
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module("megatron_lite.public"), name)
