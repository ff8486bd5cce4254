"""Operations on axial masks: slice-wise binary morphology, components and nearest labels."""

from collections.abc import Callable

import cv2
import numpy as np

from pneumetry.imaging.grid import Spacing, compute_bounding_box

#: `find_nearest_codes` measures distances on a grid of about this spacing.
_NEAREST_CODE_GRID_MM = 3


def map_mask_slices(function: Callable[[np.ndarray], np.ndarray], mask: np.ndarray) -> np.ndarray:
    """Apply `function` to a uint8 copy of each nonempty slice, and return a Boolean volume."""
    mapped = np.zeros(mask.shape, bool)
    for slice_index in np.flatnonzero(mask.any(axis=(1, 2))):
        mapped[slice_index] = function(mask[slice_index].astype(np.uint8, order="C"))
    return mapped


def dilate_with_disk(mask: np.ndarray, radius_mm: float, pixel_mm: float) -> np.ndarray:
    """Return the dilation of each slice by a disk of `radius_mm`, or of at least one pixel."""
    return _apply_disk_operation(cv2.MORPH_DILATE, mask, radius_mm / pixel_mm)


def erode_with_disk(mask: np.ndarray, radius_mm: float, pixel_mm: float) -> np.ndarray:
    """Return the erosion of each slice by a disk of `radius_mm`, or of at least one pixel."""
    return _apply_disk_operation(cv2.MORPH_ERODE, mask, radius_mm / pixel_mm)


def open_with_disk(mask: np.ndarray, radius_mm: float, pixel_mm: float) -> np.ndarray:
    """Return the opening of each slice by a disk of `radius_mm`, or of at least one pixel."""
    return _apply_disk_operation(cv2.MORPH_OPEN, mask, radius_mm / pixel_mm)


def close_with_disk(mask: np.ndarray, radius_mm: float, pixel_mm: float) -> np.ndarray:
    """Return the closing of each slice by a disk of `radius_mm`, or of at least one pixel."""
    return _apply_disk_operation(cv2.MORPH_CLOSE, mask, radius_mm / pixel_mm)


def dilate_mask(mask: np.ndarray, radius_px: int = 1) -> np.ndarray:
    """Return the dilation of each slice by a disk of `radius_px` pixels."""
    return _apply_disk_operation(cv2.MORPH_DILATE, mask, radius_px)


def _apply_disk_operation(operation: int, mask: np.ndarray, radius_px: float) -> np.ndarray:
    diameter_px = 2 * max(round(radius_px), 1) + 1
    disk = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (diameter_px, diameter_px))
    return map_mask_slices(lambda plane: cv2.morphologyEx(plane, operation, disk), mask)


def fill_mask_holes(mask: np.ndarray) -> np.ndarray:
    """Return `mask` with the holes in each slice filled."""

    def fill_plane(plane: np.ndarray) -> np.ndarray:
        contours, _ = cv2.findContours(plane, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
        return cv2.drawContours(plane, contours, -1, 1, cv2.FILLED)

    return map_mask_slices(fill_plane, mask)


def compute_convex_hull_mask(mask: np.ndarray) -> np.ndarray:
    """Return the filled convex hull of each slice."""
    return map_mask_slices(
        lambda plane: cv2.fillConvexPoly(plane, find_convex_hull_vertices(plane), 1), mask
    )


def find_convex_hull_vertices(plane: np.ndarray) -> np.ndarray:
    """Return the (column, row) of each vertex of the convex hull of a nonempty uint8 `plane`."""
    contours, _ = cv2.findContours(plane, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    return cv2.convexHull(np.concatenate(contours)).reshape(-1, 2)


def label_components(mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the 6-connected components, labelled from 1, and the voxel count of each label.

    The count of label 0, the background, is 0.
    """
    import cc3d

    components = cc3d.connected_components(mask, connectivity=6)
    voxel_counts = np.bincount(components[mask != 0], minlength=1)
    return components, voxel_counts


def find_nearest_codes(
    codes: np.ndarray, query_mask: np.ndarray, spacing_mm: Spacing
) -> np.ndarray:
    """Return the nearest nonzero value of `codes` for each voxel of `query_mask`, in C order.

    Distances are measured on a subsampled grid. If that has no nonzero value, every voxel gets the
    maximum of `codes`, which is 0 if `codes` is empty.
    """
    from scipy import ndimage

    steps = [max(round(_NEAREST_CODE_GRID_MM / step_mm), 1) for step_mm in spacing_mm]
    z_step, y_step, x_step = steps
    coarse_codes = codes[::z_step, ::y_step, ::x_step]
    if not coarse_codes.any():
        return np.full(np.count_nonzero(query_mask), codes.max(initial=0))
    nearest_indices = ndimage.distance_transform_edt(
        coarse_codes == 0,
        np.multiply(steps, spacing_mm),
        return_distances=False,
        return_indices=True,
    )
    nearest_codes = coarse_codes[tuple(nearest_indices)]
    codes_by_slice = [np.zeros(0, np.uint8)]
    query_slices = compute_bounding_box(query_mask)[0]
    for z in range(query_slices.start, query_slices.stop):
        y, x = np.nonzero(query_mask[z])
        codes_by_slice.append(nearest_codes[z // z_step, y // y_step, x // x_step])
    return np.concatenate(codes_by_slice)
