"""Lung and pleural segmentation with the bundled networks, mostly on one modified real scan."""

import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from file_helpers import collect_warning_codes
from pytest import approx

from pneumetry import Scan, analyze, read_scan
from pneumetry.imaging.grid import Grid, Spacing
from pneumetry.imaging.overlap import compute_overlap_metrics
from pneumetry.imaging.resampling import resize_volume
from pneumetry.imaging.structures import EFFUSION, LEFT, PNEUMOTHORAX, RIGHT
from pneumetry.io.masks import read_mask

sys.path.append(str(Path(__file__).parents[3] / "benchmarks"))
import synthetic_disease


class SegmentedScan(NamedTuple):
    hu: np.ndarray
    spacing_mm: Spacing
    lungs: np.ndarray


def analyze_array(hu, spacing_mm):
    grid = Grid.from_axial(hu.shape, spacing_mm)
    return analyze(Scan(grid.to_native_view(hu), grid.affine))


def get_lesion_percent(result):
    return result.measurements.both.lesion_percent


@pytest.fixture(scope="module")
def normal_scan(shared_directory):
    """A real scan without disease, resampled to 5 mm slices."""
    scan = read_scan(shared_directory / "clear/lidc-0005.nii.gz")
    hu = resize_volume(scan.axial, (len(scan.axial) // 2, *scan.axial.shape[1:])).astype(np.int16)
    spacing_mm = (5.0, *scan.grid.axial_spacing_mm[1:])
    result = analyze_array(hu, spacing_mm)
    assert not result.maps["pleura"].any()
    assert "orientation_mismatch" not in collect_warning_codes(result)
    return SegmentedScan(hu, spacing_mm, result.lungs.axial)


def test_lungs_of_phantom_match_its_masks(phantom, result):
    for side in (LEFT, RIGHT):
        predicted, reference = result.lungs.axial == side, phantom.lungs.axial == side
        assert compute_overlap_metrics(predicted, reference).dice > 0.95


@pytest.mark.slow
def test_consolidated_lung_is_segmented_as_lung_and_lesion(normal_scan):
    hu, spacing_mm, lungs = normal_scan
    result = analyze_array(synthetic_disease.fill_region(hu, lungs == RIGHT, 35), spacing_mm)
    assert get_lesion_percent(result) == approx(100 * np.mean(lungs[lungs > 0] == RIGHT), abs=3)
    assert "orientation_mismatch" not in collect_warning_codes(result)


@pytest.mark.slow
def test_fluid_filled_side_has_no_lung(normal_scan):
    hu, spacing_mm, lungs = normal_scan
    result = analyze_array(synthetic_disease.fill_region(hu, lungs == LEFT, 10), spacing_mm)
    assert "one_lung" in collect_warning_codes(result)
    assert get_lesion_percent(result) < 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("simulate_pneumothorax", "air_ml"),
    [
        (synthetic_disease.simulate_anterior_pneumothorax, 1200),
        (synthetic_disease.simulate_circumferential_pneumothorax, 600),
        (synthetic_disease.simulate_circumferential_pneumothorax, 1200),
    ],
)
def test_pneumothorax_is_segmented_and_compressed_lung_is_not_lesion(
    normal_scan, simulate_pneumothorax, air_ml
):
    hu, spacing_mm, lungs = normal_scan
    diseased_hu, reference = simulate_pneumothorax(hu, lungs == RIGHT, spacing_mm, air_ml)
    result = analyze_array(diseased_hu, spacing_mm)
    predicted = result.maps["pleura"] == PNEUMOTHORAX.code
    assert compute_overlap_metrics(predicted, reference).dice > 0.85
    assert get_lesion_percent(result) < 1


@pytest.mark.slow
def test_rotated_scan_has_same_lungs_and_orientation_warning(normal_scan):
    hu, spacing_mm, lungs = normal_scan
    result = analyze_array(np.rot90(hu, 1, (1, 2)), spacing_mm)
    assert np.mean(np.rot90(result.lungs.axial, -1, (1, 2)) == lungs) > 0.995
    assert "orientation_mismatch" in collect_warning_codes(result)


@pytest.mark.slow
def test_mirrored_scan_has_orientation_warning(normal_scan):
    result = analyze_array(normal_scan.hu[..., ::-1], normal_scan.spacing_mm)
    assert "orientation_mismatch" in collect_warning_codes(result)


@pytest.mark.slow
@pytest.mark.parametrize("side", [LEFT, RIGHT])
def test_scan_cropped_to_single_lung_labels_it_as_that_side(normal_scan, side):
    hu, spacing_mm, lungs = normal_scan
    columns = np.flatnonzero((lungs == side).any(axis=(0, 1)))
    box = np.s_[..., columns[0] + 8 :] if side == LEFT else np.s_[..., : columns[-1] - 8]
    predicted = analyze_array(hu[box], spacing_mm).lungs.axial
    assert np.mean(predicted[lungs[box] == side] == side) > 0.97


@pytest.mark.slow
def test_real_effusion_is_segmented_and_is_not_lesion(shared_directory):
    result = analyze(shared_directory / "other/lung1-024.nii.gz")
    reference_path = shared_directory / "other/lung1-024_effusion.nii.gz"
    reference = read_mask(reference_path, result.image, "effusion") > 0
    assert compute_overlap_metrics(result.maps["pleura"] == EFFUSION.code, reference).dice > 0.85
    assert np.mean(result.lesions.axial[reference] > 0) < 0.1


@pytest.mark.slow
def test_involvement_is_invariant_to_spacing_rounding_and_chest_size(phantom):
    hu = resize_volume(phantom.scan.axial, (60, *phantom.scan.axial.shape[1:]))
    _, row_mm, column_mm = phantom.scan.grid.axial_spacing_mm
    expected_percent = get_lesion_percent(analyze_array(hu, (4.999, row_mm, column_mm)))
    rounded_up = analyze_array(hu, (5.001, row_mm, column_mm))
    half_size = analyze_array(hu, (2.5, row_mm / 2, column_mm / 2))
    assert get_lesion_percent(rounded_up) == approx(expected_percent, abs=0.05)
    assert get_lesion_percent(half_size) == approx(expected_percent, abs=1.5)
