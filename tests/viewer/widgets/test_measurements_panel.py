"""Tests of the measurements panel, with its summary and slice profile."""

import numpy as np
import pytest
from editing_helpers import CONSOLIDATION_VOXEL
from PySide6.QtCore import QPoint, Qt
from PySide6.QtTest import QTest
from PySide6.QtWidgets import QApplication
from viewer_helpers import (
    LEFT_BUTTON,
    NO_MODIFIER,
    click_voxel,
    drag_mouse,
    invoke_action,
    press_keys,
    to_view_position,
    trace_points,
    wait_for_tasks,
)

from pneumetry import load_result


def erase_sphere(window, axial_view):
    press_keys(window, "d")
    trace_points(window, axial_view, CONSOLIDATION_VOXEL, np.add(CONSOLIDATION_VOXEL, (0, 0, 25)))
    assert window.session.has_unsaved_edits


def test_measurements_follow_edits_and_closing_saves_them(window, document, axial_view):
    panel = window.measurements_panel
    _, right_percent_cell, _ = panel.slice_table.cell_labels[0]
    initial_slice_text = right_percent_cell.text()
    initial_scan_percent = document.record.measurements.both.lesion_percent
    press_keys(window, "e]]")
    start = to_view_position(axial_view, CONSOLIDATION_VOXEL - 8)
    end = to_view_position(axial_view, CONSOLIDATION_VOXEL + 2)
    drag_mouse(axial_view, start, end)
    assert float(right_percent_cell.text()) < float(initial_slice_text) - 3
    press_keys(window, "z", Qt.KeyboardModifier.ControlModifier)
    assert right_percent_cell.text() == initial_slice_text
    press_keys(window, "x")
    click_voxel(window, axial_view, CONSOLIDATION_VOXEL)
    assert float(right_percent_cell.text()) < 2

    headline = panel.headline_label.text()
    window.close()
    wait_for_tasks(window)
    saved_percent = load_result(document.directory).measurements.both.lesion_percent
    assert not window.isVisible()
    assert headline == f"{saved_percent:.1f}% involved"
    assert saved_percent < initial_scan_percent / 2


def test_unsaved_lobe_scores_equal_saved_scores_or_are_withheld(window, axial_view):
    def read_scores():
        return [cells[-1].text() for cells in window.measurements_panel.lobe_table.cell_labels]

    erase_sphere(window, axial_view)
    unsaved_scores = read_scores()
    invoke_action(window, "save")
    assert set(unsaved_scores) - {"0", "n/a"}
    for unsaved_score, saved_score in zip(unsaved_scores, read_scores(), strict=True):
        assert unsaved_score in (saved_score, "n/a")


@pytest.mark.slow
def test_copy_button_saves_edits_and_copies_new_summary(window, document, axial_view):
    initial_summary = document.record.summary
    erase_sphere(window, axial_view)
    window.measurements_panel.summary_panel.copy_button.click()
    wait_for_tasks(window)
    copied_text = QApplication.clipboard().text()
    assert copied_text != initial_summary
    assert copied_text == load_result(document.directory).summary


def test_click_on_left_of_slice_profile_moves_to_lung_apex(window, document):
    chart = window.measurements_panel.slice_profile
    chart.repaint()
    QTest.mouseClick(chart, LEFT_BUTTON, NO_MODIFIER, QPoint(1, 20))
    lung_voxel_counts = document.label_volume.count_voxels_by_slice()[:, 0]
    assert window.session.cursor[0] == np.flatnonzero(lung_voxel_counts)[-1]
