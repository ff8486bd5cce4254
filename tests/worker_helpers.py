"""Faults to inject into worker processes, which cannot import the test modules themselves."""

import os
import signal
import threading

import psutil

#: It exceeds every timeout.
CLOCK_JUMP_S = 10**7


def simulate_crash():
    """End this process as the out-of-memory killer does."""
    os.kill(os.getpid(), signal.SIGKILL)


def simulate_hang(marker_path):
    """Create `marker_path`, and block forever."""
    marker_path.touch()
    threading.Event().wait()


def send_signal_once(process_id, signal_number, marker_path):
    """Create `marker_path` and send the signal, unless `marker_path` exists."""
    if not marker_path.exists():
        marker_path.touch()
        os.kill(process_id, signal_number)


def run_task_with_fault(case_id, inject_fault, function, task, settings):
    """Call a batch's task function, after `inject_fault` if the task is of `case_id`."""
    if task.id == case_id:
        inject_fault()
    return function(task, settings)


def call_after_first_hang(marker_path, function, *arguments):
    """Hang unless `marker_path` exists, and otherwise return `function(*arguments)`."""
    if not marker_path.exists():
        simulate_hang(marker_path)
    return function(*arguments)


class JumpingClock:
    """A clock that stands still, and jumps once, after the first reading that finds `marker_path`.

    So only the task that creates the marker times out, and at once, however busy the machine is.
    """

    def __init__(self, marker_path):
        self._marker_path = marker_path
        self._now_s = 0

    def __call__(self):
        now_s = self._now_s
        if self._marker_path.exists():
            self._now_s = CLOCK_JUMP_S
        return now_s


def list_worker_processes():
    """Return the live worker processes that are children of this process."""
    return [
        child
        for child in psutil.Process().children()
        if child.status() != psutil.STATUS_ZOMBIE and "serve_tasks()" in " ".join(child.cmdline())
    ]
