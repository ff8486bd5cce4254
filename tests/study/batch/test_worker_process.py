"""The worker process that batches and the DICOM node share."""

import os
import subprocess
import sys
import threading
from contextlib import closing
from functools import partial

import psutil
import pytest
from worker_helpers import JumpingClock, simulate_crash, simulate_hang

from pneumetry.study.batch.worker_process import (
    TaskCancelledError,
    TaskTimeoutError,
    WorkerCrashError,
    WorkerProcess,
)

TIMEOUT_S = 120


@pytest.fixture
def worker():
    with closing(WorkerProcess()) as worker:
        yield worker


def test_worker_reuses_child_process_until_closed(worker):
    process_id = worker.run_task(os.getpid, TIMEOUT_S)
    assert process_id != os.getpid()
    assert worker.run_task(os.getpid, TIMEOUT_S) == process_id
    worker.close()
    assert not psutil.pid_exists(process_id)


def test_worker_separates_printed_output_from_response(worker):
    assert worker.run_task(partial(print, "library output", flush=True), TIMEOUT_S) is None
    assert worker.run_task(partial(abs, -1), TIMEOUT_S) == 1


def test_worker_restarts_after_crash(worker):
    with pytest.raises(WorkerCrashError):
        worker.run_task(simulate_crash, TIMEOUT_S)
    assert worker.run_task(partial(abs, -1), TIMEOUT_S) == 1


def test_worker_kills_process_at_timeout_and_restarts(tmp_path):
    marker_path = tmp_path / "hung"
    with closing(WorkerProcess(clock=JumpingClock(marker_path))) as worker:
        hung_process_id = worker.run_task(os.getpid, TIMEOUT_S)
        with pytest.raises(TaskTimeoutError):
            worker.run_task(partial(simulate_hang, marker_path), TIMEOUT_S)
        assert not psutil.pid_exists(hung_process_id)
        assert worker.run_task(os.getpid, TIMEOUT_S) != hung_process_id


def test_worker_kills_process_when_stop_event_is_set(worker, tmp_path):
    process_id = worker.run_task(os.getpid, TIMEOUT_S)
    stop_event = threading.Event()
    stop_event.set()
    with pytest.raises(TaskCancelledError):
        worker.run_task(partial(simulate_hang, tmp_path / "hung"), TIMEOUT_S, stop_event)
    assert not psutil.pid_exists(process_id)


def test_worker_warms_up_before_any_task(tmp_path):
    fifo_path = tmp_path / "fifo"
    os.mkfifo(fifo_path)
    with closing(WorkerProcess(partial(fifo_path.write_text, "warm"))) as worker:
        worker.start_process()
        assert fifo_path.read_text() == "warm"  # This blocks until the warm-up has written.
        assert worker.run_task(partial(abs, -1), TIMEOUT_S) == 1


def test_worker_exits_during_task_when_parent_is_killed():
    task_code = (
        f"import threading; print('running', flush=True); threading.Event().wait({TIMEOUT_S})"
    )
    script = (
        "from functools import partial\n"
        "from pneumetry.study.batch.worker_process import WorkerProcess\n"
        f"WorkerProcess().run_task(partial(exec, {task_code!r}, {{}}), {TIMEOUT_S})"
    )
    with subprocess.Popen([sys.executable, "-c", script], stderr=subprocess.PIPE) as parent:
        assert parent.stderr.readline() == b"running\n"
        parent.kill()
        # The worker has inherited stderr, so the pipe closes only when the worker has exited too.
        assert parent.communicate(timeout=TIMEOUT_S / 2)[1] == b""
