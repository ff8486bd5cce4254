"""Assignment of the voxels of a binary mask to the patient's left or right side."""

import numpy as np

from pneumetry.imaging.grid import Spacing, compute_bounding_box
from pneumetry.imaging.morphology import (
    dilate_mask,
    erode_with_disk,
    find_nearest_codes,
    label_components,
)
from pneumetry.imaging.structures import LEFT, RIGHT

_MIN_TISSUE_HU = -300
_MIDLINE_SAMPLE_SLICE_COUNT = 16
#: A component whose left fraction differs from one half by more than this lies on one side.
_UNILATERAL_MARGIN = 0.25
#: The erosions that are tried in turn to separate touching lungs.
_EROSION_RADII_MM = (0, 2, 4, 7, 11, 16)
#: An eroded lung is dilated again by this multiple of the erosion radius, within the mask.
_REGROWTH_FACTOR = 4
#: The smaller of two lungs exceeds this fraction of the larger one's volume.
_MIN_LUNG_VOLUME_RATIO = 0.1
#: The centroids of two lungs are further apart than this, from left to right.
_MIN_LUNG_SEPARATION_MM = 60


def find_body_midline(hu: np.ndarray) -> float:
    """Return the column of the axial array `hu` that has half of the tissue on either side."""
    slice_step = max(len(hu) // _MIDLINE_SAMPLE_SLICE_COUNT, 1)
    cumulative_counts = np.cumsum((hu[::slice_step] > _MIN_TISSUE_HU).sum(axis=(0, 1)))
    return float(np.searchsorted(cumulative_counts, cumulative_counts[-1] / 2))


def classify_voxel_sides(
    query_mask: np.ndarray, lungs: np.ndarray, hu: np.ndarray, spacing_mm: Spacing
) -> np.ndarray:
    """Return `LEFT` or `RIGHT` for each voxel of `query_mask`, in C order: the nearest lung's side.

    If `lungs` lacks a side, the body's midline decides. A connected component that lies mostly on
    one side is assigned to it entirely, because air and fluid displace the ipsilateral lung.
    """
    box = compute_bounding_box(lungs | query_mask)
    query_box = compute_bounding_box(query_mask)
    cropped_query = query_mask[query_box]
    if all((lungs[box] == side).any() for side in (LEFT, RIGHT)):
        is_left = find_nearest_codes(lungs[box], query_mask[box], spacing_mm) == LEFT
    else:
        is_left = np.nonzero(cropped_query)[2] + query_box[2].start > find_body_midline(hu[box[0]])
    components, voxel_counts = label_components(cropped_query)
    voxel_labels = components[cropped_query]
    left_counts = np.bincount(voxel_labels, is_left, len(voxel_counts))
    left_fractions = (left_counts / voxel_counts.clip(1))[voxel_labels]
    is_unilateral = np.abs(left_fractions - 0.5) > _UNILATERAL_MARGIN
    is_left = np.where(is_unilateral, left_fractions > 0.5, is_left)
    return np.where(is_left, np.uint8(LEFT), np.uint8(RIGHT))


def split_lung_sides(mask: np.ndarray, hu: np.ndarray, spacing_mm: Spacing) -> np.ndarray:
    """Return the axial lung `mask` with the codes `LEFT` and `RIGHT`.

    Touching lungs are eroded until they separate, and dilated again within the mask. Each component
    that remains, such as a single lung, gets the side of the midline on which its centroid lies.
    """
    sides = np.zeros(mask.shape, np.uint8)
    box = compute_bounding_box(mask)
    lungs = mask[box] > 0
    if not lungs.size:
        return sides
    cropped_sides = sides[box]
    pixel_mm = spacing_mm[2]
    midline_column = find_body_midline(hu[box[0]]) - box[2].start
    for radius_mm in _EROSION_RADII_MM:
        eroded = erode_with_disk(lungs, radius_mm, pixel_mm) if radius_mm else lungs
        components, voxel_counts, centroid_columns = _measure_components(eroded)
        largest_labels = np.argsort(voxel_counts)[::-1][:2]
        lung_columns = centroid_columns[largest_labels]
        if _is_lung_pair(voxel_counts[largest_labels], lung_columns, pixel_mm):
            right_label, left_label = largest_labels[np.argsort(lung_columns)]
            cropped_sides[components == right_label] = RIGHT
            cropped_sides[components == left_label] = LEFT
            midline_column = float(lung_columns.mean())
            _grow_sides(cropped_sides, lungs, round(_REGROWTH_FACTOR * radius_mm / pixel_mm))
            break
    unassigned = lungs & (cropped_sides == 0)
    components, _, centroid_columns = _measure_components(unassigned)
    component_sides = np.where(centroid_columns > midline_column, LEFT, RIGHT)
    cropped_sides[unassigned] = component_sides[components[unassigned]]
    return sides


def _is_lung_pair(voxel_counts: np.ndarray, centroid_columns: np.ndarray, pixel_mm: float) -> bool:
    """Return whether the two largest components, in descending size, can be the two lungs."""
    return bool(
        len(voxel_counts) == 2
        and voxel_counts[1] > _MIN_LUNG_VOLUME_RATIO * voxel_counts[0]
        and np.ptp(centroid_columns) * pixel_mm > _MIN_LUNG_SEPARATION_MM
    )


def _grow_sides(sides: np.ndarray, lungs: np.ndarray, distance_px: int) -> None:
    """Dilate both sides in place, one pixel at a time, into the unassigned voxels of `lungs`."""
    for _ in range(distance_px):
        for side in (RIGHT, LEFT):
            sides[dilate_mask(sides == side) & lungs & (sides == 0)] = side


def _measure_components(mask: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the component labels, and each component's voxel count and centroid column."""
    components, voxel_counts = label_components(mask)
    columns = np.broadcast_to(np.arange(mask.shape[2], dtype=np.int16), mask.shape)[mask]
    column_sums = np.bincount(components[mask], columns, minlength=1)
    return components, voxel_counts, column_sums / voxel_counts.clip(1)
