"""Separable 3D filters, as one pass within the slices and one pass across them.

OpenCV does this several times faster than SciPy. Kernel sizes are in millimetres.
"""

from collections.abc import Callable

import cv2
import numpy as np

from pneumetry.imaging.grid import Spacing

#: Filters a 2D array, given the kernel's size in pixels along axis 0 and along axis 1. A size of
#: 0 leaves that axis unfiltered.
_PlaneFilter = Callable[[np.ndarray, float, float], np.ndarray]

#: The radius of a Gaussian kernel in standard deviations, as in SciPy.
_GAUSSIAN_RADIUS_SIGMAS = 4


def apply_gaussian_filter(volume: np.ndarray, sigma_mm: float, spacing_mm: Spacing) -> np.ndarray:
    """Return `volume` as float32, smoothed by an isotropic Gaussian with reflected borders."""
    return _apply_separable_filter(_blur_plane, volume, sigma_mm, spacing_mm)


def apply_maximum_filter(volume: np.ndarray, radius_mm: float, spacing_mm: Spacing) -> np.ndarray:
    """Return, as float32, the maximum over a cube of half-width `radius_mm` around each voxel."""
    return _apply_separable_filter(_dilate_plane, volume, radius_mm, spacing_mm)


def _apply_separable_filter(
    filter_plane: _PlaneFilter, volume: np.ndarray, size_mm: float, spacing_mm: Spacing
) -> np.ndarray:
    z_size_px, y_size_px, x_size_px = (size_mm / step_mm for step_mm in spacing_mm)
    filtered = np.stack(
        [filter_plane(plane, y_size_px, x_size_px) for plane in volume.astype("f4", copy=False)]
    )
    # With each slice flattened to one row, a pass along axis 0 runs across the slices.
    return filter_plane(filtered.reshape(len(filtered), -1), z_size_px, 0).reshape(volume.shape)


def _blur_plane(plane: np.ndarray, *sigmas_px: float) -> np.ndarray:
    y_kernel, x_kernel = (
        cv2.getGaussianKernel(2 * round(_GAUSSIAN_RADIUS_SIGMAS * sigma_px) + 1, sigma_px)
        for sigma_px in sigmas_px
    )
    return cv2.sepFilter2D(plane, -1, x_kernel, y_kernel, borderType=cv2.BORDER_REFLECT)


def _dilate_plane(plane: np.ndarray, *radii_px: float) -> np.ndarray:
    kernel_shape = [2 * round(radius_px) + 1 for radius_px in radii_px]
    return cv2.dilate(plane, np.ones(kernel_shape, np.uint8))
