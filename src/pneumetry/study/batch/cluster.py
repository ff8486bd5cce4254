"""Running the tasks of a batch on a Dask cluster, whose workers see this machine's paths."""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from pneumetry.errors import InputError, require_extra
from pneumetry.study.batch.case_runner import BatchSettings, JobOutcome
from pneumetry.study.batch.worker_process import Clock, WorkerProcess
from pneumetry.study.batch.workers import (
    WORKER_CRASH_OUTCOME,
    IndexedOutcomes,
    TaskFunction,
    TaskRunner,
    WorkerTask,
    build_timeout_outcome,
    run_task_in_worker,
)

if TYPE_CHECKING:
    from distributed import Client, Future

_CONNECT_TIMEOUT_S = 10
_DEFAULT_POLL_INTERVAL_S = 1
#: The interval between progress messages while the cluster has no worker.
_WAITING_MESSAGE_INTERVAL_S = 60
#: A Dask worker that has not responded this long after a task's timeout is considered hung.
_TIMEOUT_GRACE_PERIOD_S = 20

_thread_state = threading.local()


@contextmanager
def open_cluster_pool(
    scheduler_address: str,
    settings: BatchSettings,
    timeout_s: float,
    on_progress: Callable[[str], None],
    *,
    poll_interval_s: float = _DEFAULT_POLL_INTERVAL_S,
    clock: Clock = time.monotonic,
) -> Iterator[TaskRunner]:
    """Connect to a Dask scheduler, and yield a task runner for its cluster.

    `timeout_s` limits each task, and also the wait for a worker while the cluster has none.
    """
    require_extra("`scheduler=`", "cluster", "distributed")
    import distributed

    try:
        client = distributed.Client(scheduler_address, timeout=_CONNECT_TIMEOUT_S)
    except (OSError, ValueError):
        raise InputError(
            f"No Dask scheduler responds at {scheduler_address}. Check that it is running, and "
            "the address in `scheduler=`.",
            code="scheduler_unreachable",
        ) from None
    with client:
        pool = _ClusterPool(client, settings, timeout_s, on_progress, poll_interval_s, clock)
        yield pool.run_tasks


def _run_task_on_dask_worker(
    function: TaskFunction, task: WorkerTask, settings: BatchSettings, timeout_s: float
) -> JobOutcome:
    """Run `task` in the calling Dask thread's worker process, so that a crash fails no other."""
    if not hasattr(_thread_state, "worker"):
        _thread_state.worker = WorkerProcess()
    return run_task_in_worker(
        _thread_state.worker, function, task, settings, thread_count=1, timeout_s=timeout_s
    )


@dataclass
class _Submission:
    """A task that has been submitted to the scheduler."""

    task_index: int
    #: The Dask worker that runs it, once it has been observed there, and the time of that.
    worker_address: str | None = None
    start_s: float = 0


