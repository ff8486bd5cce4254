"""Synthetic parenchymal disease of a `Hemithorax`: non-aerated lung, ground glass and emphysema.

A region is a soft mask, from 0 to 1. The `synthesize_` functions modify `side.lung_hu` in place.
"""

import numpy as np
from numpy.random import Generator

from pneumetry.synthesis.hemithorax import Hemithorax
from pneumetry.synthesis.sampling import sample_log_uniform

# Positions in `LungCoordinates`.
_HILAR_MASS_CENTER = (0.58, 0.52, 0.8)
_APICAL_MASS_CENTER = (0.92, 0.55, 0.7)
_HILUM = (0.55, 0.52, 0.85)
#: The typical extent of a lung along each of those coordinates, in relative units.
_LUNG_PROPORTIONS = (1.5, 1.1, 0.8)


def generate_whole_lung_region(side: Hemithorax, rng: Generator) -> np.ndarray:
    """Return a region that covers the whole lung, or all but a few patches."""
    if rng.random() < 0.7:
        return np.ones_like(side.lung)
    return generate_patchy_region(side, 0.88, rng)


def generate_lobe_region(side: Hemithorax, rng: Generator) -> np.ndarray:
    """Return the region of one or two lobes, bounded by slightly curved fissures."""
    superior, posterior, medial = side.coordinates
    curvature = rng.uniform(0, 0.05) * side.generate_noise(60, 130, rng)
    oblique_field = rng.uniform(0.6, 1.5) * posterior - superior + rng.normal(0, 0.15) * medial
    lower_lobe = side.threshold_top_fraction(oblique_field + curvature, rng.uniform(0.25, 0.6))
    variant = rng.random()
    if variant < 0.45:
        return lower_lobe
    if variant < 0.7:
        return 1 - lower_lobe
    horizontal_field = superior + rng.normal(0, 0.15) * posterior + curvature
    above_horizontal = side.threshold_top_fraction(horizontal_field, rng.uniform(0.25, 0.55))
    upper_lobe = (1 - lower_lobe) * above_horizontal
    if variant < 0.88:
        return upper_lobe
    if variant < 0.95:  # The middle lobe.
        return (1 - lower_lobe) * (1 - above_horizontal)
    return 1 - upper_lobe


def generate_dependent_region(side: Hemithorax, fraction: float, rng: Generator) -> np.ndarray:
    """Return the dependent `fraction` of the lung.

    Its edge is level or irregular, and never has the smooth meniscus of an effusion.
    """
    superior, _, medial = side.coordinates
    if rng.random() < 0.35:
        field = side.gravity_depth + rng.normal(0, 0.03) * superior
        return side.threshold_top_fraction(field, fraction)
    field = side.gravity_depth - rng.uniform(-0.1, 0.6) * superior + rng.normal(0, 0.15) * medial
    field = field + rng.uniform(0.02, 0.09) * side.generate_noise(8, 22, rng)
    field += rng.uniform(0, 0.12) * side.generate_noise(25, 60, rng)
    return side.threshold_top_fraction(field, fraction, edge_mm=rng.uniform(0, 4.5) ** 2)


def generate_mass_region(side: Hemithorax, rng: Generator) -> np.ndarray:
    """Return a lobulated ellipsoid at a random position, most often at the hilum or the apex."""
    center = rng.uniform(0.1, 0.9, 3)
    variant = rng.random()
    if variant < 0.4:
        center = rng.normal(_HILAR_MASS_CENTER, 0.1)
    elif variant < 0.55:
        center = rng.normal(_APICAL_MASS_CENTER, 0.1)
    scales = np.exp(rng.normal(0, 0.25, 3)) * _LUNG_PROPORTIONS
    axes = zip(side.coordinates, center.tolist(), scales.tolist(), strict=True)
    distance = np.sqrt(sum(((values - origin) * scale) ** 2 for values, origin, scale in axes))
    field = rng.uniform(0, 0.05) * side.generate_noise(10, 35, rng) - distance
    return side.threshold_top_fraction(field, sample_log_uniform(0.004, 0.25, rng))


