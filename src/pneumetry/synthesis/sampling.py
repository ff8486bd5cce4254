"""Random values and smooth random volumes that several kinds of synthetic disease share."""

import cv2
import numpy as np
from numpy.random import Generator


def sample_log_uniform(min_value: float, max_value: float, rng: Generator) -> float:
    """Return a value whose logarithm is uniformly distributed."""
    return np.exp(rng.uniform(np.log(min_value), np.log(max_value)))


def generate_noise_volume(
    shape: tuple[int, ...],
    voxel_mm: float,
    scale_range_mm: tuple[float, float],
    rng: Generator,
    *,
    min_scale_px: float = 1,
) -> np.ndarray:
    """Return a smooth, isotropic float32 random field with a standard deviation near 1.

    The size of its features is drawn uniformly from `scale_range_mm`, and is at least
    `min_scale_px` voxels.
    """
    slice_count, row_count, column_count = shape
    scale_px = max(rng.uniform(*scale_range_mm) / voxel_mm, min_scale_px)
    positions = np.arange(slice_count) / scale_px + rng.random()
    knot_shape = (
        int(positions[-1]) + 2,
        int(row_count / scale_px) + 3,
        int(column_count / scale_px) + 3,
    )
    planes = np.stack(
        [
            cv2.resize(knots, (column_count, row_count), interpolation=cv2.INTER_CUBIC)
            for knots in rng.standard_normal(knot_shape, np.float32)
        ]
    )
    # Cosine and sine weights keep the variance constant between two independent planes.
    indices = positions.astype(int)
    angles = (positions % 1 * np.pi / 2).astype(np.float32)[:, None, None]
    return planes[indices] * np.cos(angles) + planes[indices + 1] * np.sin(angles)
