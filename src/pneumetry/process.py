"""Interpreter settings for a process that runs only pneumetry: the command line or a worker."""

import atexit
import gc
import sys

#: By default, a thread that returns from NumPy or a decoder waits 5 ms for the GIL.
_THREAD_SWITCH_INTERVAL_S = 1e-4
#: Imports and DICOM parsing allocate many objects and create few reference cycles.
_GC_ALLOCATION_THRESHOLD = 50_000


def configure_interpreter() -> None:
    """Switch threads sooner, collect garbage less often, and skip the collection at exit."""
    sys.setswitchinterval(_THREAD_SWITCH_INTERVAL_S)
    gc.set_threshold(_GC_ALLOCATION_THRESHOLD)
    atexit.register(gc.freeze)
