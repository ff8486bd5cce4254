"""Tests of opening, editing and saving a `ResultDocument`."""

import shutil

import numpy as np
import pytest
from assertions import assert_input_error
from editing_helpers import (
    ANTERIOR_LUNG_VOXEL,
    CONSOLIDATION_VOXEL,
    SUBPLEURAL_VOXEL,
    commit_edit,
    draw_stroke,
    erase_lesion_mask_externally,
)
from file_helpers import make_slice_datasets, read_csv_rows, write_dicom_datasets, write_nifti_array
from pytest import approx

from pneumetry import InputError, analyze, load_result
from pneumetry.editing.brush_tools import BrushSettings
from pneumetry.editing.document import ResultDocument
from pneumetry.imaging.structures import LESIONS, LOBES
from pneumetry.io.case_list import read_case_list
from pneumetry.io.reference_masks import read_reference_masks
from pneumetry.storage.sources import locate_moved_scan
from pneumetry.storage.studies import read_study_cases
from pneumetry.study.batch.runner import run_batch
from pneumetry.study.corrected_cases import write_corrected_case_list
from pneumetry.viewer.model.loading import resolve_scan_path

LARGE_ERASER = BrushSettings(is_eraser=True, radius_mm=25, is_3d=True)


@pytest.fixture
def result_directory(result, tmp_path):
    return result.save(tmp_path / "result")


def read_all_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_document_applies_externally_modified_mask_without_writing(result_directory):
    erase_lesion_mask_externally(result_directory)
    files = read_all_files(result_directory)
    document = ResultDocument(result_directory)
    assert document.record.edited
    assert document.record.measurements.both.lesion_ml == 0
    assert document.label_volume.compute_region_metrics("both").lesion_ml == 0
    assert read_all_files(result_directory) == files


