"""Synthetic opacities in a few neighbouring slices, for the slice networks' training patches.

Arrays are axial stacks. `lungs` and `region` are fractions of each voxel, from 0 to 1. Every call
draws a different appearance, so that a network cannot learn the artifacts of the synthesis.
"""

import cv2
import numpy as np
from numpy.random import Generator

_MIN_BONE_HU = 150


def generate_noise_plane(shape: tuple[int, ...], grain_px: float, rng: Generator) -> np.ndarray:
    """Return a smooth random plane of `shape[-2:]`, with features of about `grain_px`.

    Its standard deviation is near 1.
    """
    row_count, column_count = shape[-2:]
    knot_shape = (int(row_count / grain_px) + 2, int(column_count / grain_px) + 2)
    knots = rng.standard_normal(knot_shape, np.float32)
    return cv2.resize(knots, (column_count, row_count), interpolation=cv2.INTER_CUBIC)


def blur_slices(stack: np.ndarray, sigma_px: float) -> np.ndarray:
    """Apply a 5 by 5 Gaussian filter to each slice."""
    return np.stack([cv2.GaussianBlur(plane, (5, 5), sigma_px) for plane in stack])


def compute_soft_region(distance_mm: np.ndarray, pixel_mm: float, rng: Generator) -> np.ndarray:
    """Return a soft mask of where `distance_mm` is negative, with a randomly irregular edge."""
    if rng.random() < 0.65:
        grain_px = rng.uniform(8, 40) / pixel_mm
        amplitude_mm = rng.uniform(1, 9)
        noise = generate_noise_plane(distance_mm.shape, grain_px, rng)
        distance_mm = distance_mm + amplitude_mm * noise
    edge_mm = pixel_mm if rng.random() < 0.5 else rng.uniform(2, 14)
    return (0.5 - distance_mm / edge_mm).clip(0, 1).astype(np.float32)


def synthesize_consolidation(
    hu: np.ndarray, lungs: np.ndarray, region: np.ndarray, rng: Generator
) -> np.ndarray:
    """Return `hu` with the lung in `region` non-aerated."""
    solid_hu = np.full(hu.shape, rng.uniform(-15, 105), np.float32)
    if rng.random() < 0.6:
        solid_hu += rng.uniform(0, 20) * generate_noise_plane(hu.shape, rng.uniform(2, 12), rng)
    if rng.random() < 0.7:
        solid_hu += rng.uniform(0, 20) * rng.standard_normal(hu.shape, np.float32)
    if rng.random() < 0.3:  # Air bronchograms and spared lobules.
        air_margin = generate_noise_plane(hu.shape, rng.uniform(1.5, 4), rng) - rng.uniform(1, 2)
        solid_hu -= (2 * air_margin).clip(0, 1) * rng.uniform(200, 800)
    if rng.random() < 0.4:  # Vessels stay visible.
        solid_hu = np.maximum(solid_hu, hu)
    consolidated_hu = hu + lungs * (solid_hu - hu)

    # Partial volume leaves a dark line along the pleura, which real consolidation lacks.
    lung_masks = (lungs > 0.1).view(np.uint8)
    dilated_lungs = np.stack([cv2.dilate(mask, np.ones((3, 3))) for mask in lung_masks])
    pleura_hu = np.minimum(solid_hu, rng.uniform(-70, 40))
    fill_weight = min(rng.uniform(0, 1.7), 1)
    consolidated_hu += fill_weight * dilated_lungs * (pleura_hu - consolidated_hu).clip(0)

    # Pixel-sharp edges would identify the region as synthetic, so most are blurred.
    synthetic_hu = hu + region * (consolidated_hu - hu)
    near_region = (4 * blur_slices(region * dilated_lungs, 0.9)).clip(0, 1)
    blur_weight = near_region * min(rng.uniform(0, 1.5), 1)
    return synthetic_hu + blur_weight * (blur_slices(synthetic_hu, 0.7) - synthetic_hu)


def synthesize_ground_glass(
    hu: np.ndarray, lungs: np.ndarray, region: np.ndarray, rng: Generator
) -> np.ndarray:
    """Return `hu` with part of the gas in `region` replaced by tissue. Vessels stay visible."""
    texture = 1 + rng.uniform(0.05, 0.3) * generate_noise_plane(hu.shape, rng.uniform(1.5, 6), rng)
    filled_fraction = (rng.uniform(0.25, 0.65) * texture).clip(0, 1)
    return hu + region * lungs * filled_fraction * (-hu).clip(0)


def synthesize_vessel(hu: np.ndarray, region: np.ndarray, rng: Generator) -> np.ndarray:
    """Return `hu` with unenhanced blood in `region`. Bone is unchanged."""
    blood_hu = rng.uniform(25, 60) + rng.uniform(0, 12) * rng.standard_normal(hu.shape, np.float32)
    return hu + region * (hu < _MIN_BONE_HU) * (blood_hu - hu)
