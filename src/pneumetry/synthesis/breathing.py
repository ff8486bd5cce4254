"""A synthetic inspiration with a known displacement field, for testing registration."""

import numpy as np

from pneumetry.imaging.resampling import interpolate_trilinear
from pneumetry.imaging.volumes import Scan


def compute_breathing_displacement(scan: Scan, lungs: np.ndarray, depth_mm: float) -> np.ndarray:
    """Return the offset in mm from each voxel after inspiration to its position before.

    The result is shaped (3, *scan.axial.shape). The diaphragm descends by up to `depth_mm`, most
    at the back, and the ribs rise and spread.
    """
    lung_slices = np.flatnonzero(lungs.any(axis=(1, 2)))
    slices, rows, columns = np.ogrid[tuple(map(slice, scan.axial.shape))]
    # These coordinates run from 0 to 1.
    inferior = ((lung_slices[-1] - slices) / np.ptp(lung_slices)).clip(0, 1)
    posterior = rows / rows.max()
    leftward = columns / columns.max()
    displacement = np.broadcast_arrays(
        inferior**1.5 * (0.55 + 0.45 * posterior) * (0.88 + 0.12 * np.sin(9 * leftward)),
        0.3 * (1 - posterior) * np.sin(2.5 * inferior + 0.3),
        0.2 * np.sin(2 * np.pi * leftward) * inferior,
    )
    scale_mm = np.float32(depth_mm / displacement[0][lungs > 0].max())
    return np.array(displacement, np.float32) * scale_mm


def apply_breathing_displacement(
    scan: Scan, volume: np.ndarray, displacement_mm: np.ndarray
) -> np.ndarray:
    """Return `volume`, an axial array on the grid of `scan`, warped by `displacement_mm`."""
    warped = np.empty(volume.shape, np.float32)
    rows, columns = np.indices(volume.shape[1:])
    for index in range(len(volume)):
        axes = zip(
            (index, rows, columns),
            displacement_mm[:, index],
            scan.grid.axial_spacing_mm,
            strict=True,
        )
        source_positions = [
            (position + offset_mm / step_mm).astype(np.float32)
            for position, offset_mm, step_mm in axes
        ]
        warped[index] = interpolate_trilinear(volume, *source_positions)
    return warped
