"""A synthetic CT of one lung from its lobes: fissures, vessels, opacities and acquisition.

The anatomy is on a coarse grid. The CT is on the fine grid, with twice as many voxels per axis.
"""

from dataclasses import dataclass
from functools import cached_property

import cv2
import numpy as np
from numpy.random import Generator

from pneumetry.imaging.filters import apply_gaussian_filter
from pneumetry.imaging.grid import Spacing
from pneumetry.imaging.resampling import resize_slice_axis
from pneumetry.synthesis.vessels import generate_vessel_trees, rasterize_vessel_trees

_TISSUE_HU = 30
#: With this spacing, a filter's size is in voxels.
_UNIT_SPACING = (1.0, 1.0, 1.0)
#: This restores the standard deviation that trilinear interpolation removes from noise.
_NOISE_GAIN = 1.6
_UPPER_LOBE_INDEX = 0
_LOWER_LOBE_INDEX = 2
_LOBE_COUNT = 3
#: Each lobe has an artery and a vein.
_TREES_PER_LOBE = 2
#: The position of the hilum, as a fraction of the grid along each axis.
_HILUM_FRACTIONS = (0.55, 0.55, 0.85)


@dataclass(frozen=True)
class LobarAnatomy:
    """Signed distances in mm, on an axial grid with the hilum towards the last column."""

    #: Positive in the lung.
    pleura_distance_mm: np.ndarray
    #: Positive in the lower lobe.
    oblique_distance_mm: np.ndarray
    #: Positive in the middle lobe, and negative in the upper.
    horizontal_distance_mm: np.ndarray
    spacing_mm: Spacing

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the coarse grid."""
        return self.pleura_distance_mm.shape

    @property
    def fine_shape(self) -> tuple[int, ...]:
        """The shape of the CT."""
        return tuple(2 * size for size in self.shape)

    @property
    def fine_spacing_mm(self) -> Spacing:
        """The voxel spacing of the CT."""
        slice_mm, row_mm, column_mm = self.spacing_mm
        return slice_mm / 2, row_mm / 2, column_mm / 2

    @cached_property
    def lobe_indices(self) -> np.ndarray:
        """0 in the upper lobe, 1 in the middle and 2 in the lower, also beyond the pleura."""
        return _compute_lobe_indices(self.oblique_distance_mm, self.horizontal_distance_mm)

    def upsample_to_fine_grid(self, values: np.ndarray) -> np.ndarray:
        """Return `values` interpolated linearly onto the fine grid, as float32."""
        return _upsample_volume(values.astype(np.float32, copy=False), self.fine_shape)

    def generate_noise(self, size_mm: float, rng: Generator) -> np.ndarray:
        """Return a coarse random field of about unit variance, with features of `size_mm`."""
        extent_mm = np.multiply(self.shape, self.spacing_mm)
        knots = rng.standard_normal((extent_mm / size_mm).astype(int) + 2, np.float32)
        return _NOISE_GAIN * _upsample_volume(knots, self.shape)


def _upsample_volume(volume: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Enlarge a small float32 volume linearly, several times faster than `resize_volume`."""
    slice_count, row_count, column_count = shape
    planes = [cv2.resize(plane, (column_count, row_count)) for plane in volume]
    return resize_slice_axis(np.stack(planes), slice_count)


def _compute_lobe_indices(oblique_mm: np.ndarray, horizontal_mm: np.ndarray) -> np.ndarray:
    return np.where(oblique_mm > 0, np.uint8(_LOWER_LOBE_INDEX), horizontal_mm > 0)


def _compute_posterior_gradient(anatomy: LobarAnatomy) -> np.ndarray:
    """Return a broadcastable ramp from -1 in the first row to 1 in the last."""
    return np.linspace(-1, 1, anatomy.shape[1], dtype=np.float32)[:, None]


def _compute_lung_fraction(anatomy: LobarAnatomy) -> np.ndarray:
    return (0.5 + anatomy.upsample_to_fine_grid(anatomy.pleura_distance_mm) / 2).clip(0, 1)


