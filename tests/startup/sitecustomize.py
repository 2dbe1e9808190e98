"""Python runs this in each process that a test starts, and most of them do little but import."""

import atexit
import gc
import os
import sys

# Searching the imported objects for cycles, at the start and at the exit, is a third of that time.
gc.set_threshold(200_000)
atexit.register(gc.freeze)

if sys.argv[0].endswith("default_worker.py"):
    import forkserver

    if address := os.environ.get(forkserver.FOR_RAY_WORKERS):
        forkserver.proxy(address, sys.argv)
