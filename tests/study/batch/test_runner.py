"""`batch`: what it runs again, and how it maintains the study's table."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from assertions import assert_input_error
from file_helpers import read_csv_rows, write_nifti_array
from pytest import approx
from study_helpers import (
    add_case_table_column,
    mark_lungs_consolidated,
    read_case_rows_by_id,
    write_case_rows,
)

from pneumetry import load_result, load_study
from pneumetry.storage.readings import ReaderAssessment, load_readings, save_reading
from pneumetry.storage.results import load_record
from pneumetry.storage.studies import refresh_stale_case_table, set_case_review
from pneumetry.study.batch.registry_updates import compute_analysis_hash

SAMPLES_DIRECTORY = Path(__file__).parents[2] / "samples"


def test_batch_analyzes_only_stale_cases(write_case_list, run_batch, tmp_path):
    case_list = write_case_list("a,a.nii", "b,b.nii")
    assert run_batch(case_list).analyzed_ids == ["a", "b"]
    assert run_batch(case_list).analyzed_ids == []
    os.utime(tmp_path / "b.nii", ns=(1, 1))
    assert run_batch(case_list).analyzed_ids == ["b"]
    shutil.rmtree(tmp_path / "study/a")
    assert run_batch(case_list).analyzed_ids == ["a"]
    (tmp_path / "b.nii").unlink()
    row = run_batch(case_list).rows["b"]
    assert row["status"] == "ok"
    assert "previous result was not updated" in row["message"]


def test_analysis_hash_matches_stored_study():
    study_directory = SAMPLES_DIRECTORY / "study-2"
    for entry in json.loads((study_directory / "private/register.json").read_bytes())["cases"]:
        record = load_record(study_directory / entry["id"])
        assert compute_analysis_hash(record) == entry["provenance"]["analysis"]


def test_batch_adds_and_removes_listed_mask_of_corrected_case(write_case_list, run_batch, tmp_path):
    result_directory = tmp_path / "study/a"
    run_batch(write_case_list("a,a.nii"))
    mark_lungs_consolidated(result_directory)
    save_reading(result_directory, ReaderAssessment("R1", 20))
    lungs = load_result(result_directory).lungs
    write_nifti_array(tmp_path / "lobes.nii", np.uint8([0, 1, 3])[lungs.array], lungs.grid.affine)
    for header, listed_row, has_listed_lobes in [
        ("id,image,lobes", "a,a.nii,lobes.nii", True),
        ("id,image", "a,a.nii", False),
    ]:
        [row] = run_batch(write_case_list(listed_row, header=header), method="unet").rows.values()
        assert (row["status"], row["message"], row["lesion_percent"]) == ("ok", "", 100)
        origins = load_result(result_directory).origins
        assert ("lobes" in origins and origins["lobes"].kind == "given") == has_listed_lobes
    assert load_readings(result_directory)[0].percent == 20


def test_batch_sanitizes_listed_ids_and_cells(write_case_list, run_batch, tmp_path):
    listed_rows = ["../up,a.nii,=1+1,x", "private,a.nii,x,y", "Zoë,missing.nii,y,z"]
    run_batch(write_case_list(*listed_rows, header="id,image,status,extent"))
    result_parents = [path.parent.parent for path in tmp_path.rglob("result.json")]
    assert result_parents == [tmp_path / "study"] * 2
    rows = read_csv_rows(tmp_path / "study/cases.csv")
    assert [row["listed_id"] for row in rows] == ["../up", "private", ""]
    assert [row["listed_extent"] for row in rows] == ["x", "y", "z"]
    assert rows[0]["listed_status"] == "'=1+1"
    assert rows[2]["status"] == "failed"


def test_batch_restores_cells_that_spreadsheet_reformatted(write_case_list, run_batch, tmp_path):
    study_directory = tmp_path / "study"
    table_path = study_directory / "cases.csv"
    listed_rows = ["001,a.nii,007", "01,b.nii,08", "3-4,c.nii,9"]
    case_list = write_case_list(*listed_rows, header="id,image,patient")
    run_batch(case_list)
    reformatted_ids = {"001": "1", "01": "1", "3-4": "04-Mar"}
    spreadsheet_rows = read_csv_rows(table_path)
    for row in spreadsheet_rows:
        case_id = row["id"]
        row.update(id=reformatted_ids[case_id], patient=int(row["patient"]), note=f"of {case_id}")
    set_case_review(study_directory / "01", "excluded", "moved")  # The spreadsheet is still open.
    write_case_rows(study_directory, spreadsheet_rows[::-1], ";")

    run_batch(case_list)
    rows = read_csv_rows(table_path)
    assert [(row["id"], row["patient"], row["note"], row["review"]) for row in rows] == [
        ("001", "007", "of 001", "unchecked"),
        ("01", "08", "of 01", "excluded"),
        ("3-4", "9", "of 3-4", "unchecked"),
    ]

    add_case_table_column(
        study_directory, "review", lambda case_id: "Accepted" if case_id == "001" else "unchecked"
    )
    study = load_study(study_directory)
    assert [case.review for case in study.cases] == ["accepted", "unchecked", "unchecked"]
    expected_columns = study.rows[0].keys()
    renamed_rows = [
        {column.replace("gas_ml", "Gas ML"): cell for column, cell in row.items()}
        for row in read_csv_rows(table_path)
    ]
    write_case_rows(study_directory, renamed_rows)
    assert load_study(study_directory).rows[0].keys() == expected_columns


def test_running_batch_accepts_new_column_and_refuses_second_batch(
    write_case_list, run_batch, tmp_path
):
    case_list = write_case_list("a,a.nii", "b,b.nii")

    def edit_study_after_first_case(message):
        if message.startswith("[1/"):
            add_case_table_column(tmp_path / "study", "group", str.upper)
            with assert_input_error("directory_locked"):
                run_batch(case_list)

    run_batch(case_list, progress=edit_study_after_first_case)
    rows = read_csv_rows(tmp_path / "study/cases.csv")
    assert [(row["status"], row["group"]) for row in rows] == [("ok", "A"), ("ok", "B")]


def test_batch_and_save_succeed_while_tables_are_locked(
    write_case_list, run_batch, tmp_path, monkeypatch
):
    study_directory = tmp_path / "study"
    locked_names = ("cases.csv", "a/slices.csv", "private/key.csv")
    locked_paths = {study_directory / name for name in locked_names}

    def replace_as_on_windows(source, target):
        if Path(target) in locked_paths:
            raise PermissionError(13, "Access is denied")
        return os.replace(source, target)

    run_batch(write_case_list("a,a.nii"))
    for ignored_name in ("a/._report.html", "a/~$slices.csv", ".~lock.cases.csv#"):
        (study_directory / ignored_name).touch()
    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", replace_as_on_windows)
        report = run_batch(write_case_list("a,a.nii", "b,b.nii"), preset="ards")
        mark_lungs_consolidated(study_directory / "a")
        assert report.get_column("message") == ["", ""]
        assert any("open in another program" in message for message in report.messages)
        assert list(read_case_rows_by_id(study_directory)) == ["a"]
        assert load_study(study_directory).rows[0]["edited"] is True

    refresh_stale_case_table(study_directory)
    rows = read_case_rows_by_id(study_directory).values()
    assert [row["edited"] for row in rows] == ["True", "False"]
    assert load_result(study_directory / "a").edited
    slice_rows = read_csv_rows(study_directory / "a/slices.csv")
    assert {row["lesion_percent"] for row in slice_rows} == {"100"}


def test_batch_groups_dicom_by_patient_and_visit(run_batch, write_dicom_visit, tmp_path):
    source = tmp_path / "in"
    study_directory = tmp_path / "study"
    tags = {"PatientAge": "093Y", "PatientSex": "F", "ConvolutionKernel": "B31f"}
    write_dicom_visit(source / "1", 0, "20210414", **tags, ContrastBolusAgent="Iohexol")
    write_dicom_visit(source / "2", 1, "20210325", **tags, PatientName="Phantom^Secret^^")
    write_dicom_visit(source / "3", 2, "20210325", PatientID="B", PatientBirthDate="19600326")
    write_dicom_visit(source / "4", 3, "", PatientID="Anonymous", PatientName="")
    write_dicom_visit(source / "5", 4, "", PatientID="Anonymous", PatientName="")
    run_batch(source)
    report = run_batch(write_dicom_visit(tmp_path / "earlier", 5, "20210301"))

    rows = list(report.rows.values())
    assert [patient[-1] for patient in report.get_column("patient")] == list("112341")
    assert report.get_column("days_since_first_visit") == [44, 24, 0, None, None, 0]
    assert report.get_column("age")[:3] == ["90+", "90+", "60"]
    header_cells = [rows[0][column] for column in ("sex", "kernel", "thickness_mm", "contrast")]
    assert header_cells == ["F", "B31f", 10, True]
    visits = load_study(study_directory).patients[0].visits
    assert [(visit.days, visit.cases[0].id) for visit in visits] == [
        (0, "case-0006"),
        (24, "case-0002"),
        (44, "case-0001"),
    ]
    assert "2021" not in "".join(row["patient"] + row["message"] for row in rows)

    # A study that was shared without its private directories has the same rows.
    for private_directory in list(study_directory.rglob("private")):
        shutil.rmtree(private_directory)
    assert load_study(study_directory).rows == rows
    assert list(run_batch(source).rows.values())[:2] == rows[:2]


def test_batch_updates_study_of_format_1_without_loss(run_batch, tmp_path):
    study_directory = shutil.copytree(SAMPLES_DIRECTORY / "study-1", tmp_path / "study")
    result_directory = study_directory / "case-0001"
    expected_lesion_ml = load_result(result_directory).measurements.both.lesion_ml
    (tmp_path / "in").mkdir()
    shutil.copy(result_directory / "private/scan.nii.gz", tmp_path / "in")
    add_case_table_column(study_directory, "review", lambda _: "by R1")

    [row] = run_batch(tmp_path / "in").rows.values()
    assert (row["id"], row["status"], row["message"]) == ("case-0001", "ok", "")
    assert (row["group"], row["listed_review"], row["edited"]) == ("sick", "by R1", True)
    assert row["lesion_ml"] == approx(expected_lesion_ml, rel=0.02)
    assert len(load_readings(result_directory)) == 1
    assert len(list(study_directory.rglob("*.npz"))) == 1


def test_batch_refuses_newer_study_and_unrelated_directory(write_case_list, run_batch, tmp_path):
    case_list = write_case_list("a,a.nii")
    study_directory = shutil.copytree(SAMPLES_DIRECTORY / "study-1", tmp_path / "study")
    (study_directory / "study.json").write_text('{"format_version": 99}')
    with assert_input_error("unsupported_format_version"):
        run_batch(case_list)
    (study_directory / "study.json").unlink()
    with assert_input_error("output_has_foreign_files"):
        run_batch(case_list)


@pytest.mark.parametrize(
    ("source_name", "options", "expected_code"),
    [
        ("empty", {"time_limit_s": 0}, "invalid_time_limit"),
        ("empty", {"workers": -1}, "invalid_worker_count"),
        ("empty", {"series": 2}, "option_requires_case_list"),
        ("empty", {}, "no_scans_found"),
        ("missing.zip", {}, "zip_not_found"),
    ],
)
def test_batch_refuses_invalid_arguments_before_creating_study(
    run_batch, tmp_path, source_name, options, expected_code
):
    (tmp_path / "empty").mkdir()
    with assert_input_error(expected_code):
        run_batch(tmp_path / source_name, **options)
    assert not (tmp_path / "study").exists()