def synthesize_healthy_lung(anatomy: LobarAnatomy, rng: Generator) -> np.ndarray:
    """Return the HU of a lung without disease, on the fine grid."""
    parenchyma_hu = -960 + 300 * rng.beta(1.6, 3)
    density = (parenchyma_hu + 1000) / 1000
    log_factor = rng.uniform(-0.1, 0.45) * _compute_posterior_gradient(anatomy)
    log_factor = log_factor + rng.uniform(0, 0.12) * anatomy.generate_noise(
        rng.uniform(15, 60), rng
    )
    log_factor += rng.uniform(0, 0.1) * anatomy.generate_noise(rng.uniform(5, 9), rng)
    lobe_offsets = rng.normal(0, rng.uniform(0, 0.15), _LOBE_COUNT).astype(np.float32)
    log_factor += lobe_offsets[anatomy.lobe_indices]

    tissue_fraction = anatomy.upsample_to_fine_grid(density * np.exp(log_factor))
    tissue_fraction += _synthesize_vessels(anatomy, rng)
    tissue_fraction += _synthesize_fissures(anatomy, rng)
    tissue_fraction += 1 - _compute_lung_fraction(anatomy)
    tissue_fraction = apply_gaussian_filter(tissue_fraction, rng.uniform(0.35, 0.65), _UNIT_SPACING)
    return tissue_fraction.clip(0, 1) * (1000 + _TISSUE_HU) - 1000


def synthesize_homogeneous_lung(anatomy: LobarAnatomy, rng: Generator) -> np.ndarray:
    """Return the HU of a lung of one random density, which shows no fissure or vessel."""
    lung_hu = rng.choice([rng.uniform(-10, 60), rng.uniform(-950, -700), rng.uniform(-700, 0)])
    return _TISSUE_HU + _compute_lung_fraction(anatomy) * np.float32(lung_hu - _TISSUE_HU)


def _synthesize_vessels(anatomy: LobarAnatomy, rng: Generator) -> np.ndarray:
    """Return the fraction of blood. Vessels end before a fissure, except where lobes are fused."""
    # A fissure does not run exactly midway between the vessels of its two lobes.
    offset_mm = rng.uniform(0, 2.5) * anatomy.generate_noise(35, rng)
    oblique_mm = anatomy.oblique_distance_mm + offset_mm
    horizontal_mm = anatomy.horizontal_distance_mm + 1.5 * offset_mm
    fissure_distance_mm = np.minimum(
        abs(oblique_mm), np.where(oblique_mm > 0, np.inf, abs(horizontal_mm))
    )
    # Fusion is most likely near the hilum, and at the horizontal fissure.
    hilar_gradient = np.linspace(-0.6, 0.6, anatomy.shape[2], dtype=np.float32)
    fusion_field = anatomy.generate_noise(60, rng) + hilar_gradient + 0.5 * (oblique_mm < -8)
    is_fused = fusion_field > rng.uniform(0.3, 2.5)
    margin_mm = rng.uniform(0, 5) + 1.5 * anatomy.generate_noise(20, rng)
    is_clear_of_fissures = (fissure_distance_mm > margin_mm) | is_fused
    terminal_mask = is_clear_of_fissures & (anatomy.pleura_distance_mm > margin_mm * 0.7)
    if not terminal_mask.any():
        return np.zeros(anatomy.fine_shape, np.float32)
    blood = _synthesize_vessel_trees(anatomy, terminal_mask, offset_mm, is_fused, rng)

    # Vessels finer than the terminal branches appear as speckle, which fades towards a fissure.
    speckle = (rng.integers(256, size=blood.shape, dtype=np.uint8) * np.float32(1 / 255)) ** 2
    strength = (fissure_distance_mm / rng.uniform(2, 8) + is_fused).clip(rng.uniform(0.1, 0.7), 1)
    speckle *= speckle * speckle * anatomy.upsample_to_fine_grid(strength * rng.uniform(0, 0.22))
    mean_speckle = anatomy.upsample_to_fine_grid(strength * speckle.mean())
    return blood + speckle - rng.uniform(0.6, 1) * mean_speckle


