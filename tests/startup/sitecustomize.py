"""Spares every process of the test suite work that it would do again and again. conftest.py puts it on their path."""

import atexit
import functools
import gc
import importlib.metadata

# Imports and tracing make millions of objects, which the default threshold has the collector walk over and over.
gc.set_threshold(200_000)
atexit.register(gc.freeze)
# Every Trainer reads the entry points of all installed packages.
importlib.metadata.entry_points = functools.cache(importlib.metadata.entry_points)
