"""Bounding boxes of the axial array, which confine each tool's work to the voxels near it."""

from collections.abc import Sequence

import numpy as np

from pneumetry.imaging.grid import BoundingBox, Spacing
from pneumetry.imaging.volumes import Scan


def get_box_start(box: BoundingBox) -> np.ndarray:
    """Return the index of the first voxel of `box`."""
    return np.array([axis_range.start for axis_range in box])


def get_box_stop(box: BoundingBox) -> np.ndarray:
    """Return the exclusive end of `box` along each axis."""
    return np.array([axis_range.stop for axis_range in box])


def get_box_shape(box: BoundingBox) -> tuple[int, ...]:
    """Return the shape of the array that `box` selects."""
    return tuple(axis_range.stop - axis_range.start for axis_range in box)


def make_box(start: np.ndarray, stop: np.ndarray) -> BoundingBox:
    """Return the box from the integer indices `start` to `stop`, which is exclusive."""
    return tuple(map(slice, start.tolist(), stop.tolist()))


def to_relative_box(box: BoundingBox, origin: np.ndarray) -> BoundingBox:
    """Return `box` in the indices of a subarray whose first voxel is `origin`."""
    return make_box(get_box_start(box) - origin, get_box_stop(box) - origin)


def compute_box_around_points(
    scan: Scan, points: np.ndarray, margin_mm: float | np.ndarray
) -> BoundingBox:
    """Return the box of voxels within `margin_mm`, along each axis, of the (n, 3) `points`."""
    margin = margin_mm / np.array(scan.grid.axial_spacing_mm)
    shape = scan.axial.shape
    start = np.ceil(points.min(axis=0) - margin).clip(0, shape).astype(int)
    stop = (np.floor(points.max(axis=0) + margin) + 1).clip(0, shape).astype(int)
    return make_box(start, stop)


def compute_voxel_offsets_mm(
    box: BoundingBox, point: np.ndarray | Sequence[int], spacing_mm: Spacing | np.ndarray
) -> list[np.ndarray]:
    """Return the offsets from `point` to the voxels of `box`: one broadcastable array per axis."""
    axes = zip(np.ogrid[box], point, spacing_mm, strict=True)
    return [((indices - origin) * step_mm).astype("f") for indices, origin, step_mm in axes]


def compute_coarse_shape(
    shape: Sequence[int], spacing_mm: Spacing, cell_mm: float
) -> tuple[int, ...]:
    """Return `shape` for cells of `cell_mm`. An axis whose voxels are larger is unchanged."""
    scale = np.minimum(np.divide(spacing_mm, cell_mm), 1)
    return tuple(np.ceil(shape * scale).astype(int))