def _synthesize_vessel_trees(
    anatomy: LobarAnatomy,
    terminal_mask: np.ndarray,
    fissure_offset_mm: np.ndarray,
    is_fused: np.ndarray,
    rng: Generator,
) -> np.ndarray:
    """Return the fraction of blood in trees whose terminals are sampled from `terminal_mask`."""
    terminal_count = round(rng.uniform(5000, 14000))
    flat_indices = rng.choice(np.flatnonzero(terminal_mask), terminal_count)
    terminal_voxels = np.unravel_index(flat_indices, anatomy.shape)
    spacing_mm = np.array(anatomy.spacing_mm)[:, None]
    terminals_mm = (np.array(terminal_voxels) + rng.random((3, terminal_count))) * spacing_mm

    # Where lobes are fused, the vessels of one lobe cross into the other.
    crossing_mm = fissure_offset_mm + 8 * is_fused * anatomy.generate_noise(20, rng)
    supplying_lobes = _compute_lobe_indices(
        anatomy.oblique_distance_mm + crossing_mm, anatomy.horizontal_distance_mm + crossing_mm
    )
    indices_in_lobe = rng.integers(_TREES_PER_LOBE, size=terminal_count)
    tree_indices = _TREES_PER_LOBE * supplying_lobes[terminal_voxels] + indices_in_lobe

    # Each tree leaves the hilum on the side of its own lobe.
    hilum_mm = np.multiply(_HILUM_FRACTIONS, anatomy.shape)[:, None] * spacing_mm
    roots_mm = hilum_mm + rng.normal(0, 10, (3, _LOBE_COUNT * _TREES_PER_LOBE))
    for tree_index in np.unique(tree_indices):
        offsets_mm = terminals_mm[:, tree_indices == tree_index] - roots_mm[:, [tree_index]]
        nearest_offset_mm = offsets_mm[:, (offsets_mm**2).sum(axis=0).argmin()]
        roots_mm[:, tree_index] += rng.uniform(0.5, 1) * nearest_offset_mm

    branches = generate_vessel_trees(terminals_mm, tree_indices.astype(int), roots_mm, rng)
    terminal_radius_mm = rng.uniform(0.33, 0.55) * (7000 / terminal_count) ** 0.3
    return rasterize_vessel_trees(
        branches, terminal_radius_mm, anatomy.fine_shape, anatomy.fine_spacing_mm, rng
    )


def _synthesize_fissures(anatomy: LobarAnatomy, rng: Generator) -> np.ndarray:
    """Return the fraction of tissue in faint, incomplete fissures, sometimes with an accessory."""
    # Each fissure is a signed distance, and a weight that is 0 where it cannot exist.
    fissures = [
        (anatomy.oblique_distance_mm, 1.0),
        (anatomy.horizontal_distance_mm, (anatomy.oblique_distance_mm < 0).astype(float)),
    ]
    if rng.random() < 0.35:
        fissures.append(_generate_accessory_fissure(anatomy, rng))
    typical_thickness_mm = rng.lognormal(np.log(0.095), 0.6)
    if rng.random() <= 0.08:
        typical_thickness_mm = 0
    tissue_fraction = np.zeros(anatomy.fine_shape, np.float32)
    for distance_mm, extent in fissures:
        if distance_mm.max() < 0:
            continue
        presence = (anatomy.generate_noise(60, rng) + rng.uniform(-0.3, 2.5)).clip(0, 1) * extent
        median_thickness_mm = typical_thickness_mm * rng.lognormal(0, 0.3)
        thickness_mm = median_thickness_mm * np.exp(0.3 * anatomy.generate_noise(20, rng))
        if rng.random() < 0.06:  # Fissural thickening.
            thickness_mm += 1.5 * anatomy.generate_noise(60, rng).clip(0)
        width_mm = rng.uniform(1.6, 2.4)
        profile = (1 - abs(anatomy.upsample_to_fine_grid(distance_mm)) / width_mm).clip(0)
        peak_fraction = anatomy.upsample_to_fine_grid(presence * thickness_mm / width_mm)
        tissue_fraction += profile * peak_fraction
    return tissue_fraction


