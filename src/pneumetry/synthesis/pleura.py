"""Synthetic effusion, pneumothorax and pneumonectomy, which modify a `Hemithorax` in place.

Displaced lung becomes denser, since it retains its mass.
"""

import numpy as np
from numpy.random import Generator

from pneumetry.synthesis.hemithorax import Hemithorax, interpolate_within_slices

#: The density of non-aerated lung, in g/mL.
_MAX_LUNG_DENSITY = 1.04
#: The position in `LungCoordinates`.
_HILUM = (0.55, 0.55, 0.85)


def synthesize_effusion(side: Hemithorax, fraction: float, rng: Generator) -> None:
    """Add dependent fluid with a meniscus, in about `fraction` of the side."""
    superior, _, medial = side.coordinates
    field = side.gravity_depth - rng.uniform(-0.25, 0.5) * superior + rng.normal(0.03, 0.1) * medial
    if rng.random() < 0.3:  # Confined to one craniocaudal level, as by a stiff lung.
        field = field - rng.uniform(0.2, 1) * (superior - rng.uniform(0.2, 0.8)) ** 2
    # Fluid rises along the chest wall, which makes its upper surface concave.
    field = field + rng.uniform(0.15, 1.4) * (medial - rng.uniform(0.4, 0.62)) ** 2
    wall_weight = rng.uniform(0.3, 1.25) ** 2
    field = field - wall_weight * side.smooth_volume(side.cavity, rng.uniform(6, 18))
    field += rng.uniform(0, 0.035) * side.generate_noise(35, 90, rng)
    if rng.random() < 0.55:  # An irregular surface of the adjacent lung.
        field += rng.uniform(0.005, 0.035) * side.generate_noise(8, 28, rng)
    if rng.random() < 0.08:  # Subpulmonic.
        field = 0.4 * field - superior
    elif rng.random() < 0.15:  # Loculated.
        field += rng.uniform(0.04, 0.12) * side.generate_noise(60, 110, rng)
    region = side.threshold_top_fraction(field, fraction)
    side.effusion += side.lung * region
    _compress_lung(side, region, rng)
    if rng.random() < (0.6 if fraction > 0.08 else 0.25):
        _add_compression_atelectasis(side, region, rng)
    if rng.random() < 0.65:
        _fill_costophrenic_recess(side, depth_mm=rng.uniform(8, 25 + 90 * min(fraction, 0.4)))


def synthesize_pneumothorax(side: Hemithorax, fraction: float, rng: Generator) -> None:
    """Add non-dependent or circumferential air, in about `fraction` of the side."""
    variant = rng.random()
    if variant < 0.12:
        region = _generate_vertical_collapse_region(side, fraction)
    elif variant < 0.55:
        region = _shrink_lung_to_hilum(side, fraction, rng)
    else:
        region = _generate_nondependent_air_region(side, fraction, rng)
    side.pneumothorax += side.lung * region
    _compress_lung(side, region, rng)
    if rng.random() < 0.15:  # Hydropneumothorax, which has a flat air-fluid level.
        below_level = side.threshold_top_fraction(side.gravity_depth, rng.uniform(0.05, 0.4))
        fluid = side.pneumothorax * below_level
        side.effusion += fluid
        side.pneumothorax -= fluid


def synthesize_pneumonectomy(side: Hemithorax, rng: Generator) -> None:
    """Replace the lung by fluid, sometimes with the air that remains in the first weeks."""
    air_region: np.ndarray | float = 0
    if rng.random() < 0.12:
        air_region = side.threshold_top_fraction(-side.gravity_depth, rng.uniform(0.05, 0.6))
    side.pneumothorax += side.cavity * air_region
    side.effusion += side.cavity * (1 - air_region)
    side.lung = np.zeros_like(side.lung)


def _generate_vertical_collapse_region(side: Hemithorax, fraction: float) -> np.ndarray:
    """Return the region that is vacated if each vertical column loses `fraction` of its height."""
    downwards = np.s_[:, :: side.gravity_sign]
    depth_voxels = np.cumsum(side.cavity[downwards], axis=1)
    relative_depth = depth_voxels / (depth_voxels[:, -1:] + 1)
    return side.threshold_top_fraction(-relative_depth[downwards], fraction)


