"""Batches on a Dask cluster, which listens on free ports of the loopback."""

import os
import signal
import subprocess
import sys
from functools import partial

import pytest
from assertions import assert_input_error
from worker_helpers import JumpingClock, list_worker_processes, send_signal_once

from pneumetry.study.batch.cluster import open_cluster_pool
from pneumetry.study.batch.workers import DEFAULT_CASE_TIMEOUT_S


@pytest.fixture
def cluster():
    """A scheduler without workers. `cluster.scale` starts workers in this process."""
    import distributed

    with distributed.LocalCluster(
        n_workers=0,
        threads_per_worker=1,
        processes=False,
        protocol="tcp",
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard_address": "127.0.0.1:0", "allowed_failures": 0},
    ) as cluster:
        yield cluster
    for process in list_worker_processes():  # Otherwise they would live as long as pytest.
        process.kill()
        process.wait()


@pytest.fixture
def dask_worker_process(cluster, tmp_path):
    """A Dask worker of `cluster` in a process of its own."""
    command = [sys.executable, "-m", "dask", "worker", cluster.scheduler_address, "--nthreads=1"]
    command += ["--no-nanny", "--no-dashboard", "--host=127.0.0.1"]
    command += ["--dashboard-address=127.0.0.1:0"]
    # It must be able to import `worker_helpers`.
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    with subprocess.Popen(
        command, stderr=subprocess.DEVNULL, cwd=tmp_path, env=environment
    ) as process:
        yield process
        process.kill()


def test_batch_reports_cluster_without_workers_and_times_out(write_case_list, run_batch, cluster):
    messages = []
    with assert_input_error("no_cluster_workers") as raised:
        run_batch(
            write_case_list("a,a.nii"),
            scheduler=cluster.scheduler_address,
            time_limit_s=0.5,
            progress=messages.append,
        )
    assert "0.5 s" in str(raised.value)
    assert any("Waiting for a Dask worker" in message for message in messages)


@pytest.mark.slow
def test_batch_runs_cases_on_cluster(write_case_list, run_batch, cluster):
    cluster.scale(1)
    report = run_batch(write_case_list("a,a.nii"), scheduler=cluster.scheduler_address)
    assert report.get_column("status") == ["ok"]


@pytest.mark.slow
@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGSTOP], ids=["crash", "hang"])
def test_cluster_retries_case_of_lost_dask_worker(
    run_batch_with_fault, batch_settings, cluster, dask_worker_process, tmp_path, signal_number
):
    marker_path = tmp_path / "signalled"
    inject_fault = partial(send_signal_once, dask_worker_process.pid, signal_number, marker_path)
    # A crash must be detected without a timeout, so only the hang advances the clock.
    clock = JumpingClock(marker_path) if signal_number == signal.SIGSTOP else lambda: 0

    def replace_lost_worker(_waiting_message):
        if marker_path.exists():
            cluster.scale(1)

    with open_cluster_pool(
        cluster.scheduler_address,
        batch_settings,
        DEFAULT_CASE_TIMEOUT_S,
        replace_lost_worker,
        poll_interval_s=0.05,
        clock=clock,
    ) as run_tasks:
        report = run_batch_with_fault(run_tasks, "a", inject_fault)
    assert marker_path.exists()
    assert report.get_column("status") == ["ok"] * 3
