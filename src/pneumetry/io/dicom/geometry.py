"""The position, orientation and spacing of DICOM frames, in LPS patient coordinates.

A frame's *slice position* is the distance of its origin along the slice normal.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable

import numpy as np

from pneumetry.io.dicom.headers import DicomFrame

FrameKeyFunction = Callable[[DicomFrame], Hashable]

#: Slice positions that differ by at most this are equal.
POSITION_TOLERANCE_MM = 0.02
#: Slices are evenly spaced if rounding has moved each by less than this fraction of a step.
MAX_JITTER_FRACTION = 0.3
#: Direction cosines, and pixel sizes in mm, that differ by less than this differ only by rounding.
_PLANE_TOLERANCE = 5e-3
#: The limit on the error in the squared lengths and the dot product of the direction cosines.
_ORTHONORMALITY_TOLERANCE = 0.05
#: Collinear origins deviate from their line by at most the larger of these distances.
_COLLINEARITY_TOLERANCE_PX, _COLLINEARITY_TOLERANCE_MM = 2, 1.5


def group_frames(frames: Iterable[DicomFrame], key: FrameKeyFunction) -> list[list[DicomFrame]]:
    """Group `frames` by `key`, in order of first appearance."""
    groups = defaultdict(list)
    for frame in frames:
        groups[key(frame)].append(frame)
    return list(groups.values())


def has_valid_geometry(frame: DicomFrame) -> bool:
    """Return whether `frame` has a position, an orthonormal orientation and a pixel size."""
    if not (frame.position and frame.orientation and frame.pixel_spacing_mm):
        return False
    if min(frame.pixel_spacing_mm) <= 0:
        return False
    # This runs for every frame, and scalar arithmetic is faster than NumPy on six numbers.
    row_x, row_y, row_z, column_x, column_y, column_z = frame.orientation
    errors = (
        row_x * row_x + row_y * row_y + row_z * row_z - 1,
        column_x * column_x + column_y * column_y + column_z * column_z - 1,
        row_x * column_x + row_y * column_y + row_z * column_z,
    )
    return max(map(abs, errors)) < _ORTHONORMALITY_TOLERANCE


def compute_slice_normal(frame: DicomFrame) -> np.ndarray:
    """Return the unit cross product of the frame's row direction and column direction."""
    assert frame.orientation is not None
    normal = np.cross(frame.orientation[:3], frame.orientation[3:])
    return normal / np.linalg.norm(normal)


def compute_in_plane_axes(frame: DicomFrame) -> np.ndarray:
    """Return a 3 x 2 matrix of the displacement in mm to the next column and to the next row."""
    assert frame.orientation and frame.pixel_spacing_mm
    return np.reshape(frame.orientation, (2, 3)).T * frame.pixel_spacing_mm[::-1]


def compute_slice_positions(frames: list[DicomFrame]) -> np.ndarray:
    """Return each frame's slice position in mm, along the normal of the first frame."""
    return np.array([frame.position for frame in frames]) @ compute_slice_normal(frames[0])


def sort_by_position(frames: list[DicomFrame]) -> list[DicomFrame]:
    """Return `frames` in ascending order of slice position. The sort is stable."""
    return [frames[index] for index in np.argsort(compute_slice_positions(frames), kind="stable")]


def measure_position_jitter(positions_mm: np.ndarray) -> tuple[float, float]:
    """Return the largest deviation of sorted positions from an even spacing, and that spacing."""
    even_positions_mm, step_mm = np.linspace(
        positions_mm[0], positions_mm[-1], len(positions_mm), retstep=True
    )
    return float(np.abs(positions_mm - even_positions_mm).max()), float(step_mm)


def is_evenly_spaced(positions_mm: np.ndarray) -> bool:
    """Return whether sorted slice positions are even, within `MAX_JITTER_FRACTION` of a step."""
    if len(positions_mm) == 1:
        return True
    jitter_mm, step_mm = measure_position_jitter(positions_mm)
    return jitter_mm < MAX_JITTER_FRACTION * abs(step_mm)


def count_uniform_slices(positions_mm: np.ndarray) -> int:
    """Return the number of evenly spaced slices that represent the sorted `positions_mm`.

    Uneven positions are represented at the lower quartile of their steps.
    """
    if is_evenly_spaced(positions_mm):
        return len(positions_mm)
    step_mm = np.percentile(np.diff(positions_mm), 25, method="lower")
    return round(np.ptp(positions_mm) / step_mm) + 1


def has_collinear_positions(frames: list[DicomFrame]) -> bool:
    """Return whether the origins of sorted `frames` lie on one line, which may be tilted."""
    origins_mm = np.array([frame.position for frame in frames])
    positions_mm = compute_slice_positions(frames)
    fractions = (positions_mm - positions_mm[0]) / max(np.ptp(positions_mm), POSITION_TOLERANCE_MM)
    expected_origins_mm = origins_mm[0] + np.outer(fractions, origins_mm[-1] - origins_mm[0])
    assert frames[0].pixel_spacing_mm is not None
    pixel_mm = max(frames[0].pixel_spacing_mm)
    tolerance_mm = max(_COLLINEARITY_TOLERANCE_PX * pixel_mm, _COLLINEARITY_TOLERANCE_MM)
    return bool(np.abs(origins_mm - expected_origins_mm).max() <= tolerance_mm)


def group_parallel_frames(frames: list[DicomFrame]) -> list[list[DicomFrame]]:
    """Group `frames` by orientation, pixel size and shape. Those without geometry are one group."""
    known_planes: list[tuple[float, ...]] = []

    def get_plane_key(frame: DicomFrame) -> Hashable:
        if not has_valid_geometry(frame):
            return None
        assert frame.orientation and frame.pixel_spacing_mm
        plane = frame.orientation + frame.pixel_spacing_mm
        shape = (frame.file.row_count, frame.file.column_count)
        for known_plane in known_planes:
            if (
                known_plane == plane
                or abs(np.subtract(known_plane, plane)).max() < _PLANE_TOLERANCE
            ):
                return known_plane, shape
        known_planes.append(plane)
        return plane, shape

    return group_frames(frames, get_plane_key)
