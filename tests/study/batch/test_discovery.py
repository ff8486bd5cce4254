"""Which files of a directory become cases."""

import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
from file_helpers import (
    IDENTIFYING_VALUES,
    PATIENT_ID,
    extract_slab,
    make_slice_datasets,
    read_csv_rows,
    replace_axial_voxels,
    write_dicom_datasets,
)
from study_helpers import make_small_scan

SAMPLES_DIRECTORY = Path(__file__).parents[2] / "samples"


@pytest.fixture
def scan_without_lungs(phantom):
    return replace_axial_voxels(phantom.scan, np.repeat(phantom.scan.axial[:1], 5, axis=0))


def test_batch_creates_row_for_each_chest_acquisition(
    run_batch, phantom, scan_without_lungs, tmp_path
):
    chest = extract_slab(phantom.scan, 20, 26)
    source = tmp_path / "Secret export"
    first_patient_datasets = [
        *make_slice_datasets(chest, 1, AcquisitionTime="100000"),
        *make_slice_datasets(extract_slab(chest, 0, 6, 2), 2, AcquisitionTime="100003"),
        *make_slice_datasets(chest, 3, SeriesDescription="Scout")[:1],
        *make_slice_datasets(scan_without_lungs, 4, AcquisitionTime="100500"),
        *make_slice_datasets(make_small_scan(0), 5, AcquisitionTime="101000"),
    ]
    write_dicom_datasets(source, first_patient_datasets)
    write_dicom_datasets(tmp_path / "other", make_slice_datasets(make_small_scan(1), PatientID="B"))
    shutil.make_archive(source / "other", "zip", tmp_path / "other")
    write_dicom_datasets(source / "cut", make_slice_datasets(make_small_scan(2), 9, PatientID="C"))
    truncated_path = source / "cut/IM0002"
    truncated_path.write_bytes(truncated_path.read_bytes()[:600])
    make_small_scan(3, source / "Secret.nii.gz")
    make_small_scan(0, source / "a copy.nii")
    make_small_scan(3, source / "z copy.nii")
    (source / "._Secret.nii.gz").write_text("resource fork")

    assert len(run_batch(source).analyzed_ids) == 8
    report = run_batch(source)
    assert report.analyzed_ids == ["case-0004"]
    assert report.get_column("status") == ["ok", "ok", "failed", "ok", "ok", "ok"]
    assert "truncated" in report.rows["case-0004"]["message"]

    key_rows = {row["id"]: row for row in read_csv_rows(tmp_path / "study/private/key.csv")}
    patient_ids = [key_rows[case_id]["patient_id"] for case_id in report.rows]
    assert patient_ids == [PATIENT_ID, PATIENT_ID, "C", "", "", "B"]
    assert key_rows["case-0008"]["passed_over"] == "It is a copy of case-0005."
    converted_row = report.rows["case-0006"]
    assert converted_row["review"] == "excluded"
    assert converted_row["comment"] == "It has the pixels of case-0003."

    public_files = [(tmp_path / "study" / name).read_text() for name in ("cases.csv", "study.json")]
    public_text = "".join(report.messages + public_files)
    assert not any(value in public_text for value in IDENTIFYING_VALUES)


def test_batch_creates_failed_row_for_each_possible_chest(
    run_batch, write_dicom_visit, phantom, scan_without_lungs, tmp_path
):
    source = tmp_path / "in"
    write_dicom_datasets(source / "consolidated", make_slice_datasets(scan_without_lungs))
    head_tags = {"PatientID": "B", "SeriesDescription": "", "BodyPartExamined": "HEAD"}
    write_dicom_datasets(source / "head", make_slice_datasets(scan_without_lungs, 2, **head_tags))
    chest = extract_slab(phantom.scan, 20, 25)
    datasets_without_spacing = make_slice_datasets(chest, 3, PatientID="C", PixelSpacing=None)
    write_dicom_datasets(source / "no spacing", datasets_without_spacing)
    make_small_scan(7, tmp_path / "scan.nii.gz")
    shutil.make_archive(
        tmp_path / "inner", "zip", write_dicom_visit(tmp_path / "cd", 1, "20210101")
    )
    with zipfile.ZipFile(source / "outer.zip", "w") as outer_zip:
        for filename in ("inner.zip", "scan.nii.gz"):
            outer_zip.write(tmp_path / filename, filename)
    (source / "more.7z").write_text("7z")

    messages = run_batch(source).get_column("message")
    assert "too consolidated" in messages[0]
    assert "geometry" in messages[1]
    assert "Only zip archives" in messages[2]
    assert messages[3:] == ["", ""]

    # A failed row is removed with its scan, and a row with a result is kept.
    shutil.rmtree(source)
    make_small_scan(0, source / "scan.nii.gz")
    assert run_batch(source).get_column("status") == ["ok"] * 3


def test_batch_ignores_pneumetry_outputs_in_source(run_batch, tmp_path):
    shutil.copytree(SAMPLES_DIRECTORY / "study-1", tmp_path / "in/old study")
    shutil.make_archive(tmp_path / "in/sent", "zip", SAMPLES_DIRECTORY / "result-1")
    make_small_scan(0, tmp_path / "in/old study/case-0001/unrelated.nii")
    assert list(run_batch(tmp_path / "in").rows) == ["case-0001"]
