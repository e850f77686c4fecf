"""Runs at the start of every Python that the tests launch, and shortens a small job by a third."""

import atexit
import gc
import sys

# At its default, the collector keeps rescanning the millions of objects that importing and tracing make.
gc.set_threshold(100_000)


@atexit.register
def _skip_the_last_collection():
    if "triton" not in sys.modules:  # which would report its objects as leaked
        gc.freeze()
