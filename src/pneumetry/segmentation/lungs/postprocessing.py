"""The postprocessing of lung probabilities: smoothing, and handling of stray components."""

import cv2
import numpy as np

from pneumetry.imaging.grid import compute_bounding_box
from pneumetry.imaging.morphology import dilate_mask, label_components

#: A separate component is lung if it exceeds this fraction of the largest component.
_MIN_COMPONENT_FRACTION = 0.1
#: This lower fraction applies to a component that may join the largest outside the scan.
_MIN_TRUNCATED_COMPONENT_FRACTION = 0.01
#: A side with at most this fraction of all lung voxels is not a lung.
_MIN_SIDE_FRACTION = 0.01
_SMOOTHING_SIGMA_MM = 5
#: The weight of the smoothed probability rises from 0 at this HU to 1 at this many HU higher.
_SMOOTHING_START_HU, _SMOOTHING_RANGE_HU = -300, 200
#: Probabilities are kept within this distance of the lungs, for the later edge refinement.
_EDGE_MARGIN_PX = 2


def smooth_nonaerated_across_slices(lung: np.ndarray, hu: np.ndarray, slice_mm: float) -> None:
    """Smooth the probability `lung` across slices in place, but only in soft tissue.

    Soft tissue shows no edge, so the slice network's output there varies from slice to slice.
    """
    sigma = _SMOOTHING_SIGMA_MM / slice_mm
    kernel_size = (1, 2 * round(2 * sigma) + 1)
    smoothed = cv2.GaussianBlur(
        lung.reshape(len(lung), -1), kernel_size, 0, sigmaY=sigma, borderType=cv2.BORDER_REPLICATE
    ).reshape(lung.shape)
    for plane, smoothed_plane, plane_hu in zip(lung, smoothed, hu, strict=True):
        weight = ((plane_hu - _SMOOTHING_START_HU) / _SMOOTHING_RANGE_HU).clip(0, 1)
        plane += weight * (smoothed_plane - plane)


def remove_stray_components(
    lung: np.ndarray, right_side: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Remove components such as bowel gas from the probability `lung`.

    Also return a map that is positive in the right lung and negative in the left. In that map, a
    stray patch of one side that is attached to the other lung is reassigned to that lung.
    """
    lung_mask = _select_main_components(lung > 0.5)
    right_margin = (right_side - 0.5) * lung_mask
    for side_mask in (right_margin > 0, right_margin < 0):
        is_lung = np.count_nonzero(side_mask) > _MIN_SIDE_FRACTION * np.count_nonzero(lung_mask)
        stray_mask = side_mask & ~_select_main_components(side_mask) if is_lung else side_mask
        if stray_mask.any():
            components, voxel_counts = label_components(lung_mask)
            has_other_side = np.zeros(len(voxel_counts), bool)
            has_other_side[components[lung_mask & ~side_mask]] = True
            right_margin[stray_mask & has_other_side[components]] *= -1
    # Edge refinement may enlarge the outline, so the margin takes the side of the adjacent lung.
    kernel_size = (2 * _EDGE_MARGIN_PX + 3,) * 2
    for plane in right_margin:
        plane += (plane == 0) * cv2.blur(plane, kernel_size)
    return lung * dilate_mask(lung_mask, _EDGE_MARGIN_PX), right_margin


def _select_main_components(mask: np.ndarray) -> np.ndarray:
    """Return the components of `mask` that are large and share a slice with the largest."""
    selected = np.zeros(mask.shape, bool)
    box = (slice(None), *compute_bounding_box(mask)[1:])
    if not mask[box].size:
        return selected
    components, voxel_counts = label_components(mask[box])
    largest_label = int(voxel_counts.argmax())
    min_counts = np.full(len(voxel_counts), _MIN_COMPONENT_FRACTION * voxel_counts.max())
    for end_slice in (components[0], components[-1]):
        if largest_label in end_slice:
            min_counts[end_slice] = _MIN_TRUNCATED_COMPONENT_FRACTION * voxel_counts.max()
    # Both lungs lie at about the same height, unlike bowel or the air between head and arms.
    shared_slices = components[(components == largest_label).any(axis=(1, 2))]
    is_level = np.bincount(shared_slices[shared_slices > 0], minlength=len(voxel_counts)) > 0
    selected[box] = ((voxel_counts > min_counts) & is_level).take(components)
    return selected
