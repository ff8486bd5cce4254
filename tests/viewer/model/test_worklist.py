"""Tests of the order and the filter of `ReviewWorklist`."""

from pathlib import Path

import pytest

from pneumetry.storage.studies import StudyCase
from pneumetry.viewer.model.worklist import LESION_PERCENT_COLUMN, ReviewWorklist

ROWS = {
    "a": {"warnings": "thick_slices", "lesion_percent": "9"},
    "b": {"warnings": "thick_slices metal", "review": "accepted", "comment": "See Apex"},
    "c": {"status": "failed"},
    "d": {"warnings": "partial_lungs", "lesion_percent": "10"},
    "e": {"warnings": "thick_slices", "lesion_percent": "80"},
}


@pytest.fixture
def worklist():
    return ReviewWorklist(
        StudyCase(case_id, Path(case_id), {"status": "ok", **row}) for case_id, row in ROWS.items()
    )


def join_visible_ids(worklist):
    return "".join(case.id for case in worklist.visible_cases)


def test_worklist_starts_with_unchecked_cases_by_rarest_warning(worklist):
    assert join_visible_ids(worklist) == "daebc"


def test_find_adjacent_directory_skips_failed_case(worklist):
    assert worklist.find_adjacent_directory(Path("d")) == Path("a")
    assert worklist.find_adjacent_directory(Path("b")) is None


def test_percent_column_sorts_numerically_in_descending_order(worklist):
    worklist.sort_by_column(LESION_PERCENT_COLUMN)
    assert join_visible_ids(worklist)[:3] == "eda"


def test_filter_requires_every_word_in_any_letter_case(worklist):
    worklist.sort_by_column(LESION_PERCENT_COLUMN)
    worklist.filter_text = "THICK unchecked"
    assert join_visible_ids(worklist) == "ea"
    assert worklist.find_adjacent_directory(Path("d")) == Path("a")
    worklist.filter_text = "apex"
    assert join_visible_ids(worklist) == "b"
