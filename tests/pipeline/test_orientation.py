import re

import numpy as np
import pytest
from pytest import approx

from pneumetry import LabelMap, Scan, analyze, correct, load_result, read_scan
from pneumetry.imaging.grid import Grid
from pneumetry.imaging.orientation import BodyOrientation
from pneumetry.reporting.slices import get_edge_letters
from pneumetry.segmentation import prepared_scan

#: Each maps an upright axial array to a misoriented one.
TRANSFORMS = {
    "reversed": lambda axial: axial[::-1],
    "quarter_turn": lambda axial: np.rot90(axial, 1, (1, 2)),
    "half_turn": lambda axial: np.rot90(axial, 2, (1, 2)),
    "feet_first": lambda axial: axial[::-1, :, ::-1],
    "rows_flipped": lambda axial: axial[:, ::-1],
}


def transform_scan(scan, transform):
    hu = transform(scan.axial)
    grid = Grid.from_axial(hu.shape, scan.grid.axial_spacing_mm)
    return Scan(grid.to_native_view(hu), grid.affine)


def get_orientation_warnings(result):
    return [warning for warning in result.warnings if warning.code == "orientation_mismatch"]


@pytest.fixture(scope="module")
def upright_result(shared_directory):
    return analyze(read_scan(shared_directory / "radiopaedia/radiopaedia_27_86410_0.nii.gz"))


@pytest.fixture(scope="module")
def reversed_result(upright_result):
    return analyze(transform_scan(upright_result.image, TRANSFORMS["reversed"]))


@pytest.mark.parametrize("quarter_turns", range(4))
@pytest.mark.parametrize("is_reversed", [False, True])
@pytest.mark.parametrize("is_mirrored", [False, True])
def test_from_standard_view_inverts_to_standard_view(quarter_turns, is_reversed, is_mirrored):
    orientation = BodyOrientation(quarter_turns, is_reversed, is_mirrored)
    axial = np.arange(24).reshape(2, 3, 4)
    restored = orientation.from_standard_view(orientation.to_standard_view(axial))
    np.testing.assert_array_equal(restored, axial)


@pytest.mark.parametrize(
    ("orientation", "expected_letters"),
    [
        (BodyOrientation(), ["RLA", "RLH", "APH"]),
        (BodyOrientation(is_mirrored=True), ["RLA", "RLH", "APH"]),
        (BodyOrientation(is_reversed=True), ["RLA", "RLF", "APF"]),
        (BodyOrientation(is_reversed=True, is_mirrored=True), ["LRA", "LRF", "APF"]),
        (BodyOrientation(quarter_turns=2), ["LRP", "LRH", "PAH"]),
        # A counterclockwise turn brings the left edge to the bottom, and the top to the left.
        (BodyOrientation(quarter_turns=1), ["PAR", "PAH", "RLH"]),
    ],
)
def test_get_edge_letters_follows_anatomy(orientation, expected_letters):
    assert [get_edge_letters(orientation, axis) for axis in range(3)] == expected_letters


def test_report_labels_images_of_reversed_scan_by_anatomy(reversed_result, tmp_path):
    html = (reversed_result.save(tmp_path) / "report.html").read_text(encoding="utf-8")
    assert set(re.findall(r'"top-edge">(\w)<', html)) == {"A", "F"}


@pytest.mark.slow
@pytest.mark.parametrize("name", TRANSFORMS)
def test_analyze_gives_misoriented_scan_the_masks_of_the_original(upright_result, name):
    result = analyze(transform_scan(upright_result.image, TRANSFORMS[name]))
    for layer_name, layer in upright_result.layers.items():
        np.testing.assert_array_equal(
            result.layers[layer_name].axial, TRANSFORMS[name](layer.axial)
        )
    assert result.severity == upright_result.severity
    assert result.distribution == upright_result.distribution
    expected_zones = upright_result.measurements.left.zone_lesion_percent
    assert result.measurements.left.zone_lesion_percent == approx(expected_zones)
    assert len(get_orientation_warnings(result)) == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("axis", "expected_text"),
    [(0, "apices point to the feet"), (1, "spine lies in front"), (2, "heart lies on the right")],
)
def test_analyze_names_conflict_between_header_and_anatomy(shared_directory, axis, expected_text):
    scan = read_scan(shared_directory / "covid/coronacases_009.nii.gz")
    result = analyze(transform_scan(scan, lambda axial: np.flip(axial, axis)))
    [warning] = get_orientation_warnings(result)
    assert expected_text in warning.message


def test_analyze_detects_orientation_with_user_supplied_lungs(reversed_result):
    result = analyze(reversed_result.image, lungs=reversed_result.lungs)
    assert result.scan.orientation == BodyOrientation(is_reversed=True)
    np.testing.assert_array_equal(result.maps["lobes"], reversed_result.maps["lobes"])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["quarter_turn", "half_turn", "feet_first"])
@pytest.mark.parametrize("label_source", ["binary", "sides", "lobes"])
def test_analyze_assigns_supplied_masks_their_anatomical_sides(upright_result, name, label_source):
    scan = transform_scan(upright_result.image, TRANSFORMS[name])
    expected_lungs = TRANSFORMS[name](upright_result.lungs.axial)
    masks = {
        "binary": {"lungs": (expected_lungs > 0).astype(np.uint8)},
        "sides": {"lungs": expected_lungs},
        "lobes": {"lungs": expected_lungs, "lobes": TRANSFORMS[name](upright_result.maps["lobes"])},
    }[label_source]
    result = analyze(scan, **{key: LabelMap(mask, scan.grid) for key, mask in masks.items()})
    assert np.mean((result.lungs.axial == expected_lungs)[expected_lungs > 0]) > 0.99


def test_correct_keeps_recorded_orientation(reversed_result, tmp_path, monkeypatch):
    loaded = load_result(reversed_result.save(tmp_path))
    lungs = loaded.lungs.axial.copy()
    lungs.flat[np.flatnonzero(lungs)[0]] = 0
    monkeypatch.setattr(prepared_scan, "detect_orientation", pytest.fail)
    corrected = correct(loaded, lungs=LabelMap(lungs, loaded.lungs.grid))
    assert corrected.edited
    assert get_orientation_warnings(corrected) == get_orientation_warnings(reversed_result)
