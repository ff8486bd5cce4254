"""Tests of the order of a reader's cases, and of the two rounds of `ReadingList`."""

import shutil
from itertools import pairwise
from pathlib import Path

from assertions import assert_input_error
from hypothesis import given
from hypothesis import strategies as st

from pneumetry.storage.readings import ReaderAssessment, load_readings, save_reading
from pneumetry.storage.studies import StudyCase
from pneumetry.viewer.model.reading_list import ReadingList, shuffle_cases


def make_case(directory, **cells):
    return StudyCase(directory.name, directory, {"status": "ok", **cells})


@given(st.integers(0, 2**32 - 1), st.integers(2, 6), st.integers(1, 4))
def test_shuffle_cases_separates_scans_of_one_patient(seed, patient_count, visit_count):
    cases = [
        make_case(Path(f"{patient}-{visit}"), patient=str(patient))
        for patient in range(patient_count)
        for visit in range(visit_count)
    ]
    shuffled_cases = shuffle_cases(cases, seed)
    assert shuffled_cases == shuffle_cases(cases[::-1], seed)
    assert sorted(case.id for case in shuffled_cases) == [case.id for case in cases]
    assert all(first.patient != second.patient for first, second in pairwise(shuffled_cases))


def test_shuffle_cases_order_depends_on_seed():
    cases = [make_case(Path(name)) for name in "abcdefgh"]
    orders = {tuple(case.id for case in shuffle_cases(cases, seed)) for seed in range(20)}
    assert len(orders) == 20


def test_reading_list_requires_estimates_first_and_separates_readers(result_directory, tmp_path):
    legacy, pending, excluded, rated = (
        shutil.copytree(result_directory, tmp_path / name) for name in "abcd"
    )
    cases = [*map(make_case, (rated, legacy, pending)), make_case(excluded, review="excluded")]
    # Format 1 allowed a rating before every case had an estimate.
    save_reading(legacy, ReaderAssessment("../R 1", 0, "mild", 4))
    first_list = ReadingList("../R 1", cases)
    second_list = ReadingList("R2", cases)
    with assert_input_error("inconsistent_estimate"):
        first_list.record_estimate(rated, 10, "none")
    first_list.record_estimate(rated, 10, "mild", 7)
    second_list.record_estimate(rated, 40, "severe")
    with assert_input_error("estimates_incomplete"):
        first_list.record_rating(rated, 3)

    resumed_list = ReadingList("../r  1", cases)
    assert resumed_list.case_directories == first_list.case_directories
    assert resumed_list.list_pending_directories() == [pending]
    resumed_list.record_estimate(pending, 0, "none")
    resumed_list.record_rating(rated, 4)
    assert not resumed_list.is_blind
    assert resumed_list.find_next_pending_directory() == pending
    with assert_input_error("estimate_already_recorded"):
        resumed_list.record_estimate(rated, 12, "mild")
    answers = {
        (reading.percent, reading.rating, reading.lobar_score, reading.seed)
        for reading in load_readings(rated)
    }
    assert answers == {(10, 4, 7, first_list.seed), (40, None, None, second_list.seed)}
