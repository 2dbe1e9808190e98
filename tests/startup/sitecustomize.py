"""Python runs this in each process that a test starts, and most of them do little but import.

Searching the imported objects for cycles, on the way in and out, is a third of that time.
"""

import atexit
import gc

gc.set_threshold(200_000)
atexit.register(gc.freeze)
