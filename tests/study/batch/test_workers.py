"""Batches in the pool of local worker processes."""

import signal
import subprocess
import sys
from functools import partial

import pytest
from file_helpers import start_cli_process
from worker_helpers import JumpingClock, list_worker_processes, simulate_crash, simulate_hang

from pneumetry.study.batch.workers import DEFAULT_CASE_TIMEOUT_S, open_local_pool

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("fault", "expected_text"), [("crash", "process crashed"), ("hang", "time limit of 1200 s")]
)
def test_worker_fault_fails_only_its_case(
    run_batch_with_fault, batch_settings, tmp_path, fault, expected_text
):
    marker_path = tmp_path / "hung"
    inject_fault = simulate_crash if fault == "crash" else partial(simulate_hang, marker_path)
    clock = JumpingClock(marker_path)
    with open_local_pool(1, batch_settings, DEFAULT_CASE_TIMEOUT_S, clock=clock) as run_tasks:
        report = run_batch_with_fault(run_tasks, "b", inject_fault)
    assert report.get_column("status") == ["ok", "failed", "ok"]
    assert expected_text in report.rows["b"]["message"]
    assert not list_worker_processes()


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGKILL], ids=["INT", "KILL"])
def test_interrupted_batch_leaves_no_worker_and_resumes(
    write_case_list, run_batch, tmp_path, signal_number
):
    case_list = write_case_list(*(f"{index},a.nii" for index in range(5)))
    options = ["--workers=1", "--method=threshold"]
    with start_cli_process("batch", case_list, "-o", tmp_path / "study", *options) as process:
        assert any(line.startswith("[1/") for line in process.stderr)
        process.send_signal(signal_number)
        # Workers inherit stderr, so the pipe closes only when all of them have exited.
        assert "Traceback" not in process.communicate(timeout=60)[1]
    report = run_batch(case_list)
    assert set(report.get_column("status")) == {"ok"}
    assert "0" not in report.analyzed_ids


def test_batch_runs_from_script_without_main_guard(write_case_list, tmp_path):
    write_case_list("a,a.nii")
    script = "import pneumetry\nprint(pneumetry.batch('cases.csv', 'study', method='threshold'))"
    (tmp_path / "script.py").write_text(script)
    output = subprocess.check_output([sys.executable, "script.py"], cwd=tmp_path, text=True)
    assert output == "<Study: 1 of 1 cases measured>\n"