def _generate_accessory_fissure(
    anatomy: LobarAnatomy, rng: Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return the signed distance and the extent of a nearly axial fissure within one lobe."""
    normal = rng.normal((1, 0, 0), 0.5)
    axes = zip(np.indices(anatomy.shape, sparse=True), anatomy.spacing_mm, normal, strict=True)
    projection_mm = sum(indices * step_mm * component for indices, step_mm, component in axes)
    height_mm = projection_mm / np.linalg.norm(normal) + 5 * anatomy.generate_noise(60, rng)
    lobe_mask = anatomy.lobe_indices == rng.choice([_UPPER_LOBE_INDEX, _LOWER_LOBE_INDEX])
    extent = lobe_mask & (anatomy.generate_noise(80, rng) > 0.2)
    return height_mm - rng.uniform(0.15, 0.7) * height_mm.max(), extent


def add_synthetic_opacities(hu: np.ndarray, anatomy: LobarAnatomy, rng: Generator) -> np.ndarray:
    """Return `hu` with ground glass or consolidation, which may end at a fissure or fill a lobe."""
    # The opacities are where this field is positive.
    field = anatomy.generate_noise(rng.uniform(25, 90), rng) - rng.uniform(-0.3, 1.8)
    field += rng.uniform(0.1, 0.6) * anatomy.generate_noise(rng.uniform(7, 16), rng)
    field += rng.uniform(0, 1.5) * (np.exp(-anatomy.pleura_distance_mm.clip(0) / 15) - 0.5)
    field += rng.uniform(0, 1.2) * _compute_posterior_gradient(anatomy)
    lobe_offsets = rng.normal(0, rng.choice([0, 0.5, 1.2]), _LOBE_COUNT)
    if rng.random() < 0.15:  # One whole lobe.
        lobe_offsets[rng.integers(_LOBE_COUNT)] += 5
    field += lobe_offsets.astype(np.float32)[anatomy.lobe_indices]

    opacity = (field * rng.lognormal(0, 0.7)).clip(0, min(rng.uniform(0.2, 1.5), 1))
    opacity += opacity * (1 - opacity) * rng.uniform(0, 0.5) * anatomy.generate_noise(5, rng)
    opacity = anatomy.upsample_to_fine_grid(opacity.clip(0, 1))
    if rng.random() < 0.4:  # Bands and septa, in and around the opacities.
        noise = anatomy.upsample_to_fine_grid(anatomy.generate_noise(rng.uniform(15, 50), rng))
        bands = (1 - abs(noise) * 8).clip(0)
        strength = anatomy.upsample_to_fine_grid((field + 0.6).clip(0, 1) * rng.uniform(0, 0.4))
        opacity += (1 - opacity) * bands * strength
    return hu + opacity * (_TISSUE_HU - hu)


def add_motion_artifacts(hu: np.ndarray, anatomy: LobarAnatomy, rng: Generator) -> np.ndarray:
    """Return `hu` with the blur and ghosting of respiratory or cardiac motion, mainly basal."""
    heights = np.linspace(0, 1, anatomy.shape[0], dtype=np.float32)[:, None, None]
    depth_below_limit = rng.uniform(0, 0.5) - heights
    coarse_weight = (6 * depth_below_limit + 0.7 * anatomy.generate_noise(70, rng) + 0.5).clip(0, 1)
    motion_weight = anatomy.upsample_to_fine_grid(coarse_weight)
    amplitude_voxels = rng.normal(0, 3.5, 3) / anatomy.fine_spacing_mm
    ghosts = [
        np.roll(hu, np.rint(amplitude_voxels * phase).astype(int), axis=(0, 1, 2))
        for phase in (-1, rng.random(), 1)
    ]
    # Each slice is acquired at a different time, and so has its own mixture of the phases.
    phase_weights = rng.dirichlet((1, 1, 1), len(hu)).astype(np.float32).T[..., None, None]
    blurred_hu = sum(map(np.multiply, ghosts, phase_weights))
    return hu + motion_weight * (blurred_hu - hu)


def simulate_acquisition(
    hu: np.ndarray, slice_mm: float, thickness_mm: float, noise_hu: float, rng: Generator
) -> np.ndarray:
    """Return `hu` as acquired in slices of `thickness_mm`, resampled back to its own grid.

    `slice_mm` is that grid's slice spacing, and `noise_hu` is the noise's standard deviation.
    """
    flat_hu = hu.reshape(len(hu), -1)
    white_noise = rng.integers(-127, 128, hu.shape, np.int8).astype(np.float32)
    noise = apply_gaussian_filter(white_noise, rng.uniform(0.3, 0.6), _UNIT_SPACING)
    flat_noise = noise.reshape(flat_hu.shape) * (noise_hu / noise[0].std())
    slice_count = max(round(len(hu) * slice_mm / thickness_mm), 2)
    if slice_count >= len(hu):
        return (flat_hu + flat_noise).reshape(hu.shape)
    # Averaging gives contiguous thick slices, and interpolation gives thin slices with gaps.
    interpolation = cv2.INTER_AREA if rng.random() < 0.75 else cv2.INTER_LINEAR
    acquired_hu = cv2.resize(flat_hu, (flat_hu.shape[1], slice_count), interpolation=interpolation)
    return cv2.resize(acquired_hu + flat_noise[:slice_count], flat_hu.shape[::-1]).reshape(hu.shape)
