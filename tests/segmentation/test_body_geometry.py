import numpy as np
from pytest import approx

from pneumetry.segmentation.body_geometry import estimate_adult_equivalent_spacing, find_thorax_box


def test_adult_equivalent_spacing_magnifies_only_small_complete_chest(phantom):
    hu = phantom.scan.axial
    spacing_mm = phantom.scan.grid.axial_spacing_mm
    half_spacing_mm = tuple(step_mm / 2 for step_mm in spacing_mm)
    assert estimate_adult_equivalent_spacing(hu, spacing_mm) == spacing_mm
    assert estimate_adult_equivalent_spacing(hu, half_spacing_mm) == approx(spacing_mm, rel=0.1)
    assert estimate_adult_equivalent_spacing(hu[:, 30:-30, 40:-40], spacing_mm) == spacing_mm


def test_find_thorax_box_crops_long_scan_to_chest(phantom):
    chest_hu = phantom.scan.axial
    lower_body_hu = np.repeat(chest_hu[:1], 3 * len(chest_hu), axis=0)
    hu = np.concatenate([lower_body_hu, chest_hu])
    slices, _ = find_thorax_box(hu, phantom.scan.grid.axial_spacing_mm)
    assert 2 * len(chest_hu) < slices.start < len(lower_body_hu)
    assert slices.stop >= len(hu)
