"""Running the tasks of a batch in a pool of local worker processes.

A worker has one task at a time, so a crash or a timeout fails only the task that caused it.
The default size of the pool depends on the cores and on the memory that the container allows.
"""

import logging
import queue
import re
import threading
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import psutil

from pneumetry.imaging.threads import get_core_count, set_max_thread_count
from pneumetry.study.batch.case_runner import BatchSettings, JobOutcome
from pneumetry.study.batch.worker_process import (
    Clock,
    TaskTimeoutError,
    WorkerCrashError,
    WorkerProcess,
)

#: A `ScanJob` or a `VisitPair`: any picklable object with an `id`, which prefixes its log records.
WorkerTask = Any
#: It reports a failure in its outcome, and does not raise.
TaskFunction = Callable[[WorkerTask, BatchSettings], JobOutcome]
#: The index and the outcome of each task, in order of completion. Closing it cancels the others.
IndexedOutcomes = Generator[tuple[int, JobOutcome], None, None]
#: Applies a function to each task.
TaskRunner = Callable[[TaskFunction, Sequence[WorkerTask]], IndexedOutcomes]

#: Several times the duration of the slowest method on one core, for 1,000 slices.
DEFAULT_CASE_TIMEOUT_S = 1200
WORKER_CRASH_OUTCOME = JobOutcome(
    "The worker process crashed on this case, possibly because it ran out of memory."
)
#: Sufficient for a scan of 1,000 slices.
_MEMORY_PER_WORKER_BYTES = 2 * 2**30
#: The files that hold the limit and the usage, by the controller field of /proc/self/cgroup.
_CGROUP_FILENAMES = {
    "": ("memory.max", "memory.current"),  # cgroup v2
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes"),  # cgroup v1
}


def build_timeout_outcome(timeout_s: float) -> JobOutcome:
    """Return the outcome of a task that was killed after `timeout_s`."""
    return JobOutcome(
        f"The case exceeded the time limit of {timeout_s:g} s. If the scan is large or the machine "
        "is slow, increase --time-limit."
    )


def run_task_in_worker(
    worker: WorkerProcess,
    function: TaskFunction,
    task: WorkerTask,
    settings: BatchSettings,
    *,
    thread_count: int,
    timeout_s: float,
    stop_event: threading.Event | None = None,
) -> JobOutcome:
    """Return `function(task, settings)` from `worker`, or a failure if it crashes or times out."""
    log_level = logging.getLogger("pneumetry").level
    call = partial(_configure_and_run_task, function, task, settings, thread_count, log_level)
    try:
        return worker.run_task(call, timeout_s, stop_event)
    except TaskTimeoutError:
        return build_timeout_outcome(timeout_s)
    except WorkerCrashError:
        return WORKER_CRASH_OUTCOME


def _configure_and_run_task(
    function: TaskFunction,
    task: WorkerTask,
    settings: BatchSettings,
    thread_count: int,
    log_level: int,
) -> JobOutcome:
    """Apply the thread limit and the parent's log level in the worker, and run `task`."""
    set_max_thread_count(thread_count)
    if log_level != logging.NOTSET:
        logging.basicConfig(format=f"{task.id} %(name)s: %(message)s", force=True)
        logging.getLogger("pneumetry").setLevel(log_level)
    return function(task, settings)


def compute_default_worker_count() -> int:
    """Return the number of cores, limited by the available memory, and at least 1."""
    max_count_by_memory = get_available_memory_bytes() // _MEMORY_PER_WORKER_BYTES
    return max(min(get_core_count(), max_count_by_memory), 1)


@contextmanager
def open_local_pool(
    worker_count: int | None,
    settings: BatchSettings,
    timeout_s: float,
    *,
    clock: Clock = time.monotonic,
) -> Iterator[TaskRunner]:
    """Yield a task runner with up to `worker_count` processes, and kill them on exit.

    If `worker_count` is 0, tasks run in this process, without a timeout. If it is `None`, it is
    `compute_default_worker_count()`.
    """
    if worker_count == 0:
        yield partial(_run_tasks_in_process, settings)
        return
    with ExitStack() as stack:
        workers = [
            stack.enter_context(closing(WorkerProcess(clock=clock)))
            for _ in range(worker_count or compute_default_worker_count())
        ]
        yield _LocalPool(workers, settings, timeout_s).run_tasks


