"""Thread pools for slice-wise work. NumPy, OpenCV and the image decoders release the GIL."""

import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_EXCEPTION, Executor, ThreadPoolExecutor, wait
from contextlib import contextmanager
from typing import TypeVar

import cv2

_Input = TypeVar("_Input")
_Output = TypeVar("_Output")

_max_thread_count = 8


def get_core_count() -> int:
    """Return the number of CPU cores on which this process may run."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def set_max_thread_count(max_thread_count: int) -> None:
    """Limit `get_thread_count` and disable OpenCV's threads, in one of several worker processes."""
    global _max_thread_count
    _max_thread_count = max_thread_count
    cv2.setNumThreads(1)


def get_thread_count() -> int:
    """Return the number of threads to use: one per core, up to the process's limit."""
    return min(get_core_count(), _max_thread_count)


@contextmanager
def open_background_executor() -> Iterator[Executor]:
    """Yield a single-thread executor, for tasks that can use a core which the caller leaves idle.

    On exit, a running task is awaited and pending tasks are cancelled.
    """
    executor = ThreadPoolExecutor(1)
    try:
        yield executor
    finally:
        executor.shutdown(cancel_futures=True)


def map_in_threads(function: Callable[[_Input], _Output], items: Iterable[_Input]) -> list[_Output]:
    """Return `function(item)` for each item, in order. An exception or Ctrl-C cancels the rest."""
    if get_thread_count() == 1:
        return list(map(function, items))
    executor = ThreadPoolExecutor(get_thread_count())
    try:
        futures = [executor.submit(function, item) for item in items]
        # Unlike `executor.map`, this wakes the calling thread once instead of once per item.
        wait(futures, return_when=FIRST_EXCEPTION)
    finally:
        executor.shutdown(cancel_futures=True)
    return [future.result() for future in futures]
