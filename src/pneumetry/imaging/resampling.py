"""Resizing and subsampling of volumes, resampling of label maps, and interpolation at points.

Volumes are resized one slice at a time, so that no full-size temporary array is allocated.
"""

import math

import cv2
import numpy as np

from pneumetry.imaging.grid import BoundingBox, Grid, Spacing
from pneumetry.imaging.threads import map_in_threads
from pneumetry.imaging.volumes import LabelMap

#: An overlap of at most this fraction of a slice is a rounding error.
_MIN_SLICE_OVERLAP = 1e-9
#: Two grids are the same if the transform between their indices is this close to the identity.
_SAME_GRID_TOLERANCE = 1e-3
#: `cv2.remap` addresses rows with signed 16-bit integers.
_MAX_REMAP_ROWS = 32000


def resize_plane(plane: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Return `plane` resized to `shape`: area-averaged to shrink, and linear to enlarge."""
    row_count, column_count = shape
    if (row_count - plane.shape[0]) * (column_count - plane.shape[1]) < 0:
        # OpenCV averages only if neither axis is enlarged, so each axis is resized separately.
        plane = resize_plane(plane, (row_count, plane.shape[1]))
    is_shrinking = row_count < plane.shape[0] or column_count < plane.shape[1]
    interpolation = cv2.INTER_AREA if is_shrinking else cv2.INTER_LINEAR
    return cv2.resize(plane, (column_count, row_count), interpolation=interpolation)


def resize_slice_axis(volume: np.ndarray, slice_count: int) -> np.ndarray:
    """Return a small float32 `volume` resized along axis 0 to `slice_count`, in a single pass."""
    flattened = volume.reshape(len(volume), -1)
    resized = resize_plane(flattened, (slice_count, flattened.shape[1]))
    return resized.reshape(slice_count, *volume.shape[1:])


def compute_resized_slice(
    volume: np.ndarray,
    index: int,
    shape: tuple[int, ...],
    clip: tuple[float, float] | None = None,
) -> np.ndarray:
    """Return `resize_volume(volume, shape, clip)[index]`, without computing the other slices."""
    weighted_sum = None
    for source_index, weight in _compute_slice_weights(index, len(volume), shape[0]):
        plane = volume[source_index].clip(*clip) if clip else volume[source_index]
        plane = np.multiply(plane, weight, dtype=np.float32, order="C")
        if weighted_sum is None:
            weighted_sum = plane
        else:
            weighted_sum += plane
    assert weighted_sum is not None
    return resize_plane(weighted_sum, shape[1:])


def resize_volume(
    volume: np.ndarray, shape: tuple[int, ...], clip: tuple[float, float] | None = None
) -> np.ndarray:
    """Return `volume` resized to `shape` as float32. Values are first limited to `clip`."""
    resized = np.empty(shape, np.float32)

    def fill_slice(index: int) -> None:
        resized[index] = compute_resized_slice(volume, index, shape, clip)

    map_in_threads(fill_slice, range(shape[0]))
    return resized


def _compute_slice_weights(
    target_index: int, source_count: int, target_count: int
) -> list[tuple[int, float]]:
    """Return the index and weight of each source slice that contributes to `target_index`.

    The kernel is a box at least one source slice wide: it averages when shrinking, and
    interpolates linearly when enlarging.
    """
    width = max(source_count / target_count, 1.0)
    center = (target_index + 0.5) * source_count / target_count
    start = max(center - width / 2, 0.0)
    stop = min(center + width / 2, source_count)
    weights = []
    for source_index in range(int(start), math.ceil(stop)):
        overlap = min(stop, source_index + 1) - max(start, source_index)
        if overlap > _MIN_SLICE_OVERLAP:
            weights.append((source_index, overlap / (stop - start)))
    return weights


def resample_label_map(labels: LabelMap, grid: Grid) -> LabelMap:
    """Return `labels` on `grid`, by nearest neighbour in patient coordinates, and 0 outside."""
    to_source = np.linalg.inv(labels.grid.affine) @ grid.affine
    is_identity = np.allclose(to_source, np.eye(4), atol=_SAME_GRID_TOLERANCE)
    if is_identity and labels.grid.shape == grid.shape:
        return LabelMap(labels.axial, grid)
    from scipy import ndimage

    array = ndimage.affine_transform(
        labels.array, to_source, output_shape=grid.shape, order=0, mode="grid-constant"
    )
    return LabelMap(grid.to_axial_view(array), grid)


def interpolate_trilinear(
    volume: np.ndarray, z: np.ndarray, y: np.ndarray, x: np.ndarray
) -> np.ndarray:
    """Return the float32 values of `volume` at the indices `z`, `y` and `x`.

    `volume` may have a fourth axis of channels. The indices are float32 arrays of one shape, with
    at least two axes. A point outside `volume` gets the value at its border. This is several times
    faster than SciPy.
    """
    slice_count, row_count, column_count = volume.shape[:3]
    channel_shape = volume.shape[3:]
    output_shape = z.shape + channel_shape
    z = z.clip(0, slice_count - 1)
    z, y, x = (indices.reshape(-1, indices.shape[-1]) for indices in (z, y, x))
    first_slice = int(z.min())
    last_slice = min(int(z.max()) + 1, slice_count - 1)
    montage_row_count = (last_slice - first_slice + 1) * row_count
    if len(z) > _MAX_REMAP_ROWS or (montage_row_count > _MAX_REMAP_ROWS and z.size > 1):
        axis = 1 if len(z) == 1 else 0
        halves = zip(*(np.array_split(indices, 2, axis) for indices in (z, y, x)), strict=True)
        half_values = [interpolate_trilinear(volume, *half) for half in halves]
        return np.concatenate(half_values, axis).reshape(output_shape)

    # The slices are stacked vertically into one 2D montage, which OpenCV samples bilinearly:
    # once in the slice below each point, and once in the slice above.
    montage = volume[first_slice : last_slice + 1].reshape(-1, column_count, *channel_shape)

    def sample_montage(rows: np.ndarray) -> np.ndarray:
        samples = cv2.remap(montage, x, rows, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
        return samples.astype(np.float32, copy=False)

    lower_slices = np.floor(z)
    lower_rows = y.clip(0, row_count - 1)
    lower_rows += (lower_slices - first_slice) * row_count
    lower_values = sample_montage(lower_rows)
    values = sample_montage(lower_rows + row_count)
    # In place: lower + (upper - lower) * (z - floor(z)).
    z -= lower_slices
    values -= lower_values
    values *= z[..., None] if values.ndim == 3 else z
    values += lower_values
    return values.reshape(output_shape)


def compute_subsampling(
    spacing_mm: Spacing, max_spacing_mm: Spacing
) -> tuple[BoundingBox, Spacing]:
    """Return the index that takes the largest steps within `max_spacing_mm`, and its spacing.

    An axis whose spacing already exceeds the maximum keeps every voxel.
    """
    steps = [
        max(int(max_mm / step_mm), 1)
        for max_mm, step_mm in zip(max_spacing_mm, spacing_mm, strict=True)
    ]
    slice_mm, row_mm, column_mm = np.multiply(steps, spacing_mm).tolist()
    return tuple(slice(None, None, step) for step in steps), (slice_mm, row_mm, column_mm)