@dataclass
class _ClusterPool:
    """Submits tasks to a Dask cluster, and detects the Dask workers that crash or hang."""

    client: Client
    settings: BatchSettings
    timeout_s: float
    on_progress: Callable[[str], None]
    poll_interval_s: float
    clock: Clock
    hung_worker_addresses: set[str] = field(default_factory=set)

    def run_tasks(self, function: TaskFunction, tasks: Sequence[WorkerTask]) -> IndexedOutcomes:
        """Apply `function` to each task.

        At most one task per thread is submitted, because Dask fails every task that is assigned
        to a worker that dies. A task whose Dask worker crashes or hangs is retried once, alone.
        """
        import distributed

        pending_indices = deque(range(len(tasks)))
        retried_indices: set[int] = set()
        submissions: dict[Future, _Submission] = {}
        while pending_indices or submissions:
            remaining_count = len(pending_indices) + len(submissions)
            thread_counts = self._get_thread_counts() or self._wait_for_workers(remaining_count)
            while pending_indices and len(submissions) < sum(thread_counts.values()):
                running_indices = {submission.task_index for submission in submissions.values()}
                if running_indices and retried_indices & {pending_indices[0], *running_indices}:
                    break
                index = pending_indices.popleft()
                future = self._submit_task(function, tasks[index], list(thread_counts))
                submissions[future] = _Submission(index)
            with suppress(TimeoutError, distributed.client.FutureCancelledError):
                distributed.wait(
                    list(submissions), self.poll_interval_s, return_when="FIRST_COMPLETED"
                )
            overdue_futures = self._detect_overdue_futures(submissions)
            for future in list(submissions):
                if future in overdue_futures:
                    outcome = build_timeout_outcome(self.timeout_s)
                    is_worker_lost = True
                elif future.done():
                    outcome, is_worker_lost = _collect_outcome(future)
                else:
                    continue
                future.cancel()
                index = submissions.pop(future).task_index
                if is_worker_lost and index not in retried_indices:
                    retried_indices.add(index)
                    pending_indices.append(index)
                else:
                    yield index, outcome

    def _submit_task(
        self, function: TaskFunction, task: WorkerTask, usable_addresses: list[str]
    ) -> Future:
        return self.client.submit(
            _run_task_on_dask_worker,
            function,
            task,
            self.settings,
            self.timeout_s,
            pure=False,
            workers=usable_addresses if self.hung_worker_addresses else None,
        )

    def _get_thread_counts(self) -> dict[str, int]:
        """Return the thread count of each Dask worker that is not hung, by its address."""
        if self.client.status != "running":
            raise InputError(
                "The connection to the Dask scheduler was lost. Restart the scheduler, and repeat "
                "the command.",
                code="scheduler_disconnected",
            )
        return {
            address: thread_count
            for address, thread_count in self.client.nthreads().items()
            if address not in self.hung_worker_addresses
        }

    def _wait_for_workers(self, remaining_task_count: int) -> dict[str, int]:
        """Wait up to `timeout_s` for a usable Dask worker, and return the thread counts."""
        start_s = self.clock()
        next_message_s = start_s
        while not (thread_counts := self._get_thread_counts()):
            now_s = self.clock()
            if now_s - start_s > self.timeout_s:
                raise InputError(
                    f"The Dask cluster has had no workers for {self.timeout_s:g} s. Start a "
                    "worker and repeat the command, or increase `time_limit_s=` to wait longer.",
                    code="no_cluster_workers",
                )
            if now_s >= next_message_s:
                self.on_progress(
                    f"Waiting for a Dask worker: there is none. Cases left: {remaining_task_count}."
                )
                next_message_s = now_s + _WAITING_MESSAGE_INTERVAL_S
            time.sleep(self.poll_interval_s)
        return thread_counts

    def _detect_overdue_futures(self, submissions: dict[Future, _Submission]) -> set[Future]:
        """Return the futures whose Dask worker has not enforced the timeout, and mark it hung."""
        now_s = self.clock()
        addresses_by_key = {
            key: address for address, keys in self.client.processing().items() for key in keys
        }
        overdue_futures = set()
        for future, submission in submissions.items():
            if (address := addresses_by_key.get(future.key)) is None:
                continue
            if address != submission.worker_address:
                submission.worker_address = address
                submission.start_s = now_s
            if now_s - submission.start_s > self.timeout_s + _TIMEOUT_GRACE_PERIOD_S:
                self.hung_worker_addresses.add(address)
                overdue_futures.add(future)
        return overdue_futures


def _collect_outcome(future: Future) -> tuple[JobOutcome, bool]:
    """Return the outcome of a finished future, and whether the cluster failed to run its task."""
    import distributed

    try:
        return future.result(), False
    except distributed.KilledWorker:
        return WORKER_CRASH_OUTCOME, True
    except Exception as error:  # A task function does not raise, so this is the cluster's failure.
        return JobOutcome(f"The Dask cluster failed with {type(error).__name__}."), True