def generate_atelectasis_region(side: Hemithorax, rng: Generator) -> np.ndarray:
    """Return a collapsed lobe: a wedge against the mediastinum, or from the hilum to the wall."""
    superior, posterior, medial = side.coordinates
    hilum_superior, hilum_posterior, hilum_medial = _HILUM
    angle = rng.uniform(0, 2 * np.pi) if rng.random() < 0.6 else rng.normal(-0.3, 0.5)
    cosine, sine = float(np.cos(angle)), float(np.sin(angle))
    # Sagittal coordinates from the hilum, along and across the wedge.
    longitudinal = cosine * (superior - hilum_superior) + sine * (posterior - hilum_posterior)
    transverse = np.abs(cosine * (posterior - hilum_posterior) - sine * (superior - hilum_superior))
    if rng.random() < 0.7:
        field = medial + rng.uniform(0.3, 1.3) * longitudinal - rng.uniform(0, 1.2) * transverse
    else:
        peripheral = longitudinal + rng.uniform(0.3, 1.5) * (hilum_medial - medial)
        field = 0.3 * peripheral - transverse - 0.5 * np.abs(longitudinal - 0.25)
    field = field + rng.uniform(0, 0.04) * side.generate_noise(25, 80, rng)
    return side.threshold_top_fraction(field, rng.uniform(0.04, 0.25))


def generate_patchy_region(side: Hemithorax, fraction: float, rng: Generator) -> np.ndarray:
    """Return scattered patches over `fraction` of the lung, mainly subpleural and dependent."""
    field = side.generate_noise(25, 70, rng) + 0.3 * side.generate_noise(8, 16, rng)
    field += rng.uniform(0, 3) * side.gravity_depth
    field -= rng.uniform(0, 4) * side.smooth_volume(side.cavity, 10)
    return side.threshold_top_fraction(field, fraction, edge_mm=rng.uniform(0, 4) ** 2)


def synthesize_nonaerated_region(
    side: Hemithorax,
    region: np.ndarray,
    solid_hu: float,
    rng: Generator,
    *,
    has_air_bronchograms: bool,
) -> None:
    """Fill `region` to about `solid_hu`. Its vessels may stay visible, with bronchi beside them."""
    vessels = ((side.lung_hu - side.smooth_volume(side.lung_hu, 6)) / 300).clip(0, 1)
    target_hu = np.full(region.shape, solid_hu, np.float32)
    if rng.random() < 0.55:
        target_hu += rng.uniform(0, 14) * side.generate_noise(5, 30, rng)
    if rng.random() < 0.4:  # Contrast enhancement.
        target_hu += vessels * rng.uniform(0, 11) ** 2
    if has_air_bronchograms:
        patency = (side.generate_noise(20, 60, rng) + rng.uniform(-0.5, 1.5)).clip(0, 1)
        bronchi = np.roll(vessels, 1, axis=rng.integers(3)) ** 2
        target_hu -= bronchi * patency * rng.uniform(100, 700)
        if rng.random() < 0.5:
            spared_lobules = (side.generate_noise(4, 12, rng) - rng.uniform(0.3, 2)).clip(0, 1)
            target_hu -= spared_lobules * rng.uniform(100, 600)
    if rng.random() < 0.4:
        target_hu = np.where(side.lung_hu > solid_hu, side.lung_hu, target_hu)
    side.lung_hu += region * (target_hu - side.lung_hu)


def synthesize_diffuse_ground_glass(
    side: Hemithorax, region: np.ndarray | float, rng: Generator
) -> None:
    """Replace part of the gas in `region` by tissue: uniform or mottled, faint to nearly solid."""
    mean_fraction = rng.uniform(0.1, 0.75)
    texture = 1 + rng.uniform(0, 0.3) * side.generate_noise(6, 40, rng)
    side.lung_hu += region * (mean_fraction * texture).clip(0, 1) * (-side.lung_hu).clip(0)


def synthesize_emphysema(side: Hemithorax, rng: Generator) -> None:
    """Remove tissue throughout the lung, and often add thin-walled bullae, mainly at the apex."""
    above_air_hu = (side.lung_hu + 1000).clip(0)
    lost_fraction = (rng.uniform(0.1, 0.7) + 0.25 * side.generate_noise(8, 40, rng)).clip(0, 0.95)
    side.lung_hu -= lost_fraction * above_air_hu.clip(max=250)
    if rng.random() < 0.7:
        # The zero level of the noise forms the walls between the bullae.
        wall_distance = np.abs(side.generate_noise(14, 45, rng))
        field = wall_distance + rng.uniform(0, 4) * side.coordinates.superior
        field -= rng.uniform(0, 2.5) * side.smooth_volume(side.cavity, 8)
        region = side.threshold_top_fraction(field, rng.uniform(0.02, 0.3))
        bullae = region * (5 * wall_distance).clip(0, 1)
        side.lung_hu += bullae * (rng.uniform(-1000, -965) - side.lung_hu)