def _generate_nondependent_air_region(
    side: Hemithorax, fraction: float, rng: Generator
) -> np.ndarray:
    superior, _, medial = side.coordinates
    field = -side.gravity_depth * rng.uniform(0.15, 1) + rng.normal(0, 0.25) * superior
    field = field - rng.uniform(-0.1, 0.5) * medial
    if rng.random() < 0.8:
        axes = zip(side.coordinates, _HILUM, strict=True)
        hilum_distance = np.sqrt(sum((values - origin) ** 2 for values, origin in axes))
        field = field + rng.uniform(0, 0.9) * hilum_distance
        field = field - rng.uniform(0, 1.2) * side.smooth_volume(side.cavity, rng.uniform(8, 18))
        field += rng.uniform(0, 0.06) * side.generate_noise(35, 90, rng)
    return side.threshold_top_fraction(field, fraction)


def _shrink_lung_to_hilum(side: Hemithorax, fraction: float, rng: Generator) -> np.ndarray:
    """Scale `side.lung_hu` towards the hilum, and return the region that the lung vacates."""
    hilum = (
        rng.uniform(0.4, 0.6),
        0.5 + side.gravity_sign * rng.uniform(0, 0.45),
        rng.uniform(0.7, 1),
    )
    # The exponents sum to 1, so the scales of the three axes multiply to 1 - `fraction`.
    exponents = rng.dirichlet((4, 6, 6))
    source_indices = []
    for indices, coordinates, origin, exponent in zip(
        side.indices, side.coordinates, hilum, exponents, strict=True
    ):
        hilum_index = float(np.abs(coordinates - origin).argmin())
        scale = float((1 - fraction) ** exponent)
        source_indices.append(hilum_index + (indices - hilum_index) / scale)
    shrunken_lung = interpolate_within_slices(side.cavity, *source_indices)
    shrunken_hu = interpolate_within_slices(side.lung_hu, *source_indices)
    side.lung_hu += shrunken_lung * (shrunken_hu - side.lung_hu)
    return (1 - shrunken_lung / side.cavity.clip(0.05)).clip(0, 1)


def _compress_lung(side: Hemithorax, region: np.ndarray, rng: Generator) -> None:
    """Remove `region` from the lung, and add its mass to the remaining lung, mostly nearby."""
    density = (1 + side.lung_hu / 1000).clip(0)
    # The chest also expands, so the lung may lose less than the volume of `region`.
    displaced_mass = float((density * side.lung * region).sum()) * min(rng.uniform(0, 1.8), 1)
    side.lung = side.lung * (1 - region)
    proximity = 1 + rng.uniform(0, 2) ** 2 * side.smooth_volume(region, 12)
    weights = density.clip(max=0.4) * proximity
    density += weights * (displaced_mass / (float((weights * side.lung).sum()) + 1))
    side.lung_hu = np.maximum(side.lung_hu, 1000 * (density.clip(max=_MAX_LUNG_DENSITY) - 1))


def _add_compression_atelectasis(
    side: Hemithorax, fluid_region: np.ndarray, rng: Generator
) -> None:
    """Add a band of non-aerated lung next to the fluid: denser than it, and thickest basally."""
    superior = side.coordinates.superior
    proximity = side.smooth_volume(fluid_region, rng.uniform(6, 16))
    field = proximity + 0.07 * side.generate_noise(15, 50, rng)
    field -= rng.uniform(0, 0.5) * superior
    band = ((field - rng.uniform(-0.05, 0.25)) * 12).clip(0, 1) * (field + superior > 0.1)
    contrast_hu = rng.uniform(18, 45) if rng.random() < 0.6 else rng.uniform(45, 100)
    bronchogram_hu = (side.generate_noise(4, 8, rng) - rng.uniform(1, 2.5)).clip(0, 1) * 500
    side.lung_hu += band * (side.fluid_hu + contrast_hu - bronchogram_hu - side.lung_hu)


def _fill_costophrenic_recess(side: Hemithorax, depth_mm: float) -> None:
    """Extend the effusion up to `depth_mm` below the lung, in a wedge behind the diaphragm."""
    effusion = side.effusion.copy()
    max_shift = round(depth_mm / side.voxel_mm)
    is_basal = side.coordinates.superior < 0.45
    relative_depth = ((side.gravity_depth - 0.55) / 0.4).clip(0, 1) * is_basal
    for shift in range(1, max_shift + 1):
        weight = (max_shift * relative_depth[:-shift] - shift + 1).clip(0, 1)
        np.maximum(effusion[:-shift], side.effusion[shift:] * weight, out=effusion[:-shift])
    side.effusion = np.minimum(effusion, 1 - side.lung - side.pneumothorax).clip(0)
