"""Tests of the checks that a volume is a CT in HU, and of estimating HU from a window."""

import numpy as np
import pytest
from assertions import assert_input_error
from file_helpers import (
    assert_scan_refused,
    collect_warning_codes,
    convert_hu_to_uint8,
    write_nifti_array,
)
from pytest import approx

from pneumetry import analyze, read_scan


def add_offset_and_padding(hu):
    return np.pad(hu + 1024, ((9, 9), (0, 0), (0, 0)), constant_values=-2000)


@pytest.fixture
def windowed_path(phantom, tmp_path):
    """The phantom as an 8-bit volume."""
    values = convert_hu_to_uint8(phantom.scan.hu)
    return write_nifti_array(tmp_path / "a.nii", values, phantom.scan.grid.affine)


@pytest.mark.parametrize(
    ("transform", "expected_code", "expected_text"),
    [
        (convert_hu_to_uint8, "missing_window", "`window="),
        (lambda hu: (hu + 1024) / 2000, "normalized_values", "0 to 1,"),
        (lambda hu: (hu - hu.mean()) / hu.std(), "normalized_values", ""),
        (lambda hu: hu + 1024, "offset_values", "1024"),
        (add_offset_and_padding, "offset_values", "1024"),
        (lambda hu: (hu + 1024) // 3, "no_air_values", ""),
        (np.zeros_like, "blank_scan", ""),
        (lambda hu: np.stack([hu, hu], axis=3), "multiple_volumes", ""),
        (lambda hu: hu[:, 50:51], "non_axial_slice", ""),
    ],
)
def test_read_scan_rejects_volume_that_is_not_ct_in_hu(
    phantom, tmp_path, transform, expected_code, expected_text
):
    values = transform(phantom.scan.hu)
    path = write_nifti_array(tmp_path / "a.nii", values, phantom.scan.grid.affine)
    assert expected_text in assert_scan_refused(path, expected_code)


def test_read_scan_converts_8_bit_values_with_window(phantom, windowed_path):
    scan = read_scan(windowed_path, window=(-1350, 150))
    # One 8-bit step is 5.9 HU.
    np.testing.assert_allclose(scan.axial, phantom.scan.axial.clip(max=150), atol=4)


@pytest.mark.slow
def test_analyze_estimates_hu_from_window(result, windowed_path):
    windowed_result = analyze(windowed_path, window=(-1350, 150))
    actual = windowed_result.measurements.both
    expected = result.measurements.both
    assert actual.lesion_percent == approx(expected.lesion_percent, abs=0.5)
    assert actual.mean_hu == approx(expected.mean_hu, abs=5)
    assert windowed_result.scan.hu == "estimated"
    assert "estimated_hu" in collect_warning_codes(windowed_result)


def test_analyze_rejects_level_and_width_as_window(windowed_path):
    with assert_input_error("invalid_window"):
        analyze(windowed_path, window=(-600, 1500))


def test_analyze_rejects_window_for_scan_in_hu(phantom):
    with assert_input_error("window_requires_8_bit"):
        analyze(phantom.scan, window=(-1350, 150))
