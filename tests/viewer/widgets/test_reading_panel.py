"""Tests of the window during a blind reading."""

import pytest
from PySide6.QtTest import QTest
from viewer_helpers import capture_pixels, press_keys, read_case_rows, wait_for_tasks, wait_until


def test_percent_of_zero_selects_none_until_typing_continues(window, result_directory):
    window.file_controller.open_path(result_directory, "R1")
    wait_for_tasks(window)
    panel = window.reading_panel
    QTest.keyClicks(panel.percent_input, "0")
    assert panel.severity_buttons["none"].isChecked()
    assert panel.confirm_button.isEnabled()
    QTest.keyClicks(panel.percent_input, ".5")
    assert not panel.severity_buttons["none"].isChecked()
    assert not panel.confirm_button.isEnabled()


@pytest.mark.slow
def test_blind_reading_hides_model_output_and_identity(window, study_directory):
    window.file_controller.open_path(study_directory, "R1")
    wait_for_tasks(window)
    press_keys(window, "h3")  # The overlay and rating shortcuts must have no effect.
    assert not window.measurements_panel.isVisible()
    assert not window.correction_toolbar.isVisible()
    assert read_case_rows(window) == [[f"Case {number}", ""] for number in range(1, 5)]

    window.file_controller.open_case(study_directory / "d")
    wait_until(lambda: window.is_idle)
    assert not window.patient_label.isVisible()
    for view in (*window.view_grid.slice_views, window.view_grid.volume_view):
        bgr = capture_pixels(view)
        assert not (bgr[..., 2] > bgr[..., 0] + 20).any()
    assert not (study_directory / "d/readings").exists()
