"""Metrics of the overlap between a predicted mask and a reference mask."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage, spatial

from pneumetry.imaging.grid import Spacing, compute_bounding_box

SURFACE_TOLERANCE_MM = 3.0
#: `KDTree.query` excludes its upper bound, and the tolerance is inclusive.
_QUERY_BOUND_MM = SURFACE_TOLERANCE_MM + 1e-6


@dataclass(frozen=True)
class OverlapMetrics:
    """Voxel-wise scores from 0 to 1. A score is `None` if its denominator is zero."""

    dice: float | None
    sensitivity: float | None
    precision: float | None


def compute_overlap_metrics(predicted: np.ndarray, reference: np.ndarray) -> OverlapMetrics:
    """Return the voxel-wise scores of two Boolean masks of the same shape."""
    overlap_count = int(np.count_nonzero(predicted & reference))
    predicted_count = int(np.count_nonzero(predicted))
    reference_count = int(np.count_nonzero(reference))
    total_count = predicted_count + reference_count
    return OverlapMetrics(
        dice=2 * overlap_count / total_count if total_count else None,
        sensitivity=overlap_count / reference_count if reference_count else None,
        precision=overlap_count / predicted_count if predicted_count else None,
    )


def compute_surface_dice(
    predicted: np.ndarray, reference: np.ndarray, spacing_mm: Spacing
) -> float | None:
    """Return the fraction of all surface voxels within `SURFACE_TOLERANCE_MM` of the other surface.

    It is 0 if one mask is empty, and `None` if both are.
    """
    if not (predicted.any() and reference.any()):
        return 0.0 if predicted.any() or reference.any() else None
    box = compute_bounding_box(predicted | reference, margin=(1, 1, 1))
    predicted_points_mm = _find_surface_indices(predicted[box]) * spacing_mm
    reference_points_mm = _find_surface_indices(reference[box]) * spacing_mm
    is_within_tolerance = [
        _is_within_tolerance(predicted_points_mm, reference_points_mm),
        _is_within_tolerance(reference_points_mm, predicted_points_mm),
    ]
    return float(np.concatenate(is_within_tolerance).mean())


def _is_within_tolerance(points_mm: np.ndarray, surface_points_mm: np.ndarray) -> np.ndarray:
    tree = spatial.KDTree(surface_points_mm)
    distances_mm, _ = tree.query(points_mm, distance_upper_bound=_QUERY_BOUND_MM)
    return np.isfinite(distances_mm)


def _find_surface_indices(mask: np.ndarray) -> np.ndarray:
    # The border of the scan is not a surface, so the surface of a single slice is its contour.
    surface = mask & ~ndimage.binary_erosion(mask, border_value=1)
    return np.argwhere(surface if surface.any() else mask)
