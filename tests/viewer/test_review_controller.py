"""Tests of reviewing a study's cases."""

import pytest
from PySide6.QtCore import Qt
from PySide6.QtTest import QTest
from viewer_helpers import LEFT_BUTTON, open_path, press_keys, read_case_rows

from pneumetry.storage.studies import read_study_cases


@pytest.mark.slow
def test_review_keys_store_state_and_comment(window, study_directory):
    comment = "<b>a vein"
    first_directory = open_path(window, study_directory).directory
    QTest.mouseClick(window.case_list.comment_input, LEFT_BUTTON)
    press_keys(window, comment)
    QTest.keyClick(window.case_list.comment_input, Qt.Key.Key_Return)
    press_keys(window, "a")
    second_directory = window.session.document.directory
    press_keys(window, "A", Qt.KeyboardModifier.ShiftModifier)
    window.review_controller.write_executor.shutdown()

    cases = read_study_cases(study_directory)
    reviews = {case.folder: (case.review, case.comment) for case in cases}
    assert reviews[first_directory] == ("accepted", comment)
    assert reviews[second_directory] == ("excluded", "")
    window.case_list.filter_input.setText("vein")
    [(case_id, *_, review_cell, comment_cell)] = read_case_rows(window)
    assert (case_id, review_cell, comment_cell) == (first_directory.name, "accepted", comment)
