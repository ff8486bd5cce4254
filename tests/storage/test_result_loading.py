"""Loading results, including those whose masks another program has modified."""

import json
import shutil

import numpy as np
import pytest
from assertions import assert_input_error
from file_helpers import read_csv_rows
from result_helpers import (
    SAMPLES_DIRECTORY,
    edit_mask_externally,
    mark_right_lung_externally,
    read_files,
)

from pneumetry import Result, cohort, load_result, load_study
from pneumetry.editing.document import ResultDocument


def test_load_result_restores_saved_result(result, tmp_path):
    loaded = load_result(result.save(tmp_path))
    assert type(loaded) is type(result) is Result
    for name in ("measurements", "severity", "warnings", "scan", "method", "origins", "slices"):
        assert getattr(loaded, name) == getattr(result, name)
    np.testing.assert_array_equal(loaded.lesions.array, result.lesions.array)


def test_load_result_applies_modified_mask_without_writing(study_directory):
    mark_right_lung_externally(study_directory / "a")
    files = read_files(study_directory)
    loaded = load_result(study_directory / "a")
    assert (loaded.edited, loaded.measurements.right.consolidation_percent) == (True, 100)
    assert read_files(study_directory) == files


def test_study_applies_modified_mask_without_writing(study_directory):
    mark_right_lung_externally(study_directory / "a")
    files = read_files(study_directory)
    study = load_study(study_directory)
    assert (study.rows[1]["right_lesion_percent"], study.record("a").edited) == (100, True)
    assert read_files(study_directory) == files


@pytest.mark.slow
def test_cohort_saves_modified_mask_as_correction(study_directory):
    directory = study_directory / "a"
    original = load_result(directory)
    mark_right_lung_externally(directory)
    expected_measurements = load_result(directory).measurements
    assert cohort(study_directory).groups[0].summarize_counts()["edited"] == 1
    row = next(row for row in read_csv_rows(study_directory / "cases.csv") if row["id"] == "a")
    assert (row["edited"], float(row["right_lesion_percent"])) == ("True", 100)
    unedited = load_result(directory / "edits/model")
    np.testing.assert_array_equal(unedited.lesions.axial, original.lesions.axial)
    assert load_result(directory).measurements == expected_measurements


@pytest.mark.parametrize("sample_name", [None, "result-1"])
def test_editor_saves_modified_mask_as_correction(result, tmp_path, sample_name):
    directory = tmp_path / "out"
    if sample_name:
        shutil.copytree(SAMPLES_DIRECTORY / sample_name, directory)
    else:
        result.save(directory)
    mark_right_lung_externally(directory)
    ResultDocument(directory).save_edits(["pdf"])
    stored = json.loads((directory / "result.json").read_text())
    assert (stored["edited"], stored["measurements"]["right"]["lesion_percent"]) == (True, 100)
    assert json.loads((directory / "edits/model/result.json").read_text())["edited"] is False


def test_open_editor_does_not_overwrite_modified_mask(study_directory):
    document = ResultDocument(study_directory / "a")
    mark_right_lung_externally(study_directory / "a")
    with assert_input_error("result_modified"):
        document.save_edits()
    assert load_result(study_directory / "a").measurements.right.lesion_percent == 100


def test_load_result_needs_no_scan_for_rewritten_but_equal_mask(study_directory):
    (study_directory / "a/private/source.json").unlink()
    edit_mask_externally(study_directory / "a/lesions.nii.gz", lambda codes: codes)
    assert not load_result(study_directory / "a").edited


def test_error_names_modified_mask_if_scan_has_moved(study_directory):
    (study_directory / "a/private/source.json").unlink()
    mark_right_lung_externally(study_directory / "a")
    for read, path in ((load_result, study_directory / "a"), (cohort, study_directory)):
        with assert_input_error("scan_moved") as raised:
            read(path)
        assert raised.match(r"out of date.* lesions\.nii\.gz")
