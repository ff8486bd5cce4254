"""A scan keeps its case when its path or its listed ID changes."""

from assertions import assert_input_error
from file_helpers import read_csv_rows
from study_helpers import add_case_table_column, make_small_scan, mark_lungs_consolidated

from pneumetry import load_result


def test_batch_keeps_ids_corrections_and_columns_after_rename(
    run_batch, write_dicom_visit, tmp_path
):
    study_directory = tmp_path / "study"
    make_small_scan(0, tmp_path / "in/b.nii")
    write_dicom_visit(tmp_path / "in/dicom", 1, "20210101")
    (tmp_path / "in/broken.nii").write_text("no scan")
    run_batch(tmp_path / "in")
    add_case_table_column(study_directory, "group", str.upper)
    mark_lungs_consolidated(study_directory / "case-0002")

    renamed_source = (tmp_path / "in").rename(tmp_path / "renamed")
    (renamed_source / "b.nii").rename(renamed_source / "z.nii")
    make_small_scan(2, renamed_source / "b.nii")
    report = run_batch(renamed_source)
    assert report.get_column("group") == ["CASE-0001", "CASE-0002", "CASE-0003", None]
    assert report.rows["case-0002"]["lesion_percent"] == 100
    assert report.rows["case-0002"]["edited"] is True
    assert load_result(study_directory / "case-0002").image.sha256 == make_small_scan(0).sha256


def test_batch_keeps_corrected_result_when_id_names_other_scan(
    write_case_list, run_batch, tmp_path
):
    run_batch(write_case_list("a,a.nii", "b,b.nii"))
    mark_lungs_consolidated(tmp_path / "study/a")
    rows = run_batch(write_case_list("a,c.nii", "b,c.nii")).rows
    assert rows["a"]["lesion_percent"] == 100
    assert "result is kept" in rows["a"]["message"]
    assert load_result(tmp_path / "study/b").scan.sha256 == make_small_scan(2).sha256
    with assert_input_error("case_id_conflict") as raised:
        run_batch(write_case_list("b,a.nii", filename="second.csv"))
    assert "case b " in str(raised.value)


def test_batch_keeps_generated_ids_until_list_renames_case(write_case_list, run_batch, tmp_path):
    run_batch(write_case_list("b.nii", header="image"))
    report = run_batch(write_case_list("a.nii", "b.nii", header="image"))
    assert list(report.rows) == ["case-0002", "case-0001"]
    assert report.analyzed_ids == ["case-0002"]

    mark_lungs_consolidated(tmp_path / "study/case-0001")
    rows = run_batch(write_case_list("renamed,b.nii", filename="second.csv")).rows
    assert list(rows) == ["case-0002", "renamed"]
    assert rows["renamed"]["lesion_percent"] == 100


def test_batch_keeps_each_id_of_scan_with_several_rows_or_patients(
    write_case_list, write_dicom_visit, run_batch, tmp_path
):
    case_list = write_case_list("a.nii,x", "a.nii,y", header="image,group")
    for patient_id in "BC":
        write_dicom_visit(tmp_path / "in" / patient_id, 5, "20210101", PatientID=patient_id)
    run_batch(case_list)
    run_batch(tmp_path / "in")
    for case_id in ("case-0002", "case-0004"):
        mark_lungs_consolidated(tmp_path / "study" / case_id)

    run_batch(case_list)
    report = run_batch((tmp_path / "in").rename(tmp_path / "moved"))
    assert report.get_column("group") == ["x", "y", None, None]
    key_rows = read_csv_rows(tmp_path / "study/private/key.csv")
    patient_ids = [(row["id"], row["patient_id"]) for row in key_rows[2:]]
    assert patient_ids == [("case-0003", "B"), ("case-0004", "C")]
