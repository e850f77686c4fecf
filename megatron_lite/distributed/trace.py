"""Named ranges in a profiler's trace."""

from contextlib import AbstractContextManager, nullcontext

import torch


def traced(name: str) -> AbstractContextManager[object]:
    """Marks a range of the trace. While no profiler runs, it costs next to nothing."""
    return torch.profiler.record_function(name) if torch.autograd._profiler_enabled() else nullcontext()
