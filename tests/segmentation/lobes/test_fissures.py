import numpy as np
import pytest

from pneumetry.segmentation.lobes.fissures import snap_to_fissure

SPACING_MM = (1.25, 1.0, 1.0)
SCAN_SHAPE = (80, 100, 100)
LOGIT_SHAPE = (25, 25, 25)


def compute_fissure_distance_mm(shape):
    """Return the signed distance to a curved, oblique surface through a cube of 100 mm."""
    axes_mm = ((np.arange(size) + 0.5) * 100 / size - 50 for size in shape)
    z, y, x = np.meshgrid(*axes_mm, indexing="ij")
    return ((z - 0.5 * y + x**2 / 400) / np.sqrt(1.25 + (x / 200) ** 2)).astype(np.float32)


def snap_offset_boundary(contrast_hu, offset_mm):
    """Return the remaining offset in mm of a snapped boundary, and its visible fraction."""
    noise_hu = np.random.default_rng(0).normal(-850, 25, SCAN_SHAPE)
    fissure_hu = contrast_hu * np.exp(-(compute_fissure_distance_mm(SCAN_SHAPE) ** 2) / 1.5)
    hu = (noise_hu + fissure_hu).astype(np.int16)
    distance_mm = compute_fissure_distance_mm(LOGIT_SHAPE)
    search_mask = np.zeros(LOGIT_SHAPE, bool)
    search_mask[2:-2, 2:-2, 2:-2] = True
    logits, visible_fraction = snap_to_fissure(distance_mm - offset_mm, search_mask, hu, SPACING_MM)
    near_fissure = search_mask & (abs(distance_mm) < 4)
    return (distance_mm - logits)[near_fissure].mean(), visible_fraction


@pytest.mark.parametrize("offset_mm", [-5, 0, 3])
def test_snap_to_fissure_moves_boundary_onto_faint_fissure(offset_mm):
    error_mm, visible_fraction = snap_offset_boundary(contrast_hu=40, offset_mm=offset_mm)
    assert abs(error_mm) < 0.7
    assert visible_fraction > 0.7


def test_snap_to_fissure_ignores_noise():
    error_mm, visible_fraction = snap_offset_boundary(contrast_hu=0, offset_mm=3)
    assert error_mm == pytest.approx(3, abs=0.7)
    assert visible_fraction < 0.1


def test_snap_to_fissure_preserves_logits_without_boundary():
    logits = np.ones((9, 9, 9), np.float32)
    hu = np.zeros((18, 18, 18), np.int16)
    snapped_logits, visible_fraction = snap_to_fissure(logits, logits > 0, hu, SPACING_MM)
    np.testing.assert_array_equal(snapped_logits, logits)
    assert visible_fraction == 0