def test_lung_repair_restores_lung_with_lesion_in_selected_slices_only(result_directory):
    document = ResultDocument(result_directory)
    label_volume = document.label_volume
    eraser = BrushSettings("right", is_eraser=True, radius_mm=14, is_3d=True)
    draw_stroke(label_volume, eraser, SUBPLEURAL_VOXEL)
    edit = document.compute_lung_repair_edit(range(24, 25), radius_mm=50)
    assert set(edit.voxel_indices // label_volume.labels[0].size) == {24}
    assert np.mean(label_volume.decode_layer(LESIONS, edit.labels) > 0) > 0.7


def test_unsaved_edits_are_restored_and_block_a_second_document(result_directory):
    first = ResultDocument(result_directory).label_volume
    second = ResultDocument(result_directory).label_volume
    initial_labels = second.labels.copy()
    for voxel in (CONSOLIDATION_VOXEL, CONSOLIDATION_VOXEL + 4):
        draw_stroke(first, BrushSettings(is_eraser=True), voxel)
    first.undo_edit()
    with assert_input_error("result_modified"):
        draw_stroke(second, BrushSettings(), ANTERIOR_LUNG_VOXEL)
    np.testing.assert_array_equal(second.labels, initial_labels)
    reopened = ResultDocument(result_directory).label_volume
    np.testing.assert_array_equal(reopened.labels, first.labels)
    model_output = ResultDocument(result_directory, use_model_output=True).label_volume
    np.testing.assert_array_equal(model_output.labels, initial_labels)


def test_document_of_model_output_refuses_edits(result_directory):
    document = ResultDocument(result_directory, use_model_output=True)
    with assert_input_error("document_read_only"):
        draw_stroke(document.label_volume, LARGE_ERASER, CONSOLIDATION_VOXEL)


def test_result_of_array_opens_after_its_directory_moves(result, result_directory, tmp_path):
    ResultDocument(result_directory).save_edits()
    moved_directory = shutil.move(result_directory, tmp_path / "moved")
    assert ResultDocument(moved_directory).scan.sha256 == result.scan.sha256


@pytest.mark.slow
def test_moved_scan_is_verified_and_its_path_recorded(phantom, phantom_directory, tmp_path):
    scan_directory = write_dicom_datasets(tmp_path / "cd", make_slice_datasets(phantom.scan))
    directory = analyze(scan_directory).save(tmp_path / "result")
    moved_directory = shutil.move(scan_directory, tmp_path / "moved")
    with assert_input_error("scan_moved"):
        ResultDocument(directory)
    with assert_input_error("scan_mismatch"):
        locate_moved_scan(directory, phantom_directory / "a.nii")
    locate_moved_scan(directory, resolve_scan_path(moved_directory / "IM0003"))
    assert ResultDocument(directory).scan.sha256 == phantom.scan.sha256


@pytest.mark.slow
def test_imported_mask_is_one_undo_step_and_is_saved_as_correction(study_directory, tmp_path):
    document = ResultDocument(study_directory / "a")
    label_volume = document.label_volume
    grid = document.scan.grid
    initial_labels = label_volume.labels.copy()
    expected_mask = label_volume.to_layers()["lesions"] > 0
    expected_mask[:, :, 64:] = 0
    native_mask = grid.to_native_view(expected_mask).astype("u1")
    mask_path = write_nifti_array(tmp_path / "mask.nii", native_mask, grid.affine)

    commit_edit(label_volume, document.compute_import_edit(LESIONS, mask_path))
    label_volume.undo_edit()
    np.testing.assert_array_equal(label_volume.labels, initial_labels)
    label_volume.redo_edit()
    document.save_edits()
    saved = load_result(study_directory / "a")
    np.testing.assert_array_equal(saved.lesions.axial > 0, expected_mask)
    assert saved.origins["lesions"].kind == "corrected"
    assert saved.lesions.axial.max() == 2
    with pytest.raises(InputError):
        document.compute_import_edit(LOBES, tmp_path / "missing.nii")


@pytest.mark.slow
def test_save_edits_keeps_model_output_and_updates_every_other_file(study_directory, tmp_path):
    directory = study_directory / "d"
    unedited = load_result(directory)
    document = ResultDocument(directory)
    document.save_edits(["pdf"])
    assert not (directory / "edits").exists()
    unedited_pdf = (directory / "report.pdf").read_bytes()

    for voxel in (CONSOLIDATION_VOXEL, CONSOLIDATION_VOXEL - 6):
        draw_stroke(document.label_volume, LARGE_ERASER, voxel)
        document.save_edits()
    saved = load_result(directory)
    percent = document.label_volume.compute_region_metrics("both").lesion_percent
    assert saved.edited
    assert saved.measurements.both.lesion_percent == percent
    assert percent < unedited.measurements.both.lesion_percent - 1
    backup = load_result(directory / "edits/model")
    np.testing.assert_array_equal(backup.lesions.axial, unedited.lesions.axial)
    assert "corrected by a reader" in (directory / "report.html").read_text("utf-8")
    assert (directory / "report.pdf").read_bytes() != unedited_pdf
    row = read_csv_rows(study_directory / "cases.csv")[0]
    assert float(row["lesion_percent"]) == approx(percent)
    assert row["edited"] == "True"

    case_list_path = tmp_path / "corrected.csv"
    assert write_corrected_case_list(read_study_cases(study_directory), case_list_path) == 1
    [case] = read_case_list(case_list_path)
    scan = analyze(case.image, series=case.series).image
    np.testing.assert_array_equal(read_reference_masks(case, scan).lesions, saved.lesions.axial)

    commit_edit(document.label_volume, document.compute_revert_edit())
    document.save_edits()
    assert load_result(directory).measurements == unedited.measurements
    assert not document.record.edited


@pytest.mark.slow
def test_saved_edits_and_exports_survive_batch_rerun(session_study_directory, study_directory):
    document = ResultDocument(study_directory / "d")
    document.save_edits(["pdf"])
    draw_stroke(document.label_volume, LARGE_ERASER, CONSOLIDATION_VOXEL)
    document.save_edits()
    case_list_path = session_study_directory.with_name("cases.csv")
    row = run_batch(case_list_path, study_directory, print, worker_count=0).study.rows[0]
    assert (row["status"], row["edited"]) == ("ok", True)
    expected_percent = document.label_volume.compute_region_metrics("both").lesion_percent
    assert row["lesion_percent"] == expected_percent
    assert (study_directory / "d/report.pdf").exists()
