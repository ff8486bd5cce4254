"""A child process that runs one task at a time under a timeout, for batches and the DICOM node.

The process is not started by `multiprocessing`, which would run the caller's script again, and
which Dask's workers forbid. Tasks are pickled to its stdin, and return values to its stdout.
"""

import os
import pickle
import queue
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from typing import BinaryIO, TypeVar

from pneumetry.process import configure_interpreter

T = TypeVar("T")
#: Returns a monotonic time in seconds.
Clock = Callable[[], float]

#: The interval at which the deadline and the stop event of a running task are checked.
_POLL_INTERVAL_S = 0.1
#: Ctrl-C is ignored before the first import, because the parent handles it.
_BOOTSTRAP_CODE = (
    "import signal, sys; signal.signal(signal.SIGINT, signal.SIG_IGN); sys.path[:] = sys.argv[1:]; "
    f"from {__name__} import serve_tasks; serve_tasks()"
)


class WorkerCrashError(Exception):
    """The worker process exited before its task returned."""


class TaskTimeoutError(Exception):
    """A task exceeded its timeout, and the worker process was killed."""


class TaskCancelledError(Exception):
    """The stop event was set during a task, and the worker process was killed."""


class WorkerProcess:
    """A child process that persists between tasks, so that its models stay loaded.

    It is restarted for the next task after it has exited. It exits as soon as its parent does,
    even during a task. Only one thread may use an instance at a time.

    Args:
        warm_up: A picklable function that each new process calls, unless a task is already
            waiting. Its exceptions are ignored.
        clock: The source of time for timeouts.
    """

    def __init__(
        self, warm_up: Callable[[], object] | None = None, *, clock: Clock = time.monotonic
    ) -> None:
        self._warm_up = warm_up
        self._clock = clock
        self._process: subprocess.Popen[bytes] | None = None

    def start_process(self) -> subprocess.Popen[bytes]:
        """Start the process unless it is running, and return it without waiting for it."""
        if self._process is None or self._process.poll() is not None:
            self.close()
            self._process = subprocess.Popen(
                [sys.executable, "-c", _BOOTSTRAP_CODE, *sys.path],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env={"OPENBLAS_NUM_THREADS": "1", **os.environ},
            )
            with suppress(OSError):  # If it has already exited, the first task reports the crash.
                _send_request(self._process, self._warm_up)
        return self._process

    def run_task(
        self, task: Callable[[], T], timeout_s: float, stop_event: threading.Event | None = None
    ) -> T:
        """Call the picklable function `task` in the process, and return its value.

        Raises:
            TaskTimeoutError: `timeout_s` has elapsed, including any time to start the process.
            TaskCancelledError: `stop_event` is set.
            WorkerCrashError: The process exited, which it also does if `task` raises.
        """
        deadline_s = self._clock() + timeout_s
        process = self.start_process()
        # Pipes have no portable timeout, so another thread blocks on them until the process ends.
        with ThreadPoolExecutor(1) as executor:
            response = executor.submit(_request_result, process, task)
            try:
                self._wait_for_response(response, deadline_s, stop_event)
                return response.result()
            except BaseException:
                process.kill()
                wait([response])
                self.close()
                raise

    def close(self) -> None:
        """Kill the process, wait for it to exit, and close its pipes."""
        if process := self._process:
            self._process = None
            process.kill()
            with suppress(OSError), process:  # Closing stdin fails if a request is still buffered.
                pass

    def _wait_for_response(
        self, response: Future[T], deadline_s: float, stop_event: threading.Event | None
    ) -> None:
        while not wait([response], _POLL_INTERVAL_S).done:
            if stop_event and stop_event.is_set():
                raise TaskCancelledError
            if self._clock() > deadline_s:
                raise TaskTimeoutError


def _send_request(process: subprocess.Popen[bytes], function: Callable[[], object] | None) -> None:
    """Write `function` pickled twice, so that the worker can receive it without importing it."""
    assert process.stdin
    pickle.dump(pickle.dumps(function), process.stdin)
    process.stdin.flush()


def _request_result(process: subprocess.Popen[bytes], task: Callable[[], T]) -> T:
    """Send `task` to `process`, and block until it responds or exits."""
    assert process.stdout
    try:
        _send_request(process, task)
        return pickle.load(process.stdout)
    except (EOFError, OSError, pickle.UnpicklingError) as error:
        raise WorkerCrashError from error


def serve_tasks() -> None:
    """Run the worker's main loop. The first request is the warm-up, and the others are tasks."""
    configure_interpreter()
    request_stream = os.fdopen(os.dup(sys.stdin.fileno()), "rb")
    response_stream = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    # Output that a library prints goes to stderr, where it cannot corrupt a response.
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    requests: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    threading.Thread(target=_receive_requests, args=(request_stream, requests), daemon=True).start()

    with suppress(Exception):  # The first task reports whatever makes the warm-up fail.
        warm_up = pickle.loads(requests.get())
        if warm_up and requests.empty():
            warm_up()
    while True:
        task = pickle.loads(requests.get())
        response = pickle.dumps(task())
        with suppress(BrokenPipeError):
            response_stream.write(response)
            response_stream.flush()


def _receive_requests(stream: BinaryIO, requests: queue.SimpleQueue[bytes]) -> None:
    """Enqueue each request, and exit the process when the parent's end of `stream` closes."""
    try:
        while True:
            requests.put(pickle.load(stream))
    finally:
        os._exit(0)
