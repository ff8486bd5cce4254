"""Tests on public files that other software wrote."""

import re

import numpy as np
import pydicom
import pytest
from assertions import assert_input_error
from file_helpers import collect_warning_codes, replace_axial_voxels
from pytest import approx

from pneumetry import analyze, read_scan

LOSSLESS_SYNTAX_NAMES = [
    "BigEndianExplicit",
    "DeflatedExplicitVRLittleEndian",
    "JPEG2000LosslessOnly",
    "JPEGLSLossless",
    "JPEGProcess14",
    "JPEGProcess14SV1",
    "LittleEndianExplicit",
    "LittleEndianImplicit",
    "RLELossless",
]
LOSSY_SYNTAX_NAMES = ["JPEG2000", "JPEGLSLossy", "JPEGProcess1", "JPEGProcess2_4"]
MAX_LOSSY_ERROR_HU = 65


@pytest.mark.parametrize("syntax_name", LOSSLESS_SYNTAX_NAMES + LOSSY_SYNTAX_NAMES)
def test_read_scan_decodes_transfer_syntax(shared_directory, syntax_name):
    directory = shared_directory / "formats/transfer-syntaxes"
    expected_hu = (pydicom.dcmread(directory / "reference.dcm").pixel_array - 1024).clip(-1024)
    is_lossy = syntax_name in LOSSY_SYNTAX_NAMES
    scan = read_scan(directory / f"{syntax_name}.dcm")
    assert np.abs(scan.axial[0] - expected_hu).max() <= (MAX_LOSSY_ERROR_HU if is_lossy else 0)
    assert scan.acquisition.is_lossy == is_lossy


@pytest.mark.parametrize(
    ("path", "expected_code", "expected_pattern"),
    [
        ("transfer-syntaxes/JPEGProcess6_8.dcm", "unsupported_transfer_syntax", "retired JPEG"),
        ("transfer-syntaxes/JPEGProcess10_12.dcm", "unsupported_transfer_syntax", "retired JPEG"),
        ("dicomdir", "multiple_studies", "(?s)2 patients.*radiograph.*MR"),
        ("dicomdir/DICOMDIR", "multiple_studies", "2 patients"),
        ("enhanced-perfusion.dcm", "unusable_series", "not HU"),
    ],
)
def test_read_scan_rejects_unsupported_file(
    shared_directory, path, expected_code, expected_pattern
):
    with assert_input_error(expected_code) as raised:
        read_scan(shared_directory / "formats" / path)
    assert re.search(expected_pattern, str(raised.value))


def test_read_scan_represents_gantry_tilt_as_shear(shared_directory):
    grid = read_scan(shared_directory / "formats/gantry-tilt").grid
    column_mm, row_mm, slice_mm = grid.spacing_mm
    assert slice_mm == approx(2.5, abs=0.01)
    expected_ml = column_mm * row_mm * 2.5 * np.cos(np.radians(18.5)) / 1000
    assert grid.voxel_ml == approx(expected_ml, rel=1e-3)


@pytest.mark.slow
def test_analyze_rejects_scan_without_lungs(shared_directory):
    with assert_input_error("no_lungs"):
        analyze(shared_directory / "formats/gantry-tilt")


@pytest.mark.slow
def test_analyze_assigns_cropped_lung_to_its_side(shared_directory):
    measurements = analyze(shared_directory / "formats/one-lung.mha").measurements
    assert measurements.right.volume_ml > 20 * measurements.left.volume_ml


@pytest.mark.slow
def test_analyze_does_not_grade_abdominal_scan(shared_directory):
    result = analyze(shared_directory / "formats/abdomen.nii.gz")
    assert "partial_coverage" in collect_warning_codes(result)
    assert result.severity.extent is None


@pytest.mark.slow
def test_analyze_agrees_between_thick_dicom_and_thin_nifti(shared_directory):
    dicom_result = analyze(shared_directory / "dicom/ricord1a-001012-5mm")
    actual = dicom_result.measurements
    expected = analyze(shared_directory / "covid/ricord1a-001012.nii.gz").measurements
    assert dicom_result.scan.spacing_mm[2] == approx(5)
    assert actual.both.volume_ml == approx(expected.both.volume_ml, rel=0.03)
    assert actual.both.lesion_percent == approx(expected.both.lesion_percent, abs=2)
    assert actual.right.consolidation_ml > 2 * actual.left.consolidation_ml


@pytest.mark.slow
def test_analyze_warns_of_scan_mirrored_front_to_back(shared_directory):
    scan = read_scan(shared_directory / "dicom/ricord1a-001012-5mm")
    result = analyze(replace_axial_voxels(scan, scan.axial[:, ::-1]))
    assert "orientation_mismatch" in collect_warning_codes(result)
