"""Synthetic disease in clear scans, at their own resolution. It shares no code with training.

The functions take axial arrays of HU and boolean masks, and return new HU.
"""

import numpy as np
from scipy import ndimage

AIR_HU = -1000
NOISE_HU = 15
#: The HU of the partial volume between aerated lung and the chest wall.
PLEURAL_EDGE_HU = (-700, -130)
MAX_OPACITY_HU = 40
MAX_COMPRESSED_HU = 50


def compute_coordinates_mm(shape, spacing_mm):
    indices = np.indices(shape, np.float32, sparse=True)
    return [index * mm for index, mm in zip(indices, spacing_mm, strict=True)]


def select_top_fraction(values, lung, fraction):
    """Return the `fraction` of `lung` in which `values` are highest."""
    values = np.broadcast_to(values, lung.shape)
    return lung & (values >= np.quantile(values[lung], 1 - fraction))


def select_lower_lobe(lung, spacing_mm):
    """Return the 45% of `lung` that lies behind and below an oblique plane."""
    z, y, _ = compute_coordinates_mm(lung.shape, spacing_mm)
    return select_top_fraction(y - 0.8 * z, lung, 0.45)


def select_posterior_fraction(lung, spacing_mm, fraction):
    return select_top_fraction(compute_coordinates_mm(lung.shape, spacing_mm)[1], lung, fraction)


def fill_region(hu, region, mean_hu, *, includes_pleural_edge=False):
    """Fill `region` with noise. `includes_pleural_edge` also fills the dark line around it."""
    if includes_pleural_edge:
        is_partial_volume = (hu > PLEURAL_EDGE_HU[0]) & (hu < PLEURAL_EDGE_HU[1])
        region = region | (ndimage.binary_dilation(region, iterations=2) & is_partial_volume)
    noise = np.random.default_rng(0).normal(mean_hu, NOISE_HU, hu.shape)
    return np.where(region, noise, hu).astype(np.int16)


def add_ground_glass(hu, region, increase_hu):
    increased = np.maximum(hu, np.minimum(hu + increase_hu, MAX_OPACITY_HU))
    return np.where(region, increased, hu).astype(np.int16)


def compute_compressed_hu(hu, volume_fraction, max_hu):
    """Return the HU of lung that keeps its mass in `volume_fraction` of its volume."""
    return np.minimum((hu - AIR_HU) / volume_fraction + AIR_HU, max_hu)


def compute_remaining_fraction(lung, spacing_mm, air_ml):
    return 1 - air_ml / (lung.sum() * np.prod(spacing_mm) / 1000)


def simulate_shallow_breath(hu, lungs, spacing_mm, volume_fraction):
    """Return the HU and spacing of a smaller chest with the same mass of lung."""
    compressed = np.maximum(hu, compute_compressed_hu(hu, volume_fraction, MAX_OPACITY_HU))
    # Most of the volume is lost from head to foot.
    scaled_mm = (
        mm * volume_fraction**power for mm, power in zip(spacing_mm, (0.7, 0.2, 0.1), strict=True)
    )
    return np.where(lungs > 0, compressed, hu).astype(np.int16), tuple(scaled_mm)


def simulate_anterior_pneumothorax(hu, lung, spacing_mm, air_ml):
    """Compress each column of `lung` toward the back. Return the HU and the pneumothorax mask."""
    fraction = compute_remaining_fraction(lung, spacing_mm, air_ml)
    rank_from_back = np.cumsum(lung[:, ::-1], axis=1)[:, ::-1]
    voxel_count = lung.sum(axis=1, keepdims=True)
    air = lung & (rank_from_back > np.rint(fraction * voxel_count))
    lung_rows = np.argsort(~lung[:, ::-1], axis=1, kind="stable")
    source_rank = np.minimum((rank_from_back - 0.5) / fraction, voxel_count - 1).clip(0).astype(int)
    displaced = np.take_along_axis(hu[:, ::-1], np.take_along_axis(lung_rows, source_rank, 1), 1)
    compressed = np.where(lung, compute_compressed_hu(displaced, fraction, MAX_COMPRESSED_HU), hu)
    return fill_region(compressed, air, AIR_HU), air


def simulate_circumferential_pneumothorax(hu, lung, spacing_mm, air_ml):
    """Scale `lung` down toward its hilum. Return the HU and the pneumothorax mask."""
    fraction = compute_remaining_fraction(lung, spacing_mm, air_ml)
    z, y, x = np.nonzero(lung)
    medial_column = np.percentile(x, 92 if x.mean() < hu.shape[2] / 2 else 8)
    hilum, scale = np.array([z.mean(), np.percentile(y, 70), medial_column]), fraction ** (-1 / 3)
    displaced, collapsed_lung = (
        ndimage.affine_transform(volume, [scale] * 3, hilum * (1 - scale), order=0)
        for volume in (hu, lung)
    )
    air = lung & ~collapsed_lung
    compressed = np.where(lung, compute_compressed_hu(displaced, fraction, MAX_COMPRESSED_HU), hu)
    return fill_region(compressed, air, AIR_HU), air