def _run_tasks_in_process(
    settings: BatchSettings, function: TaskFunction, tasks: Sequence[WorkerTask]
) -> IndexedOutcomes:
    for index, task in enumerate(tasks):
        yield index, function(task, settings)


class _LocalPool:
    """Dispatches tasks to idle workers, from one thread per worker."""

    def __init__(
        self, workers: list[WorkerProcess], settings: BatchSettings, timeout_s: float
    ) -> None:
        self._settings = settings
        self._timeout_s = timeout_s
        self._worker_count = len(workers)
        # The most recently used worker is reused first, so that no process starts needlessly.
        self._idle_workers: queue.LifoQueue[WorkerProcess] = queue.LifoQueue()
        for worker in workers:
            self._idle_workers.put(worker)

    def run_tasks(self, function: TaskFunction, tasks: Sequence[WorkerTask]) -> IndexedOutcomes:
        """Apply `function` to each task, with the cores divided among the busy workers."""
        if not tasks:
            return
        thread_count = max(get_core_count() // min(self._worker_count, len(tasks)), 1)
        stop_event = threading.Event()
        run_task = partial(self._run_task, function, thread_count, stop_event)
        executor = ThreadPoolExecutor(self._worker_count)
        try:
            indices = {executor.submit(run_task, task): index for index, task in enumerate(tasks)}
            for future in as_completed(indices):
                yield indices[future], future.result()
        finally:
            stop_event.set()
            executor.shutdown(cancel_futures=True)

    def _run_task(
        self,
        function: TaskFunction,
        thread_count: int,
        stop_event: threading.Event,
        task: WorkerTask,
    ) -> JobOutcome:
        worker = self._idle_workers.get()
        try:
            return run_task_in_worker(
                worker,
                function,
                task,
                self._settings,
                thread_count=thread_count,
                timeout_s=self._timeout_s,
                stop_event=stop_event,
            )
        finally:
            self._idle_workers.put(worker)


def get_available_memory_bytes(filesystem_root: Path = Path("/")) -> int:
    """Return the minimum of the machine's available memory and that of each enclosing cgroup.

    `filesystem_root` is the directory that contains Linux's `proc` and `sys`.
    """
    return min([psutil.virtual_memory().available, *_iter_cgroup_available_bytes(filesystem_root)])


def _iter_cgroup_available_bytes(filesystem_root: Path) -> Iterator[int]:
    """Yield the memory left under the limit of this process's cgroup, and of each ancestor."""
    membership_path = filesystem_root / "proc/self/cgroup"
    if not membership_path.exists():
        return
    for line in membership_path.read_text().splitlines():
        _, controller, cgroup_name = line.split(":", 2)
        if controller not in _CGROUP_FILENAMES:
            continue
        limit_filename, usage_filename = _CGROUP_FILENAMES[controller]
        cgroup_path = Path(cgroup_name.lstrip("/"))
        for relative_path in (cgroup_path, *cgroup_path.parents):
            directory = filesystem_root / "sys/fs/cgroup" / controller / relative_path
            with suppress(OSError, ValueError):  # The cgroup is not visible, or its limit is "max".
                limit_bytes = int((directory / limit_filename).read_text())
                usage_bytes = int((directory / usage_filename).read_text())
                yield limit_bytes - usage_bytes + _read_reclaimable_bytes(directory)


def _read_reclaimable_bytes(cgroup_directory: Path) -> int:
    """Return the size of the inactive page cache, which counts as usage but can be reclaimed."""
    statistics_path = cgroup_directory / "memory.stat"
    statistics = statistics_path.read_text() if statistics_path.exists() else ""
    return max(map(int, re.findall(r"inactive_file (\d+)", statistics)), default=0)
