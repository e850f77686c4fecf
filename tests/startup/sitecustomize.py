"""Runs at the start of every Python that the tests launch, and shortens a small job by a third."""

import atexit
import gc

# At its default, the collector keeps rescanning the millions of objects that importing and tracing make.
gc.set_threshold(100_000)
atexit.register(gc.freeze)  # or it scans them all again on the way out
