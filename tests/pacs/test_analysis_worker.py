"""The node's worker process: its warm-up, timeout and cancellation."""

from contextlib import closing
from functools import partial

import pydicom
import pytest
from pacs_helpers import list_modalities, make_chest_series, send_datasets, wait_until
from worker_helpers import JumpingClock, call_after_first_hang, list_worker_processes

from pneumetry import load_study
from pneumetry.pacs.analysis_worker import AnalysisWorker, analyze_received_series, warm_up_worker
from pneumetry.pacs.series_storage import is_series_state_current


def list_series_directories(harness):
    return {path.parent for path in harness.received_files}


def test_warm_up_reaches_dicom_export(harness, monkeypatch):
    exported = []
    monkeypatch.setattr(
        pydicom.Dataset, "save_as", lambda dataset, *_, **__: exported.append(dataset)
    )
    warm_up_worker(harness.settings)
    assert list_modalities(exported) == ["DOC", "SEG", "SR"]


@pytest.mark.slow
def test_hung_series_fails_without_retry_and_next_series_is_analyzed(harness, phantom, tmp_path):
    marker_path = tmp_path / "hung"
    with harness.run_listener() as port:
        send_datasets(port, make_chest_series(phantom, 1) + make_chest_series(phantom, 2))
    worker = AnalysisWorker(
        harness.settings,
        analyze_series=partial(call_after_first_hang, marker_path, analyze_received_series),
        clock=JumpingClock(marker_path),
    )
    with closing(worker), harness.run_node(analyze_series=worker):
        # A series whose state is current is not analyzed again, even after a restart.
        wait_until(lambda: all(map(is_series_state_current, list_series_directories(harness))))

    timeout_message, success_message = harness.messages
    assert "case-0001: failed. The analysis exceeded the time limit of 1200 s" in timeout_message
    assert success_message == "case-0002: measured, from 4 images."
    hung_row, analyzed_row = load_study(harness.study_directory).rows
    assert (hung_row["status"], analyzed_row["status"]) == ("failed", "ok")
    assert "time limit of 1200 s" in hung_row["message"]


@pytest.mark.slow
def test_stopping_node_kills_analysis_and_leaves_series_pending(harness, phantom, tmp_path):
    marker_path = tmp_path / "hung"
    with harness.run_listener() as port:
        send_datasets(port, make_chest_series(phantom))
    analyze_series = partial(call_after_first_hang, marker_path, analyze_received_series)
    with closing(AnalysisWorker(harness.settings, analyze_series=analyze_series)) as worker:
        with harness.run_node(analyze_series=worker):
            wait_until(marker_path.exists)
        assert not list_worker_processes()
    assert harness.messages == []
    assert not any(map(is_series_state_current, list_series_directories(harness)))
