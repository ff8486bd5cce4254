"""Augmentations that change the HU of a stack of slices, and leave its labels valid.

`hu` and `lungs` have the shape (slice, row, column), and `lungs` is each pixel's lung fraction.
"""

import cv2
import numpy as np
from numpy.random import Generator

from pneumetry.imaging.volumes import AIR_HU
from pneumetry.synthesis.opacities import blur_slices, generate_noise_plane

#: The maximum fractions of its gas that lung loses on expiration: everywhere, everywhere in a
#: density-normalized scan, and additionally where it is most dependent.
_MAX_UNIFORM_GAS_LOSS = 0.14
_MAX_NORMALIZED_GAS_LOSS = 0.03
_MAX_DEPENDENT_GAS_LOSS = 0.12
_MIN_SOFT_TISSUE_HU = -350
_KERNEL_SIGMA_PX = 0.9

#: Otherwise, thick slices are simulated by skipping slices.
_SLICE_AVERAGING_PROBABILITY = 0.6
_ROUND_FIELD_PROBABILITY = 0.5
_ZERO_PADDING_PROBABILITY = 0.7
_KERNEL_PROBABILITY = 0.65
_NOISE_PROBABILITY = 0.4
_CONTRAST_PROBABILITY = 0.35
_CALIBRATION_PROBABILITY = 0.7


def simulate_expiration(
    hu: np.ndarray,
    lungs: np.ndarray,
    relative_depth: np.ndarray,
    rng: Generator,
    *,
    is_density_normalized: bool = False,
) -> np.ndarray:
    """Remove gas from all of the lung, and more as `relative_depth` rises from 0 to 1.

    Density normalization cancels most of a uniform loss, so `is_density_normalized` reduces it.
    """
    max_uniform_loss = _MAX_NORMALIZED_GAS_LOSS if is_density_normalized else _MAX_UNIFORM_GAS_LOSS
    uniform_loss = rng.uniform(0, max_uniform_loss)
    dependent_loss = rng.uniform(0, _MAX_DEPENDENT_GAS_LOSS) * relative_depth.clip(0, 1) ** 2
    return hu + lungs * (uniform_loss + dependent_loss).astype(np.float32) * (-hu).clip(0)


def add_motion_artifact(hu: np.ndarray, rng: Generator) -> np.ndarray:
    """Blend shifted copies into random regions, to double edges as a heartbeat or breath does."""
    grain_px = rng.uniform(20, 50)
    affected_region = generate_noise_plane(hu.shape, grain_px, rng).clip(0, 1)
    max_blend_weight = rng.uniform(0.2, 0.6)
    shift_px = rng.normal(0, 2.5, 2)
    _, height, width = hu.shape

    def shift_slices(fraction: float) -> np.ndarray:
        matrix = np.c_[np.eye(2), fraction * shift_px]
        return np.stack(
            [
                cv2.warpAffine(plane, matrix, (width, height), borderMode=cv2.BORDER_REPLICATE)
                for plane in hu
            ]
        )

    shifted_hu = (shift_slices(0.5) + shift_slices(1)) / 2
    return hu + affected_region * max_blend_weight * (shifted_hu - hu)


def simulate_thick_slices(coronal_hu: np.ndarray, rng: Generator) -> np.ndarray:
    """Average or skip the axial slices, which are the rows of `coronal_hu`, and resample back."""
    _, height, width = coronal_hu.shape
    thickness_factor = rng.uniform(1.5, 3.3)
    reduced_size = (width, round(height / thickness_factor))
    should_average = rng.random() < _SLICE_AVERAGING_PROBABILITY
    interpolation = cv2.INTER_AREA if should_average else cv2.INTER_NEAREST_EXACT
    reduced = (cv2.resize(plane, reduced_size, interpolation=interpolation) for plane in coronal_hu)
    return np.stack([cv2.resize(plane, (width, height)) for plane in reduced])


def flatten_soft_tissue(hu: np.ndarray, excluded: np.ndarray, rng: Generator) -> np.ndarray:
    """Set all tissue outside `excluded` to one HU, as in a physical or digital phantom."""
    tissue = np.maximum((hu > _MIN_SOFT_TISSUE_HU) * (1 - excluded), 0)
    tissue_hu = rng.uniform(-20, 70)
    return hu + tissue * (tissue_hu - hu)


def crop_field_of_view(hu: np.ndarray, lungs: np.ndarray, rng: Generator) -> np.ndarray:
    """Pad with air or 0 HU outside a round or square field of view that contains the lungs."""
    rows, columns = np.nonzero(lungs.max(axis=0) > 0.5)
    if not rows.size:
        return hu
    offset_px = rng.uniform(-8, 8)
    y = np.arange(hu.shape[1])[:, None] - rows.mean() + offset_px
    x = np.arange(hu.shape[2])[None] - columns.mean()
    is_round = rng.random() < _ROUND_FIELD_PROBABILITY
    radius = np.hypot(y, x) if is_round else np.maximum(np.abs(y), np.abs(x))
    margin_factor = rng.uniform(1.02, 1.45)
    padding_hu = 0 if rng.random() < _ZERO_PADDING_PROBABILITY else AIR_HU
    is_outside = radius > radius[rows, columns].max() * margin_factor
    return np.where(is_outside, np.float32(padding_hu), hu)


def shift_calibration(hu: np.ndarray, air_error_hu: float, water_error_hu: float) -> np.ndarray:
    """Rescale `hu` linearly, so that air and water are off by the given errors."""
    return hu * (1 + (water_error_hu - air_error_hu) / 1000) + water_error_hu


def augment_acquisition(hu: np.ndarray, rng: Generator) -> np.ndarray:
    """Simulate another reconstruction kernel, dose, contrast enhancement and calibration."""
    if rng.random() < _KERNEL_PROBABILITY:
        blur_weight = rng.uniform(-1.5, 0.9)  # A negative weight sharpens.
        hu = hu + blur_weight * (blur_slices(hu, _KERNEL_SIGMA_PX) - hu)
    if rng.random() < _NOISE_PROBABILITY:
        grain_px = rng.uniform(1, 1.8)
        noise = np.stack([generate_noise_plane(hu.shape, grain_px, rng) for _ in hu])
        noise_hu = rng.uniform(0, 6.5) ** 2
        hu = hu + noise_hu * noise
    if rng.random() < _CONTRAST_PROBABILITY:
        contrast_gain = rng.uniform(-0.7, 1)
        unenhanced_hu = rng.uniform(0, 60)
        hu = hu + contrast_gain * (hu - unenhanced_hu).clip(0)
    if rng.random() < _CALIBRATION_PROBABILITY:
        hu = shift_calibration(hu, air_error_hu=rng.normal(0, 18), water_error_hu=rng.normal(0, 22))
    return hu
