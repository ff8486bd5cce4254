"""Tests of opening, analyzing and exporting from the window."""

import threading

import numpy as np
import pytest
from editing_helpers import CONSOLIDATION_VOXEL, draw_stroke, erase_lesion_mask_externally
from file_helpers import (
    PATIENT_ID,
    convert_hu_to_uint8,
    make_slice_datasets,
    write_dicom_datasets,
    write_nifti_array,
)
from PySide6.QtCore import QMimeData, QPointF, Qt, QUrl
from PySide6.QtGui import QDropEvent
from PySide6.QtTest import QTest
from viewer_helpers import (
    LEFT_BUTTON,
    NO_MODIFIER,
    accept_next_dialog,
    capture_pixels,
    invoke_action,
    open_path,
    press_keys,
    wait_for_tasks,
    wait_until,
)

from pneumetry.editing.brush_tools import BrushSettings
from pneumetry.editing.document import ResultDocument
from pneumetry.storage.results import load_record
from pneumetry.viewer.model import loading


def test_open_path_shows_error_in_colored_banner(window, tmp_path):
    (tmp_path / "empty").mkdir()
    window.file_controller.open_path(tmp_path / "empty")
    wait_for_tasks(window)
    assert "No CT images" in window.banner.message_label.text()
    blue, _, red = capture_pixels(window.banner)[0, 0]
    assert red > blue + 50


def test_open_path_asks_for_moved_scan(window, result_directory):
    (result_directory / "private/source.json").unlink()
    window.file_controller.open_path(result_directory)
    wait_for_tasks(window)
    assert window.banner.buttons[0].text() == "Locate its folder…"


def test_open_path_saves_externally_modified_mask(window, result_directory):
    erase_lesion_mask_externally(result_directory)
    open_path(window, result_directory)
    assert load_record(result_directory).edited


@pytest.mark.slow
def test_dropped_scan_is_analyzed_into_results_directory(window, phantom, tmp_path):
    scan_directory = write_dicom_datasets(tmp_path / "cd", make_slice_datasets(phantom.scan))
    write_dicom_datasets(scan_directory / "thick", make_slice_datasets(phantom.scan, 2)[::2])
    input_paths = sorted(scan_directory.rglob("*"))
    mime_data = QMimeData()
    mime_data.setUrls([QUrl.fromLocalFile(scan_directory)])
    accept_next_dialog()  # It recommends the thinner series.
    drop_action = Qt.DropAction.CopyAction
    window.dropEvent(QDropEvent(QPointF(), drop_action, mime_data, LEFT_BUTTON, NO_MODIFIER))
    wait_for_tasks(window)

    document = window.session.document
    assert document.directory.parent == tmp_path / "results"
    assert len(document.scan.axial) == 60
    assert PATIENT_ID in window.patient_label.text()
    invoke_action(window, "export_pdf")
    invoke_action(window, "export_dicom")
    assert (document.directory / "report.pdf").exists()
    assert (document.directory / "dicom/seg.dcm").exists()
    assert sorted(scan_directory.rglob("*")) == input_paths


def test_cancelled_analysis_writes_nothing(window, phantom_directory, tmp_path, monkeypatch):
    worker_threads = []
    resume_event = threading.Event()
    run_pipeline = loading.run_pipeline

    def wait_and_run_pipeline(*arguments, **keywords):
        worker_threads.append(threading.current_thread())
        resume_event.wait(timeout=60)
        return run_pipeline(*arguments, **keywords)

    monkeypatch.setattr(loading, "run_pipeline", wait_and_run_pipeline)
    window.file_controller.open_path(phantom_directory / "a.nii")
    wait_until(lambda: worker_threads)
    QTest.mouseClick(window.status_bar.cancel_button, LEFT_BUTTON)
    resume_event.set()
    worker_threads[0].join()
    wait_for_tasks(window)
    assert window.session.document is None
    assert not (tmp_path / "results").exists()


@pytest.mark.slow
def test_8_bit_volume_is_analyzed_once_its_window_is_entered(window, phantom, tmp_path):
    pixels = convert_hu_to_uint8(phantom.scan.hu)
    scan_path = write_nifti_array(tmp_path / "scan.nii", pixels, phantom.scan.grid.affine)
    window.file_controller.open_path(scan_path)
    wait_for_tasks(window)
    assert "8-bit" in window.banner.message_label.text()
    assert window.session.document is None

    accept_next_dialog(-1350, 150)
    window.banner.buttons[0].click()
    wait_for_tasks(window)
    document = window.session.document
    assert document.record.scan.hu == "estimated"
    assert np.abs(document.scan.hu - phantom.scan.hu.clip(-1350, 150)).max() <= 4
    assert open_path(window, document.directory).scan.sha256 == document.scan.sha256


@pytest.mark.slow
def test_case_modified_after_prefetch_is_reloaded(window, study_directory):
    first_directory = open_path(window, study_directory).directory
    next_directory = window.session.worklist.find_adjacent_directory(first_directory)
    window.file_controller.prefetcher.executor.submit(lambda: None).result()  # Drain its queue.
    external_volume = ResultDocument(next_directory).label_volume
    draw_stroke(external_volume, BrushSettings(is_eraser=True), CONSOLIDATION_VOXEL)
    press_keys(window, "n")
    labels = window.session.document.label_volume.labels
    np.testing.assert_array_equal(labels, external_volume.labels)
