"""`Study`, and which operations save a mask that another program has modified."""

import numpy as np
import pytest
from assertions import assert_input_error
from file_helpers import read_csv_rows, write_nifti_array
from study_helpers import make_small_scan, read_case_rows_by_id

from pneumetry import batch, cohort, load_result, load_study
from pneumetry.study.corrected_cases import write_corrected_case_list


@pytest.fixture
def study(tmp_path):
    make_small_scan(0, tmp_path / "a.nii")
    (tmp_path / "list.csv").write_text("id,image,patient\na,a.nii,p\n")
    return batch(tmp_path / "list.csv", tmp_path / "study", workers=0)


def replace_lesion_mask_file(result_directory):
    """Mark all lung as consolidation in the mask file only, as an external editor would."""
    lungs = load_result(result_directory).lungs
    lesions = np.uint8(2) * (lungs.array > 0)
    write_nifti_array(result_directory / "lesions.nii.gz", lesions, lungs.grid.affine)


def read_modification_times(directory):
    return {path: path.stat().st_mtime_ns for path in (directory, *directory.rglob("*"))}


def test_study_measures_modified_mask_without_writing(study):
    replace_lesion_mask_file(study.folder / "a")
    modification_times = read_modification_times(study.folder)
    loaded = load_study(study.folder)
    [row] = loaded
    assert (row["edited"], row["lesion_percent"]) == (True, 100)
    assert loaded.record("a").edited
    assert [patient.id for patient in loaded.patients] == ["p"]
    assert read_modification_times(study.folder) == modification_times


def test_study_review_writes_table_and_refreshes_rows(study):
    assert study.rows[0]["review"] == "unchecked"
    study.review("a", "accepted", "Checked.")
    for row in (study.rows[0], read_case_rows_by_id(study.folder)["a"]):
        assert (row["review"], row["comment"]) == ("accepted", "Checked.")
    with assert_input_error("unknown_case"):
        study.review("b", "accepted")


def test_cohort_saves_modified_mask(study, monkeypatch):
    monkeypatch.setattr("pneumetry.study.cohort.figures.draw_cohort_figures", lambda *_, **__: {})
    replace_lesion_mask_file(study.folder / "a")
    cohort(study.folder)
    assert read_case_rows_by_id(study.folder)["a"]["edited"] == "True"


def test_write_corrected_case_list_saves_modified_mask(study, tmp_path):
    with assert_input_error("no_corrected_cases"):
        write_corrected_case_list(study.cases, tmp_path / "corrected.csv")
    replace_lesion_mask_file(study.folder / "a")
    write_corrected_case_list(study.cases, tmp_path / "corrected.csv")
    assert [row["id"] for row in read_csv_rows(tmp_path / "corrected.csv")] == ["a"]
    assert read_case_rows_by_id(study.folder)["a"]["edited"] == "True"
