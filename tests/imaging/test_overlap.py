"""Tests of the overlap metrics against values that are computed by hand."""

import numpy as np
import pytest
from pytest import approx

from pneumetry.imaging.overlap import compute_overlap_metrics, compute_surface_dice


@pytest.fixture
def nested_rectangles():
    """A predicted mask of 4 x 10 pixels, and a reference that is its first half."""
    predicted, reference = np.zeros((2, 1, 20, 20), bool)
    predicted[0, 2:6, 2:12] = True
    reference[0, 2:6, 2:7] = True
    return predicted, reference


def test_compute_overlap_metrics_scores_oversegmentation(nested_rectangles):
    metrics = compute_overlap_metrics(*nested_rectangles)
    assert (metrics.dice, metrics.sensitivity, metrics.precision) == approx((2 / 3, 1, 0.5))


def test_compute_overlap_metrics_has_no_dice_for_empty_masks():
    empty_mask = np.zeros((1, 20, 20), bool)
    assert compute_overlap_metrics(empty_mask, empty_mask).dice is None


def test_compute_surface_dice_counts_voxels_within_tolerance(nested_rectangles):
    # The contours have 24 and 14 pixels. Six of the first are over 3 mm from the second.
    assert compute_surface_dice(*nested_rectangles, (5, 1, 1)) == approx(32 / 38)
