import numpy as np
import pytest
from assertions import assert_input_error

from pneumetry import LabelMap, analyze, repair_lungs
from pneumetry.imaging.grid import Grid
from pneumetry.imaging.structures import CONSOLIDATION, LEFT, RIGHT


@pytest.fixture(scope="module")
def defect_mask(phantom):
    """The consolidation within 15 mm of a point on the right lung's posterior wall."""
    consolidation = phantom.lesions.axial == CONSOLIDATION.code
    slice_index, _, column = np.argwhere(consolidation).mean(axis=0).astype(int)
    row = np.flatnonzero(consolidation[slice_index, :, column]).max()
    z, y, x = np.indices(consolidation.shape, sparse=True)
    slice_mm, row_mm, column_mm = phantom.scan.grid.axial_spacing_mm
    offsets_mm = (slice_mm * (z - slice_index), row_mm * (y - row), column_mm * (x - column))
    return consolidation & (sum(offset_mm**2 for offset_mm in offsets_mm) <= 15**2)


@pytest.fixture(scope="module")
def defective_lungs(phantom, defect_mask):
    return LabelMap(phantom.lungs.axial * ~defect_mask, phantom.lungs.grid)


def test_repair_lungs_fills_defect_but_not_heart(phantom, defective_lungs, defect_mask):
    repaired = repair_lungs(defective_lungs).axial
    input_mask = defective_lungs.axial > 0
    assert (repaired[defect_mask] == RIGHT).mean() > 0.7
    assert (repaired[phantom.lungs.axial == 0] > 0).sum() < 0.005 * np.count_nonzero(repaired)
    np.testing.assert_array_equal(repaired[input_mask], defective_lungs.axial[input_mask])


def test_repair_lungs_ignores_concavity_far_from_wall_with_anisotropic_pixels():
    # A slice of a coronal reformat, with a notch that opens 24 mm behind the front of the lungs.
    notch = np.s_[0, 10:14, 150:180]
    axial = np.zeros((1, 50, 300), np.uint8)
    axial[0, 2:48, 10:60] = RIGHT
    axial[0, 10:48, 100:240] = LEFT
    axial[0, 2:48, 260:290] = RIGHT
    axial[notch] = 0
    lungs = LabelMap(axial, Grid.from_axial(axial.shape, (1, 3, 0.7)))
    assert not repair_lungs(lungs).axial[notch].any()


def test_repair_lungs_changes_only_selected_slices(defective_lungs, defect_mask):
    slice_index = int(defect_mask.sum(axis=(1, 2)).argmax())
    repaired = repair_lungs(defective_lungs, slices=[slice_index]).axial
    assert set(np.nonzero(repaired != defective_lungs.axial)[0]) == {slice_index}


def test_repair_lungs_leaves_defect_wider_than_ball(defective_lungs, defect_mask):
    assert (repair_lungs(defective_lungs, radius_mm=4).axial[defect_mask] > 0).mean() < 0.1


@pytest.mark.parametrize("radius_mm", [0, 151])
def test_repair_lungs_rejects_radius_out_of_range(defective_lungs, radius_mm):
    with assert_input_error("invalid_repair_radius") as raised:
        repair_lungs(defective_lungs, radius_mm=radius_mm)
    assert f"is {radius_mm} mm" in str(raised.value)


def test_analyze_segments_and_measures_repaired_lungs(phantom, defective_lungs, defect_mask):
    masks = {"lungs": defective_lungs, "lobes": phantom.lobes}
    unrepaired = analyze(phantom.scan, **masks)
    repaired = analyze(phantom.scan, **masks, repair_lungs=True)
    assert (repaired.lesions.axial[defect_mask] > 0).mean() > 0.6
    assert repaired.measurements.right.lesion_ml > unrepaired.measurements.right.lesion_ml + 2
    assert (unrepaired.repair_radius_mm, repaired.repair_radius_mm) == (None, 50)
