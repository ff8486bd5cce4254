"""Tests of importing the masks of other tools."""

import numpy as np
import pytest
import SimpleITK
from assertions import assert_input_error
from file_helpers import (
    collect_warning_codes,
    make_slice_datasets,
    reorient_voxel_array,
    write_dicom_datasets,
    write_nifti_array,
)
from pytest import approx

from pneumetry import LabelMap, Scan, analyze, read_scan
from pneumetry.imaging.structures import RIGHT
from pneumetry.io.masks import read_lobe_mask, read_lung_mask, read_mask
from pneumetry.io.volumes.writer import write_nifti
from pneumetry.synthesis.phantom import make_phantom

TOTALSEGMENTATOR_LOBE_NAMES = [
    "lung_upper_lobe_left",
    "lung_lower_lobe_left",
    "lung_upper_lobe_right",
    "lung_middle_lobe_right",
    "lung_lower_lobe_right",
]


def relabel_mask(labels, new_codes):
    return LabelMap(np.array(new_codes)[labels.axial], labels.grid)


@pytest.mark.parametrize("new_codes", [(0, 1, 2), (0, 2, 1), (0, 1, 1), (0, 255, 255), (0, 7, 3)])
def test_read_lung_mask_assigns_sides_by_position(phantom, tmp_path, new_codes):
    mask = relabel_mask(phantom.lungs, new_codes)
    array, affine = reorient_voxel_array(mask.array, mask.grid.affine, [2, 1, 0], (1, 1, 0))
    path = write_nifti_array(tmp_path / "mask.nii", array, affine)
    np.testing.assert_array_equal(read_lung_mask(path, phantom.scan).axial, phantom.lungs.axial)


def test_read_lung_mask_assigns_right_to_single_right_lung(phantom):
    lungs = read_lung_mask(relabel_mask(phantom.lungs, (0, 0, 1)), phantom.scan)
    assert set(np.unique(lungs.axial)) == {0, RIGHT}


def test_read_lung_mask_resamples_finer_grid(phantom):
    fine_lungs = make_phantom((2.5, 1.25, 1.25)).lungs
    affine = fine_lungs.grid.affine.copy()
    affine[:3, 3] = (0.625, 0.625, -1.25)
    lungs = read_lung_mask(LabelMap.from_array(fine_lungs.array, affine), phantom.scan)
    assert (lungs.axial == phantom.lungs.axial).mean() > 0.99


@pytest.mark.parametrize("first_code", [1, 10, 13])
def test_read_lobe_mask_accepts_lungmask_and_totalsegmentator_codes(phantom, first_code):
    mask = relabel_mask(phantom.lobes, (0, *range(first_code, first_code + 5)))
    if first_code > 1:
        # TotalSegmentator's low codes are abdominal organs.
        mask.axial[0, 50, 50:58] = range(1, 9)
    np.testing.assert_array_equal(read_lobe_mask(mask, phantom.scan).axial, phantom.lobes.axial)
    np.testing.assert_array_equal(read_lung_mask(mask, phantom.scan).axial, phantom.lungs.axial)


@pytest.mark.slow
def test_analyze_scores_lobes_from_totalsegmentator_directory(phantom, tmp_path):
    for code, name in enumerate(TOTALSEGMENTATOR_LOBE_NAMES, 1):
        mask = (phantom.lobes.array == code).astype(np.uint8)
        write_nifti_array(tmp_path / f"{name}.nii.gz", mask, phantom.scan.grid.affine)
    result = analyze(phantom.scan, lobes=tmp_path)
    total_lobe_ml = sum(lobe.volume_ml for lobe in result.lobes.values())
    assert total_lobe_ml == approx(result.measurements.both.volume_ml)
    expected_percent = 100 * (phantom.lesions.axial[phantom.lobes.axial == 5] > 0).mean()
    assert result.lobes["right_lower"].lesion_percent == approx(expected_percent, abs=4)
    assert result.severity.lobar_score == sum(result.severity.lobe_scores.values()) > 4


def test_analyze_rejects_invalid_lung_mask(phantom, tmp_path):
    lungs = phantom.lungs
    fractional_path = write_nifti_array(tmp_path / "a.nii", lungs.array * 0.4, lungs.grid.affine)
    masks_by_expected_code = {
        "empty_lung_mask": relabel_mask(lungs, (0, 0, 0)),
        "mask_outside_scan": LabelMap.from_array(lungs.array, np.eye(4)),
        "invalid_lung_labels": relabel_mask(phantom.lobes, (0, 1, 2, 1, 1, 2)),
        "non_integer_mask": fractional_path,
        "mask_not_found": tmp_path / "missing.nii",
    }
    for expected_code, mask in masks_by_expected_code.items():
        with assert_input_error(expected_code):
            analyze(phantom.scan, lungs=mask)


def test_analyze_rejects_lobe_mask_with_other_labels(phantom):
    for mask in (phantom.lungs, relabel_mask(phantom.lobes, (0, 4, 5, 1, 2, 3))):
        with assert_input_error("invalid_lobe_labels"):
            analyze(phantom.scan, lobes=mask)


@pytest.mark.parametrize(
    ("transform", "expected_text"),
    [
        (lambda mask: mask[::-1], "mirrored head to foot"),
        (lambda mask: mask[:, ::-1], "mirrored front to back"),
        (lambda mask: mask[:, :, ::-1], "mirrored left to right"),
        (lambda mask: np.roll(mask, 8, axis=1), "shifted"),
    ],
)
def test_read_lung_mask_rejects_misaligned_mask(phantom, transform, expected_text):
    mask = LabelMap(transform(phantom.lungs.axial), phantom.lungs.grid)
    with assert_input_error("misaligned_mask") as raised:
        read_lung_mask(mask, phantom.scan)
    assert expected_text in str(raised.value)


@pytest.mark.parametrize("is_mirrored", [False, True])
def test_analyze_warns_only_of_mirrored_lesion_mask(phantom, is_mirrored):
    axial = phantom.lesions.axial[:, ::-1] if is_mirrored else phantom.lesions.axial
    lesions = LabelMap(axial, phantom.scan.grid)
    result = analyze(phantom.scan, lungs=phantom.lungs, lobes=phantom.lobes, lesions=lesions)
    assert ("mask_mismatch" in collect_warning_codes(result)) == is_mirrored


def test_mask_of_tilted_scan_round_trips_through_itk(phantom, tmp_path):
    affine = phantom.scan.grid.affine.copy()
    affine[:3, 1] = np.array([0, -np.cos(0.3), np.sin(0.3)]) * 2.5
    series = make_slice_datasets(Scan(phantom.scan.hu, affine))
    dicom_directory = write_dicom_datasets(tmp_path / "in", series)
    scan = read_scan(dicom_directory)
    write_nifti(tmp_path / "lungs.nii.gz", phantom.lungs.array, scan)
    itk_scan = SimpleITK.ReadImage(sorted(map(str, dicom_directory.iterdir())))
    itk_mask = SimpleITK.ReadImage(tmp_path / "lungs.nii.gz")
    for corner_index in ((0, 0, 0), (143, 111, 59)):
        expected_mm = itk_scan.TransformIndexToPhysicalPoint(corner_index)
        assert itk_mask.TransformIndexToPhysicalPoint(corner_index) == approx(expected_mm, abs=0.01)
    for saved_mask in (itk_mask, itk_mask[5:-5, 8:-8, 2:]):
        SimpleITK.WriteImage(saved_mask, tmp_path / "saved.nrrd")
        codes = read_mask(tmp_path / "saved.nrrd", scan, "lung")
        np.testing.assert_array_equal(codes, phantom.lungs.axial)
