"""Parsing the kinds of export, and checking that a scan allows them."""

import pytest
from assertions import assert_input_error
from file_helpers import extract_slab, make_slice_datasets, write_dicom_datasets, write_nifti_array

from pneumetry import read_scan
from pneumetry.export.kinds import check_dicom_exportable, parse_export_kinds


def test_parse_export_kinds_accepts_string_or_list():
    assert parse_export_kinds(" PDF, slicer,") == {"pdf", "slicer"}
    assert parse_export_kinds(["pdf"]) == {"pdf"}
    assert parse_export_kinds("") == set()


def test_save_rejects_unknown_export(result, tmp_path):
    with assert_input_error("unknown_export") as raised:
        result.save(tmp_path, export="word")
    assert "'word'" in str(raised.value)
    assert "pdf, dicom" in str(raised.value)


def test_check_dicom_exportable_rejects_scan_that_is_not_dicom(phantom):
    with assert_input_error("scan_not_dicom"):
        check_dicom_exportable(phantom.scan)


def test_check_dicom_exportable_rejects_empty_study_uid(phantom, tmp_path):
    datasets = make_slice_datasets(extract_slab(phantom.scan, 24, 28), StudyInstanceUID="")
    scan = read_scan(write_dicom_datasets(tmp_path / "in", datasets))
    with assert_input_error("invalid_source_uids"):
        check_dicom_exportable(scan)


@pytest.mark.slow
def test_analyze_command_rejects_unexportable_scan_before_any_step(run_cli, phantom, tmp_path):
    scan = phantom.scan
    paths_by_expected_text = {
        "not DICOM": write_nifti_array(tmp_path / "a.nii", scan.hu, scan.grid.affine),
        "UIDs": write_dicom_datasets(
            tmp_path / "in", make_slice_datasets(scan, StudyInstanceUID="")
        ),
    }
    for expected_text, path in paths_by_expected_text.items():
        process = run_cli("analyze", path, "-o", tmp_path / "out", "--export", "dicom")
        assert process.returncode == 2
        assert expected_text in process.stderr
        assert "Finding" not in process.stderr
        assert not (tmp_path / "out").exists()
