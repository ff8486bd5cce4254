"""Tests of the geometry and metadata of a scan that is assembled from DICOM."""

import numpy as np
import pytest
from assertions import assert_input_error
from file_helpers import (
    assert_no_identifiers,
    assert_same_scan,
    collect_warning_codes,
    make_slice_datasets,
    reorient_voxel_array,
    round_values,
    write_dicom_datasets,
)
from pytest import approx

from pneumetry import Scan, analyze, read_scan

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:pydicom")


@pytest.mark.parametrize(
    ("axis_order", "flips", "patient_position", "expected_position"),
    [
        ([0, 1, 2], (True, False, True), "FFS", "supine"),
        ([0, 1, 2], (True, True, False), "HFP", "prone"),
        ([0, 2, 1], (False, False, True), "HFS", "supine"),
        ([2, 0, 1], (False, False, True), "HFS", "supine"),
    ],
    ids=["feet first", "prone", "coronal", "sagittal"],
)
def test_read_scan_accepts_any_orientation_and_skips_reference_image(
    slab, tmp_path, axis_order, flips, patient_position, expected_position
):
    reoriented_scan = Scan(*reorient_voxel_array(slab.hu, slab.grid.affine, axis_order, flips))
    series = make_slice_datasets(reoriented_scan, PatientPosition=patient_position)
    perpendicular_scan = Scan(*reorient_voxel_array(slab.hu, slab.grid.affine, [1, 2, 0]))
    reference_image = make_slice_datasets(perpendicular_scan)[50]
    scan = read_scan(write_dicom_datasets(tmp_path, [reference_image, *series]))
    assert_same_scan(scan, slab)
    assert scan.acquisition.position == expected_position


def test_read_scan_does_not_resample_rounded_positions(slab, tmp_path):
    series = make_slice_datasets(Scan(slab.hu, slab.grid.affine @ np.diag([1, 1, 0.125, 1])))
    for dataset in series:
        dataset.ImagePositionPatient = round_values(dataset.ImagePositionPatient, 1)
    scan = read_scan(write_dicom_datasets(tmp_path, series))
    np.testing.assert_array_equal(scan.axial, slab.axial)
    assert scan.grid.spacing_mm[2] == approx(0.625, rel=0.01)


def test_read_scan_preserves_voxel_volume_with_gantry_tilt(phantom, tmp_path):
    # Each slice's origin is half a pixel beyond that of the previous slice.
    shear = np.eye(4)
    shear[1, 2] = 0.5
    tilted_scan = Scan(phantom.scan.hu, phantom.scan.grid.affine @ shear)
    scan = read_scan(write_dicom_datasets(tmp_path, make_slice_datasets(tilted_scan)))
    np.testing.assert_allclose(scan.grid.affine, tilted_scan.grid.affine, atol=1e-4)
    assert scan.grid.voxel_ml == approx(phantom.scan.grid.voxel_ml)


def test_read_scan_interpolates_missing_slices_and_records_gap(slab, tmp_path):
    series = make_slice_datasets(slab)
    scan = read_scan(write_dicom_datasets(tmp_path, series[:5] + series[8:]))
    assert scan.grid.shape == slab.grid.shape
    assert scan.acquisition.is_resampled
    assert scan.acquisition.interpolated_slice_ranges == ((4, 8),)
    np.testing.assert_allclose(scan.axial[6], (slab.axial[4] + slab.axial[8]) / 2, atol=0.5)


@pytest.mark.slow
def test_analyze_resamples_uneven_spacing(phantom, result, tmp_path):
    series = make_slice_datasets(phantom.scan)
    uneven_result = analyze(write_dicom_datasets(tmp_path, series[:31] + series[32::2]))
    assert uneven_result.scan.resampled
    assert "resampled" in collect_warning_codes(uneven_result)
    expected_ml = result.measurements.both.volume_ml
    assert uneven_result.measurements.both.volume_ml == approx(expected_ml, rel=0.02)


@pytest.mark.slow
def test_analyze_rejects_gap_through_lungs(phantom, tmp_path):
    series = make_slice_datasets(phantom.scan)
    with assert_input_error("missing_slices") as raised:
        analyze(write_dicom_datasets(tmp_path, series[:30] + series[33:]))
    assert raised.match("gap of about 20 mm")
    assert_no_identifiers(str(raised.value), tmp_path)


@pytest.mark.slow
def test_analyze_accepts_gap_below_lungs(phantom, result, tmp_path):
    series = make_slice_datasets(phantom.scan)
    gap_result = analyze(write_dicom_datasets(tmp_path, series[:1] + series[3:]))
    expected_ml = result.measurements.both.volume_ml
    assert gap_result.measurements.both.volume_ml == approx(expected_ml, rel=0.005)


@pytest.mark.slow
def test_analyze_warns_of_contrast_and_lossy_compression(phantom, tmp_path):
    series = make_slice_datasets(
        phantom.scan, ContrastBolusAgent="Iohexol", LossyImageCompression="01"
    )
    result = analyze(write_dicom_datasets(tmp_path, series))
    assert {"contrast", "lossy_compression"} <= collect_warning_codes(result)
