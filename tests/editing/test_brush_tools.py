"""Tests of the brush, the eraser and lesion removal."""

import numpy as np
import pytest
from editing_helpers import ANTERIOR_LUNG_VOXEL, CONSOLIDATION_VOXEL, NORMAL_LUNG_VOXEL, draw_stroke
from file_helpers import replace_axial_voxels
from pytest import approx

from pneumetry.editing.brush_tools import BrushSettings, compute_lesion_removal_edit


@pytest.mark.parametrize(("is_3d", "expected_ml"), [(False, 3.53), (True, 14.1)])
def test_stroke_radius_is_in_millimetres(label_volume, is_3d, expected_ml):
    brush = BrushSettings("consolidation", radius_mm=15, is_3d=is_3d)
    draw_stroke(label_volume, brush, ANTERIOR_LUNG_VOXEL)
    painted_ml = label_volume.compute_region_metrics("left").consolidation_ml
    assert painted_ml == approx(expected_ml, rel=0.06)


def test_eraser_changes_only_voxels_in_hu_range(phantom, label_volume):
    eraser = BrushSettings(is_eraser=True, radius_mm=40, is_3d=True, range_hu=(-200, 200))
    draw_stroke(label_volume, eraser, CONSOLIDATION_VOXEL)
    removed_mask = (phantom.lesions.axial > 0) & (label_volume.to_layers()["lesions"] == 0)
    assert removed_mask.sum() > 1000
    assert phantom.scan.axial[removed_mask].min() >= -200


def test_any_lesion_brush_ignores_noise_when_classifying_patterns(phantom, label_volume):
    noise_hu = np.random.default_rng(0).normal(0, 90, phantom.scan.axial.shape)
    label_volume.scan = replace_axial_voxels(phantom.scan, -450 + noise_hu)
    draw_stroke(label_volume, BrushSettings(radius_mm=40), NORMAL_LUNG_VOXEL)
    slice_index = NORMAL_LUNG_VOXEL[0]
    was_normal = phantom.lesions.axial[slice_index] == 0
    painted_codes = label_volume.to_layers()["lesions"][slice_index][was_normal]
    assert np.mean(noise_hu > 150) > 0.04  # Without denoising, these would be consolidation.
    assert np.count_nonzero(painted_codes == 2) < 0.005 * np.count_nonzero(painted_codes)


def test_lesion_removal_erases_only_the_connected_component(label_volume):
    left_metrics = label_volume.compute_region_metrics("left")
    label_volume.extend_stroke(
        compute_lesion_removal_edit(label_volume, tuple(CONSOLIDATION_VOXEL))
    )
    right_metrics = label_volume.compute_region_metrics("right")
    assert right_metrics.consolidation_ml == 0
    assert 0 < right_metrics.lesion_ml < 60
    assert label_volume.compute_region_metrics("left") == left_metrics
